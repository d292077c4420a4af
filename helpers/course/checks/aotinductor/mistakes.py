"""Lesson 10's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from helpers.course.checking import Mistakes
from helpers.course.checks.aotinductor import reference as right
from helpers.course.checks.aotinductor.reference import Manifest
from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import Cache, StaticLayer, empty_cache

for_run_step = Mistakes()


@for_run_step("start ignored")
def _from_zero(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """Every call numbers its tokens from 0, whatever `start` is. Prefill is right, but each later token overwrites slot
    0 and sees only itself. The model would forget the question after one word of its reply."""
    return right.run_step(decoder, ids, start * 0, cache)


@for_run_step("cache copied")
def _cache_copied(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """You write the keys and values into copies, so the caller's cache stays empty. The first token of a reply would be
    right, and the later tokens would attend to zeros."""
    return right.run_step(decoder, ids, start, [(keys.clone(), values.clone()) for keys, values in cache])


@for_run_step("length frozen")
def _length_frozen(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """`len()`, `int()` and `range()` turn the length of `ids` into a plain number: the length of the example. The
    package would accept only that length, so it couldn't decode. Pass `ids.shape[1]` straight to torch."""
    positions = start + torch.arange(len(ids[0]))
    return decoder(ids, [StaticLayer(keys, values, positions) for keys, values in cache])


for_describe_inputs = Mistakes()


@for_describe_inputs("nothing dynamic")
def _nothing_dynamic(cache: Cache, max_length: int) -> Any:
    """The length of `ids` is not dynamic, so the program accepts only the example's length. The program could prefill
    prompts of that one length, and couldn't decode."""
    return right.describe_inputs(cache, max_length)[0], None


@for_describe_inputs("an example of one token")
def _one_token(cache: Cache, max_length: int) -> Any:
    """Your example has one token, as a decode step does. But torch treats a size of 1 as a constant, so the package
    could never prefill. Give the example 2 or more tokens. The program then accepts 1 token as well."""
    (ids, *rest), dynamic_shapes = right.describe_inputs(cache, max_length)
    return (ids[:, :1], *rest), dynamic_shapes


@for_describe_inputs("no maximum")
def _no_maximum(cache: Cache, max_length: int) -> Any:
    """The length of `ids` is not limited to `max_length`, so the program accepts prompts that don't fit in its cache.
    Give the `Dim` a `max`."""
    example, (_, *rest) = right.describe_inputs(cache, max_length)
    return example, ({1: Dim("new", min=1)}, *rest)


for_mismatches = Mistakes()


@for_mismatches("the same CPU demanded")
def _same_cpu(manifest: Manifest, here: Manifest) -> set[str]:
    """You refuse a CPU that has more features than the package needs. Extra features do no harm: a package built on an
    old laptop runs on a new server, and building on the older CPU is the safe way."""
    differs = manifest["format_version"] == 1 and set(manifest["cpu_features"]) != set(here["cpu_features"])
    return right.mismatches(manifest, here) | ({"cpu_features"} if differs else set())


@for_mismatches("subset the wrong way round")
def _backwards(manifest: Manifest, here: Manifest) -> set[str]:
    """You test whether the package uses every feature of this CPU. Test instead whether this CPU has every feature that
    the package uses. Otherwise AVX-512 code could reach a CPU without AVX-512, and kill the process with "illegal
    instruction"."""
    theirs = manifest.get("cpu_features", [])
    return right.mismatches(manifest | {"cpu_features": here["cpu_features"]}, here | {"cpu_features": theirs})


@for_mismatches("sets compared like numbers")
def _superset(manifest: Manifest, here: Manifest) -> set[str]:
    """For sets, `a > b` is not the opposite of `a <= b`. Both are false when each set has something that the other
    lacks. So you would accept a CPU that lacks a needed feature, if that CPU also has an extra one. Test `not a <=
    b`."""
    holds_all = set(manifest.get("cpu_features", [])) > set(here["cpu_features"])
    return right.mismatches(manifest, here) - (set() if holds_all else {"cpu_features"})


@for_mismatches("build tag compared")
def _tag_compared(manifest: Manifest, here: Manifest) -> set[str]:
    """You compare the build tags too. The part after the `+` names a build, not a release, so drop that part from both
    versions. You would refuse a CPU package on every machine that has the same torch release with CUDA."""
    differs = manifest["format_version"] == 1 and manifest["torch_version"] != here["torch_version"]
    return right.mismatches(manifest, here) | ({"torch_version"} if differs else set())


@for_mismatches("this machine's build tag kept")
def _own_tag_kept(manifest: Manifest, here: Manifest) -> set[str]:
    """You drop the build tag from the manifest's version, and not from this machine's. A machine with torch's CUDA
    build would refuse every package, even its own. Drop what follows the `+` from both versions."""
    has_tag = manifest["format_version"] == 1 and "+" in here["torch_version"]
    return right.mismatches(manifest, here) | ({"torch_version"} if has_tag else set())


for_guard_inputs = Mistakes()


@for_guard_inputs("layout left as it came")
def _not_contiguous(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You return ids that are not contiguous. A slice such as `ids[:, ::2]` has gaps in memory, and the package reads
    the gaps as ids. The package would answer a different prompt, with no error. `ids.contiguous()` returns a new
    tensor, so return that tensor."""
    right.guard_inputs(ids, start, manifest)
    return ids


@for_guard_inputs("start not counted")
def _start_forgotten(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You compare the number of new tokens with `max_length`, and leave out `start`. A single token always passes that
    test, so a long reply would run past the end of the cache."""
    return right.guard_inputs(ids, min(start, 0), manifest)


@for_guard_inputs("a batch let through")
def _batch_allowed(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You accept `ids` with more than one row, but the package was compiled for one row. Given two rows, the package
    would answer the first and ignore the second, with no error."""
    right.guard_inputs(ids[:1] if ids.ndim == 2 else ids, start, manifest)
    return ids.contiguous()


for_generate_from = Mistakes()


@for_generate_from("start moved by one after the prompt")
def _start_by_one(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """Prefill fills one slot for every token of the prompt, but you then add only 1 to `start`. The reply's tokens
    would overwrite the prompt in the cache, and would never see the rest of the prompt."""
    calls = count()
    return right.generate_from(lambda ids, _, cache: package(ids, torch.tensor(next(calls)), cache), manifest, *rest)


@for_generate_from("whole text fed again")
def _fed_again(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """The reply is right, but every call starts from 0 with all the text so far, as lesson 01's slow loop did. The
    cache already holds the earlier tokens, so feed only the new one."""
    fed: list[Tensor] = []

    def from_the_top(ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        fed.append(ids)
        return package(torch.cat(fed, dim=1), start * 0, cache)

    return right.generate_from(from_the_top, manifest, *rest)


@for_generate_from("a new cache for each call")
def _cache_dropped(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """You pass a new cache to each call. The package remembers nothing between calls, except through the cache that you
    pass. The first token would be right, and the later tokens would attend to zeros."""
    shape = manifest["cache_shape"]
    return right.generate_from(lambda ids, start, _: package(ids, start, empty_cache(shape)), manifest, *rest)


@for_generate_from("an error when the cache fills")
def _overflows(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """When the cache is full and the reply is not finished, your loop raises a ValueError. The caller would lose the
    whole of a long reply. End the loop instead, and return the tokens that you have."""
    reply = right.generate_from(package, manifest, prompt, limit, stop_ids)
    if len(reply) < limit and len(prompt) + len(reply) > manifest["max_length"]:
        raise ValueError
    return reply


for_forward_for_generate = Mistakes()


@for_forward_for_generate("held by length alone")
def _by_length(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You skip the first `len(held)` tokens, even when they are not the tokens in `held`. A second, longer question
    would be answered as if it began with the first question."""
    held[:] = input_ids[0, : len(held)].tolist()
    return right.forward_for_generate(package, manifest, cache, held, input_ids)


@for_forward_for_generate("held never updated")
def _held_rebound(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """The caller's `held` stays empty, so every token recomputes the whole text. `held[:] = tokens` changes the
    caller's list, and `held = tokens` doesn't."""
    return right.forward_for_generate(package, manifest, cache, list(held), input_ids)


@for_forward_for_generate("cache never reused")
def _never_reused(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You always feed from position 0, so every token recomputes the whole text. Compare `held` with a list of the ids
    before you update `held`."""
    held.clear()
    return right.forward_for_generate(package, manifest, cache, held, input_ids)
