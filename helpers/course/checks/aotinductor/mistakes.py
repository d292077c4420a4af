"""Lesson 10's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers.modeling_outputs import CausalLMOutput

from helpers.course.checking import Mistakes
from helpers.course.checks.aotinductor.props import SLOTS
from helpers.course.checks.aotinductor.reference import (
    Manifest,
    describe_inputs,
    forward_for_generate,
    generate_from,
    guard_inputs,
    mismatches,
    run_step,
)
from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import Cache, StaticLayer, empty_cache

# run_step

for_run_step = Mistakes()


@for_run_step("start ignored")
def _from_zero(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """Every call numbers its tokens from 0. Prefill is right, and then each new token overwrites slot 0 and sees only
    itself, so the reply would forget the question after one word."""
    return run_step(decoder, ids, start * 0, cache)


@for_run_step("cache copied")
def _cache_copied(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """The keys and values went into a copy, and the caller's cache is still empty. The first token of a reply would be
    right, and the rest would attend to zeros."""
    return run_step(decoder, ids, start, [(keys.clone(), values.clone()) for keys, values in cache])


@for_run_step("length frozen")
def _length_frozen(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """`len()`, `int()` and `range()` turn the length into a plain number, which is the example's. The package would
    take prompts of that one length, and couldn't decode. Pass `ids.shape[1]` straight to torch."""
    positions = start + torch.arange(len(ids[0]))
    return decoder(ids, [StaticLayer(keys, values, positions) for keys, values in cache])


@for_run_step("start read by Python")
def _start_read(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """`int(start)` and `if start == 0` need a value, and while exporting a tensor has only a shape. There would be no
    package at all. Leave `start` a tensor, and add to it."""
    return run_step(decoder, ids, torch.tensor(int(start)), cache)


@for_run_step("rows counted, not tokens")
def _one_position(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """You made one position for all the new tokens: `len(ids)` is the number of rows, which is 1. The package could
    decode, and never prefill. The length is `ids.shape[1]`."""
    return decoder(ids, [StaticLayer(keys, values, start[None]) for keys, values in cache])


# describe_inputs

for_describe_inputs = Mistakes()


@for_describe_inputs("nothing dynamic")
def _nothing_dynamic(cache: Cache, max_length: int) -> Any:
    """No axis is open, so the program takes only the example's length. It could run one size of prompt, and couldn't
    decode."""
    return describe_inputs(cache, max_length)[0], None


@for_describe_inputs("an example of one token")
def _one_token(cache: Cache, max_length: int) -> Any:
    """A decode step is the natural example, but torch treats a size of 1 as a constant, because such an axis
    broadcasts. The package could never prefill. Trace with 2 or more: the result then takes 1 as well."""
    return (torch.zeros(1, 1, dtype=torch.int64), torch.tensor(0), cache), describe_inputs(cache, max_length)[1]


@for_describe_inputs("start as a Python int")
def _plain_start(cache: Cache, max_length: int) -> Any:
    """Whatever isn't a tensor is baked into the program. Every token would be written to the example's position.
    Use `torch.tensor(0)`."""
    (ids, _, _), dynamic_shapes = describe_inputs(cache, max_length)
    return (ids, 0, cache), dynamic_shapes


@for_describe_inputs("no maximum")
def _no_maximum(cache: Cache, max_length: int) -> Any:
    """The length has no upper bound, so the program claims to take prompts that don't fit in its cache, and the
    compiler can't count on the bound. Give the `Dim` a `max`."""
    example, (_, *rest) = describe_inputs(cache, max_length)
    return example, ({1: Dim("new", min=1)}, *rest)


# mismatches

for_mismatches = Mistakes()


@for_mismatches("the same CPU demanded")
def _same_cpu(manifest: Manifest, here: Manifest) -> set[str]:
    """You refuse a CPU that has more than the package needs. A package built on an old laptop runs on a new server,
    and that is the safe way to build one."""
    differs = manifest["format_version"] == 1 and set(manifest["cpu_features"]) != set(here["cpu_features"])
    return mismatches(manifest, here) | ({"cpu_features"} if differs else set())


@for_mismatches("subset the wrong way round")
def _backwards(manifest: Manifest, here: Manifest) -> set[str]:
    """You ask whether the package uses all that this CPU has. It is the other way round: AVX-512 code would get past
    you onto a CPU without it, and kill the process with "illegal instruction"."""
    theirs = manifest.get("cpu_features", [])
    return mismatches(manifest | {"cpu_features": here["cpu_features"]}, here | {"cpu_features": theirs})


@for_mismatches("build tag compared")
def _tag_compared(manifest: Manifest, here: Manifest) -> set[str]:
    """What follows the `+` names a build, and not a release. You would refuse a CPU package on every machine that
    installed the same torch with CUDA."""
    differs = manifest["format_version"] == 1 and manifest["torch_version"] != here["torch_version"]
    return mismatches(manifest, here) | ({"torch_version"} if differs else set())


@for_mismatches("an unknown format read")
def _format_last(manifest: Manifest, here: Manifest) -> set[str]:
    """You read other fields before you knew the format. A later one may not have them, and its user would get a
    KeyError where they should be told to upgrade."""
    return mismatches(manifest | {"format_version": 1}, here) | mismatches(manifest, here)


@for_mismatches("only the first mismatch")
def _first_only(manifest: Manifest, here: Manifest) -> set[str]:
    """You returned at the first mismatch. The user would install another torch, and only then learn that the package
    can't run on their machine anyway."""
    return set(sorted(mismatches(manifest, here), reverse=True)[:1])


@for_mismatches("sets compared like numbers")
def _superset(manifest: Manifest, here: Manifest) -> set[str]:
    """For sets, `a > b` is not the opposite of `a <= b`: both are false when each has something that the other lacks.
    A package would get past you onto a CPU that has other features than it needs. Ask `not a <= b`."""
    holds_all = set(manifest.get("cpu_features", [])) > set(here["cpu_features"])
    return mismatches(manifest, here) - (set() if holds_all else {"cpu_features"})


@for_mismatches("a set of letters")
def _letters(manifest: Manifest, here: Manifest) -> set[str]:
    """`set("format_version")` takes the name apart, so the user would be shown letters. Write it in braces."""
    return mismatches(manifest, here) if manifest["format_version"] == 1 else set("format_version")


# guard_inputs

for_guard_inputs = Mistakes()


@for_guard_inputs("layout left as it came")
def _not_contiguous(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """A slice such as `ids[:, ::2]` shares its parent's memory, and compiled code reads that memory in order. It would
    answer another prompt, with no error. Return `ids.contiguous()`."""
    guard_inputs(ids, start, manifest)
    return ids


@for_guard_inputs("start not counted")
def _start_forgotten(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You compared the number of new tokens with the limit, and not where they end. One token always passes that test,
    so a long reply would run off the end of the cache."""
    return guard_inputs(ids, min(start, 0), manifest)


@for_guard_inputs("last slot refused")
def _last_slot(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """Tokens that end exactly at `max_length` fit. You would refuse the longest prompt that the package promises."""
    return guard_inputs(ids, start, manifest | {"max_length": manifest["max_length"] - 1})


@for_guard_inputs("a batch let through")
def _batch_allowed(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """The package was compiled for one row. Given two, it would answer the first and drop the second in silence."""
    guard_inputs(ids[:1] if ids.ndim == 2 else ids, start, manifest)
    return ids.contiguous()


@for_guard_inputs("dtype not checked")
def _any_dtype(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """Compiled code converts nothing. It would read each pair of int32 ids as one enormous int64."""
    guard_inputs(ids.long(), start, manifest)
    return ids.contiguous()


@for_guard_inputs("only the first position checked")
def _first_position(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You make sure that the first token fits, and not the last. A long prompt would run off the end of the cache.
    The number of tokens is `ids.shape[1]`: `len(ids)` is 1."""
    return guard_inputs(ids, start, manifest | {"max_length": manifest["max_length"] + ids.numel() - 1})


@for_guard_inputs("everything refused")
def _always_refused(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """One of your tests fails for good ids too, so the package could never be called. Call your function on this input
    to see which. A dtype equals only torch's own `torch.int64`, and never a string or NumPy's."""
    raise ValueError


# generate_from

for_generate_from = Mistakes()


@for_generate_from("start moved by one after the prompt")
def _start_by_one(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """Prefill fills a slot for every token of the prompt, and you moved `start` on by 1. The reply would overwrite the
    question, and never see the rest of it."""
    calls = iter(range(SLOTS))
    return generate_from(lambda ids, _, cache: package(ids, torch.tensor(next(calls)), cache), manifest, *rest)


@for_generate_from("whole text fed again")
def _fed_again(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """The reply is right, but every call starts from 0 with all the text so far. That is lesson 01's quadratic loop,
    compiled."""
    fed: list[Tensor] = []

    def from_the_top(ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        fed.append(ids)
        return package(torch.cat(fed, dim=1), start * 0, cache)

    return generate_from(from_the_top, manifest, *rest)


@for_generate_from("a new cache for each call")
def _cache_dropped(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """The package remembers nothing: its memory is the cache that you pass. With a new one each time, the first token
    would be right and the rest would attend to zeros."""
    shape = manifest["cache_shape"]
    return generate_from(lambda ids, start, _: package(ids, start, empty_cache(shape)), manifest, *rest)


@for_generate_from("never stops")
def _never_stops(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """No stop id is noticed, so every reply would run to the limit. If your token is a tensor, `token in stop_ids` is
    always False."""
    return generate_from(package, manifest, prompt, limit, set())


@for_generate_from("an error when the cache fills")
def _overflows(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """When the cache is full you feed one more token, and the guard raises. The caller would lose a long reply at its
    last word. End the loop and return what you have."""
    reply = generate_from(package, manifest, prompt, limit, stop_ids)
    if len(reply) < limit and len(prompt) + len(reply) > manifest["max_length"]:
        raise ValueError
    return reply


@for_generate_from("last token dropped when the cache fills")
def _one_short(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """The call that fills the cache still chooses a token, which needs no slot, and you threw it away. The longest
    prompt that fits would get an empty reply."""
    return generate_from(package, manifest, prompt, limit, stop_ids)[: manifest["max_length"] - len(prompt)]


@for_generate_from("every prompt refused")
def _never_fed(*arguments: Any) -> list[int]:
    """A ValueError comes before your first call, even for a prompt that fits. Does `guard_inputs` get int64 ids of
    shape [1, new]? `torch.tensor(prompt)` lacks the first axis, and `torch.tensor([prompt])` has it."""
    raise ValueError


# forward_for_generate

for_forward_for_generate = Mistakes()


@for_forward_for_generate("held by length alone")
def _by_length(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You skip as many tokens as are held, without asking whether they are the same tokens. A second, longer question
    would be answered as if it began with the first."""
    held[:] = input_ids[0, : len(held)].tolist()
    return forward_for_generate(package, manifest, cache, held, input_ids)


@for_forward_for_generate("held never updated")
def _held_rebound(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """The caller's `held` stays empty, so every token recomputes the whole text. `held = tokens` only renames things
    inside your function; `held[:] = tokens` changes the list."""
    return forward_for_generate(package, manifest, cache, list(held), input_ids)


@for_forward_for_generate("no seq axis")
def _no_seq_axis(*arguments: Any) -> Any:
    """generate() takes `logits[:, -1]`, as you did in lesson 01, so it needs a seq axis even of size 1. Without one it
    would be choosing from a single score."""
    return CausalLMOutput(logits=forward_for_generate(*arguments).logits[:, 0])


@for_forward_for_generate("nothing left to feed")
def _nothing_to_feed(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """When the input is exactly what is held, you feed no tokens, and logits come only from feeding one. Asking again
    for a reply would fail."""
    if input_ids[0].tolist() == held:
        guard_inputs(input_ids[:, :0], len(held), manifest)
    return forward_for_generate(package, manifest, cache, held, input_ids)


@for_forward_for_generate("cache never reused")
def _never_reused(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You always feed from position 0, so every token recomputes the whole text. Do you update `held` before you
    compare with it, or compare a list with a tensor?"""
    held.clear()
    return forward_for_generate(package, manifest, cache, held, input_ids)


@for_forward_for_generate("old text left in held")
def _held_extended(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """When a new text begins, you add it to the old one in `held`. Nothing matches after that, so from the second
    question on, every token would recompute the whole text. Use `held[:] = tokens`."""
    before = list(held)
    output = forward_for_generate(package, manifest, cache, held, input_ids)
    if held[:-1][: len(before)] != before:
        held[:0] = before
    return output


@for_forward_for_generate("only the last token fed")
def _last_token(package: Any, manifest: Manifest, *rest: Any) -> Any:
    """You take it that only one token follows those that are held. A chat's next turn adds many, and the model would
    never read the new question."""

    def last_only(ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        return package(ids[:, -1:] if start else ids, start, cache)

    return forward_for_generate(last_only, manifest, *rest)
