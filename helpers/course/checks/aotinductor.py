"""Lesson 10: AOTInductor. These checks export, and never compile."""

import inspect
import io
import random
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache as memoized
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.export import Dim
from transformers.modeling_outputs import CausalLMOutput

from helpers.course.checking import Case, Exercise, Unmet, mistake, require, require_tensor, unwatched
from helpers.course.checks import props
from helpers.course.generate_shell import GenerateShell
from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import Cache, StaticLayer, StepModule, cache_shape, empty_cache, static_attention
from helpers.course.tiny import tiny_model

Manifest = dict[str, Any]
SLOTS = 12


class _Words(str):
    """Text that a counterexample shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


@memoized
def _decoder(layers: int = 2) -> ShortDecoder:
    model = tiny_model("llama", props.VOCAB, num_hidden_layers=layers)
    return ShortDecoder(model.requires_grad_(False), static_attention)


def _manifest(max_length: int = SLOTS) -> Manifest:
    shape = cache_shape(_decoder().model.config, max_length)
    return {"vocab_size": props.VOCAB, "max_length": max_length, "cache_shape": shape}


def _export(step: nn.Module, example: Any, dynamic_shapes: Any) -> nn.Module:
    with unwatched(), torch.no_grad(), redirect_stderr(io.StringIO()):  # A failed export prints its graph.
        return torch.export.export(step, tuple(example), dynamic_shapes=dynamic_shapes).module()


def _headline(error: Exception) -> str:
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[lines[0].startswith("Constraints violated") and len(lines) > 1].split(". ")[0][:240]


# run_step


def run_step(
    decoder: ShortDecoder, ids: Int[Tensor, "1 new"], start: Int[Tensor, ""], cache: Cache
) -> Float[Tensor, "1 vocab"]:
    positions = start + torch.arange(ids.shape[1])
    return decoder(ids, [StaticLayer(keys, values, positions) for keys, values in cache])


def _exported_step(answer: Any) -> nn.Module:
    decoder = _decoder(layers=1)
    inputs = describe_inputs(empty_cache(cache_shape(decoder.model.config, SLOTS)), SLOTS)
    try:
        return _export(StepModule(answer, decoder), *inputs)
    except Exception as error:
        reason = _headline(error)
    if "data-dependent" in reason:
        raise Unmet(f"The export failed, because Python needed a number from inside a tensor. torch says: {reason}")
    raise Unmet(f"It runs in Python, but could not be exported for every length of `ids`. torch says: {reason}")


_exported_once = memoized(_exported_step)


def _observe_step(answer: Any, pieces: list[list[int]], exported: bool) -> dict[str, Any]:
    """An export takes most of a second, so only one case asks for it, and on a model of one layer."""
    decoder = _decoder(layers=1 if exported else 2)

    def feed(step: nn.Module) -> dict[str, Any]:
        cache, start, seen = empty_cache(cache_shape(decoder.model.config, SLOTS)), 0, {}
        for call, piece in enumerate(pieces, start=1):
            logits = step(torch.tensor([piece]), torch.tensor(start), cache)
            seen[f"logits of call {call}"] = require_tensor(logits, [1, props.VOCAB], "The result")
            start += len(piece)
        return seen | {"slots written": cache[0][1].any(dim=-1)[0, 0].nonzero().flatten().tolist()}

    in_python = feed(StepModule(answer, decoder))
    if not exported:
        return in_python
    function = inspect.unwrap(answer)
    step = (_exported_once if function.__module__ == __name__ else _exported_step)(function)
    with unwatched():
        return feed(step)


@mistake("start ignored")
def _from_zero(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """Every call numbers its tokens from 0. Prefill is right, and then each new token overwrites slot 0 and sees only
    itself, so the reply would forget the question after one word."""
    return run_step(decoder, ids, start * 0, cache)


@mistake("cache copied")
def _cache_copied(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """The keys and values went into a copy, and the caller's cache is still empty. The first token of a reply would be
    right, and the rest would attend to zeros."""
    return run_step(decoder, ids, start, [(keys.clone(), values.clone()) for keys, values in cache])


@mistake("length frozen")
def _length_frozen(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """`len()`, `int()` and `range()` turn the length into a plain number, which is the example's. The package would
    take prompts of that one length, and couldn't decode. Pass `ids.shape[1]` straight to torch."""
    positions = start + torch.arange(len(ids[0]))
    return decoder(ids, [StaticLayer(keys, values, positions) for keys, values in cache])


@mistake("start read by Python")
def _start_read(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """`int(start)` and `if start == 0` need a value, and while exporting a tensor has only a shape. There would be no
    package at all. Leave `start` a tensor, and add to it."""
    return run_step(decoder, ids, torch.tensor(int(start)), cache)


@mistake("rows counted, not tokens")
def _one_position(decoder: ShortDecoder, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
    """You made one position for all the new tokens: `len(ids)` is the number of rows, which is 1. The package could
    decode, and never prefill. The length is `ids.shape[1]`."""
    return decoder(ids, [StaticLayer(keys, values, start[None]) for keys, values in cache])


RUN_STEP = Exercise(
    reference=run_step,
    examples=[([[3, 7]], False), ([[3, 7], [1]], False), ([[5], [4, 1], [9] * (SLOTS - 3)], True)],
    draw=lambda rng: ([props.token_ids(rng, longest=4) for _ in range(rng.randint(2, 3))], False),
    draws=8,
    run=_observe_step,
    shown=lambda pieces, exported: {"ids of each call": _Words(pieces), "exported first": exported},
    mistakes=[_from_zero, _cache_copied, _length_frozen, _start_read, _one_position],
    lends=[ShortDecoder, StaticLayer],
)


# describe_inputs


def describe_inputs(cache: Cache, max_length: int) -> tuple[Any, Any]:
    example = (torch.zeros(1, 2, dtype=torch.int64), torch.tensor(0), cache)
    return example, ({1: Dim("new", min=1, max=max_length)}, None, [(None, None)] * len(cache))


class _Outline(nn.Module):
    """Has the step's inputs and almost none of its work, so that it exports at once."""

    def forward(self, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        return ids + start + cache[0][0].sum()


def _observe_inputs(answer: Callable[..., Any], layers: int, max_length: int) -> dict[str, Any]:
    cache = empty_cache([layers, 1, 2, max_length, 4])
    result = answer(cache, max_length)
    require(isinstance(result, tuple | list) and len(result) == 2, "Return a pair: `example, dynamic_shapes`.")
    example, dynamic_shapes = result
    require(isinstance(example, tuple) and len(example) == 3, "The example should be a tuple: `(ids, start, cache)`.")
    ids, start, _ = example
    require(isinstance(start, Tensor), "`start` is not a tensor in the example, so its value becomes a constant.")
    require_tensor(start, [], "The example's `start`")
    is_row = isinstance(ids, Tensor) and ids.ndim == 2 and len(ids) == 1
    require(is_row and ids.dtype == start.dtype == torch.int64, "`ids` should be [1, new], and it and `start` int64.")
    require(ids.shape[1] > 1, "The example's `ids` has fewer than 2 tokens, so torch freezes its length.")
    try:
        step = _export(_Outline(), example, dynamic_shapes)
    except Exception as error:
        raise Unmet(f"torch.export refused these inputs: {_headline(error)}") from None

    def takes(length: int) -> bool:
        try:
            with unwatched():
                step(torch.zeros(1, length, dtype=torch.int64), torch.tensor(0), cache)
        except (AssertionError, RuntimeError):
            return False
        return True

    return {"lengths accepted": [length for length in range(1, max_length + 3) if takes(length)]}


@mistake("nothing dynamic")
def _nothing_dynamic(cache: Cache, max_length: int) -> Any:
    """No axis is open, so the program takes only the example's length. It could run one size of prompt, and couldn't
    decode."""
    return describe_inputs(cache, max_length)[0], None


@mistake("an example of one token")
def _one_token(cache: Cache, max_length: int) -> Any:
    """A decode step is the natural example, but torch treats a size of 1 as a constant, because such an axis
    broadcasts. The package could never prefill. Trace with 2 or more: the result then takes 1 as well."""
    return (torch.zeros(1, 1, dtype=torch.int64), torch.tensor(0), cache), describe_inputs(cache, max_length)[1]


@mistake("start as a Python int")
def _plain_start(cache: Cache, max_length: int) -> Any:
    """Whatever isn't a tensor is baked into the program. Every token would be written to the example's position.
    Use `torch.tensor(0)`."""
    (ids, _, _), dynamic_shapes = describe_inputs(cache, max_length)
    return (ids, 0, cache), dynamic_shapes


@mistake("no maximum")
def _no_maximum(cache: Cache, max_length: int) -> Any:
    """The length has no upper bound, so the program claims to take prompts that don't fit in its cache, and the
    compiler can't count on the bound. Give the `Dim` a `max`."""
    example, (_, *rest) = describe_inputs(cache, max_length)
    return example, ({1: Dim("new", min=1)}, *rest)


DESCRIBE_INPUTS = Exercise(
    reference=describe_inputs,
    examples=[(1, 6), (2, 9)],
    draw=lambda rng: (rng.randint(1, 3), rng.randint(8, 16)),
    draws=3,
    run=_observe_inputs,
    shown=lambda layers, max_length: {"layers in the cache": layers, "max_length": max_length},
    mistakes=[_nothing_dynamic, _one_token, _plain_start, _no_maximum],
)


# mismatches


def mismatches(manifest: Manifest, here: Manifest) -> set[str]:
    if manifest["format_version"] != 1:
        return {"format_version"}
    fits = {
        "torch_version": manifest["torch_version"].partition("+")[0] == here["torch_version"].partition("+")[0],
        "platform": manifest["platform"] == here["platform"],
        "cpu_features": set(manifest["cpu_features"]) <= set(here["cpu_features"]),
    }
    return {field for field, fit in fits.items() if not fit}


def _machine(version: str = "2.13.0", platform: str = "linux-x86_64", features: str = "avx2 fma") -> Manifest:
    return {"torch_version": version, "platform": platform, "cpu_features": features.split()}


def _built_on(*machine: Any, **changes: Any) -> Manifest:
    return {"format_version": 1} | _machine(*machine, **changes)


def _draw_machines(rng: random.Random) -> Case:
    def machine() -> tuple[str, str, str]:
        return (
            rng.choice(["2.13.0", "2.13.0", "2.13.1", "2.11.0"]) + rng.choice(["", "+cpu", "+cu130"]),
            rng.choice(["linux-x86_64", "linux-x86_64", "darwin-x86_64"]),
            " ".join(rng.sample(["avx2", "fma", "avx512_f"], rng.randint(1, 3))),
        )

    manifest = _built_on(*machine()) if rng.random() < 0.85 else {"format_version": rng.choice([0, 2, 3])}
    return manifest, _machine(*machine())


@mistake("the same CPU demanded")
def _same_cpu(manifest: Manifest, here: Manifest) -> set[str]:
    """You refuse a CPU that has more than the package needs. A package built on an old laptop runs on a new server,
    and that is the safe way to build one."""
    differs = manifest["format_version"] == 1 and set(manifest["cpu_features"]) != set(here["cpu_features"])
    return mismatches(manifest, here) | ({"cpu_features"} if differs else set())


@mistake("subset the wrong way round")
def _backwards(manifest: Manifest, here: Manifest) -> set[str]:
    """You ask whether the package uses all that this CPU has. It is the other way round: AVX-512 code would get past
    you onto a CPU without it, and kill the process with "illegal instruction"."""
    theirs = manifest.get("cpu_features", [])
    return mismatches(manifest | {"cpu_features": here["cpu_features"]}, here | {"cpu_features": theirs})


@mistake("build tag compared")
def _tag_compared(manifest: Manifest, here: Manifest) -> set[str]:
    """What follows the `+` names a build, and not a release. You would refuse a CPU package on every machine that
    installed the same torch with CUDA."""
    differs = manifest["format_version"] == 1 and manifest["torch_version"] != here["torch_version"]
    return mismatches(manifest, here) | ({"torch_version"} if differs else set())


@mistake("an unknown format read")
def _format_last(manifest: Manifest, here: Manifest) -> set[str]:
    """You read other fields before you knew the format. A later one may not have them, and its user would get a
    KeyError where they should be told to upgrade."""
    return mismatches(manifest | {"format_version": 1}, here) | mismatches(manifest, here)


@mistake("only the first mismatch")
def _first_only(manifest: Manifest, here: Manifest) -> set[str]:
    """You returned at the first mismatch. The user would install another torch, and only then learn that the package
    can't run on their machine anyway."""
    return set(sorted(mismatches(manifest, here), reverse=True)[:1])


@mistake("sets compared like numbers")
def _superset(manifest: Manifest, here: Manifest) -> set[str]:
    """For sets, `a > b` is not the opposite of `a <= b`: both are false when each has something that the other lacks.
    A package would get past you onto a CPU that has other features than it needs. Ask `not a <= b`."""
    holds_all = set(manifest.get("cpu_features", [])) > set(here["cpu_features"])
    return mismatches(manifest, here) - (set() if holds_all else {"cpu_features"})


@mistake("a set of letters")
def _letters(manifest: Manifest, here: Manifest) -> set[str]:
    """`set("format_version")` takes the name apart, so the user would be shown letters. Write it in braces."""
    return mismatches(manifest, here) if manifest["format_version"] == 1 else set("format_version")


MISMATCHES = Exercise(
    reference=mismatches,
    examples=[
        (_built_on(), _machine()),
        (_built_on("2.13.1"), _machine()),
        (_built_on("2.13.0+cpu"), _machine("2.13.0+cu130")),
        (_built_on(features="avx2"), _machine()),
        (_built_on(features="avx2 avx512_f fma"), _machine()),
        (_built_on(features="fma avx2"), _machine()),
        (_built_on(features="avx2 avx512_f"), _machine()),
        (_built_on("2.11.0", "darwin-arm64", "neon"), _machine()),
        ({"format_version": 2}, _machine()),
    ],
    draw=_draw_machines,
    draws=40,
    mistakes=[_same_cpu, _backwards, _tag_compared, _format_last, _first_only, _superset, _letters],
)


# guard_inputs


def guard_inputs(ids: Tensor, start: int, manifest: Manifest) -> Int[Tensor, "1 new"]:
    if ids.dtype != torch.int64 or ids.ndim != 2 or ids.shape[0] != 1 or ids.shape[1] == 0:
        raise ValueError(f"ids must be one row of int64, and not {ids.dtype} {list(ids.shape)}.")
    if ids.min() < 0 or ids.max() >= manifest["vocab_size"]:
        raise ValueError(f"Token ids must be from 0 to {manifest['vocab_size'] - 1}.")
    if start < 0 or start + ids.shape[1] > manifest["max_length"]:
        raise ValueError(f"{ids.shape[1]} tokens from position {start} don't fit in {manifest['max_length']} slots.")
    return ids.contiguous()


_LIMITS = {"vocab_size": 10, "max_length": 4}


def _observe_guard(answer: Callable[..., Any], ids: Tensor, start: int, manifest: Manifest, strided: bool) -> str:
    """Strides are made here, because copying a case would lose them."""
    given = ids.repeat_interleave(2, dim=-1)[..., ::2] if strided else ids.clone()
    try:
        result = answer(given, start, manifest)
    except ValueError:
        return _Words("a ValueError")
    require(isinstance(result, Tensor), "It neither raised a ValueError nor returned a tensor. Is a `return` missing?")
    same = result.dtype == ids.dtype and torch.equal(result, ids)
    return _Words(f"{'the same' if same else 'other'} ids, {'' if result.is_contiguous() else 'not '}contiguous")


def _guarded(ids: Any, start: int = 0, dtype: torch.dtype = torch.int64, strided: bool = False) -> Case:
    return torch.tensor(ids, dtype=dtype), start, _LIMITS, strided


def _draw_guarded(rng: random.Random) -> Case:
    vocab, length = rng.randint(5, 40), rng.randint(1, 5)
    ids = torch.tensor([[rng.choice([0, vocab - 1, rng.randrange(vocab)]) for _ in range(length)]])
    start, room = rng.randint(0, 3), rng.choice([0, 0, 1, 4, -1])
    if rng.random() < 0.25:
        ids[0, rng.randrange(length)] = rng.choice([-1, vocab])
    elif rng.random() < 0.3:
        ids = rng.choice([ids.int(), ids.float(), ids[0], ids[None], ids.repeat(2, 1), ids[:, :0]])
    manifest = {"vocab_size": vocab, "max_length": max(1, start + length + room)}
    return ids, start, manifest, rng.random() < 0.4


@mistake("layout left as it came")
def _not_contiguous(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """A slice such as `ids[:, ::2]` shares its parent's memory, and compiled code reads that memory in order. It would
    answer another prompt, with no error. Return `ids.contiguous()`."""
    guard_inputs(ids, start, manifest)
    return ids


@mistake("start not counted")
def _start_forgotten(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You compared the number of new tokens with the limit, and not where they end. One token always passes that test,
    so a long reply would run off the end of the cache."""
    return guard_inputs(ids, min(start, 0), manifest)


@mistake("last slot refused")
def _last_slot(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """Tokens that end exactly at `max_length` fit. You would refuse the longest prompt that the package promises."""
    return guard_inputs(ids, start, manifest | {"max_length": manifest["max_length"] - 1})


@mistake("a batch let through")
def _batch_allowed(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """The package was compiled for one row. Given two, it would answer the first and drop the second in silence."""
    guard_inputs(ids[:1] if ids.ndim == 2 else ids, start, manifest)
    return ids.contiguous()


@mistake("dtype not checked")
def _any_dtype(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """Compiled code converts nothing. It would read each pair of int32 ids as one enormous int64."""
    guard_inputs(ids.long(), start, manifest)
    return ids.contiguous()


@mistake("only the first position checked")
def _first_position(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """You make sure that the first token fits, and not the last. A long prompt would run off the end of the cache.
    The number of tokens is `ids.shape[1]`: `len(ids)` is 1."""
    return guard_inputs(ids, start, manifest | {"max_length": manifest["max_length"] + ids.numel() - 1})


@mistake("everything refused")
def _always_refused(ids: Tensor, start: int, manifest: Manifest) -> Tensor:
    """One of your tests fails for good ids too, so the package could never be called. Call your function on this input
    to see which. A dtype equals only torch's own `torch.int64`, and never a string or NumPy's."""
    raise ValueError


GUARD_INPUTS = Exercise(
    reference=guard_inputs,
    examples=[
        _guarded([[3, 7]]),
        _guarded([[3, 7]], strided=True),
        _guarded([[3, 7], [1, 2]]),
        _guarded([3]),
        _guarded([[]]),
        _guarded([[3, 7]], dtype=torch.int32),
        _guarded([[0, 9]]),
        _guarded([[3, 10]]),
        _guarded([[-1, 3]]),
        _guarded([[3]], start=3),
        _guarded([[3, 7]], start=3),
        _guarded([[3]], start=-1),
    ],
    draw=_draw_guarded,
    draws=40,
    run=_observe_guard,
    shown=lambda ids, start, manifest, strided: {
        "ids": _Words(f"{ids.tolist()}, {ids.dtype}{', as a slice of a longer tensor' * strided}"),
        "start": start,
        "manifest": manifest,
    },
    mistakes=[
        _not_contiguous,
        _start_forgotten,
        _last_slot,
        _batch_allowed,
        _any_dtype,
        _first_position,
        _always_refused,
    ],
)


# generate_from


class _Package:
    """Stands in for a compiled step. It notes each call, and objects to those that the real one would misread."""

    def __init__(self, manifest: Manifest) -> None:
        self.step, self.manifest = StepModule(run_step, _decoder()), manifest
        self.calls: list[tuple[int, list[int]]] = []

    def __call__(self, ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        require(len(self.calls) < 40, "It called the package 40 times, and was stopped. Does the loop end?")
        require(isinstance(start, Tensor) and start.ndim == 0, "A package takes `start` as `torch.tensor(start)`.")
        require(isinstance(ids, Tensor), "A package takes `ids` as a tensor of shape [1, new].")
        try:
            guard_inputs(ids, int(start), self.manifest)
        except ValueError as error:
            raise Unmet(f"An input reached the package unguarded. {error}") from None
        self.calls.append((int(start), ids[0].tolist()))
        with unwatched():
            return self.step(ids, start, cache)


def generate_from(
    package: Any, manifest: Manifest, prompt: list[int], max_new_tokens: int, stop_ids: set[int]
) -> list[int]:
    cache = empty_cache(manifest["cache_shape"])
    reply: list[int] = []
    unfed, start = prompt, 0
    while len(reply) < max_new_tokens and start < manifest["max_length"]:
        ids = guard_inputs(torch.tensor([unfed]), start, manifest)
        token = int(package(ids, torch.tensor(start), cache).argmax())
        if token in stop_ids:
            break
        reply.append(token)
        unfed, start = [token], start + len(unfed)
    return reply


def _observe_loop(answer: Callable[..., Any], max_length: int, *rest: Any) -> dict[str, Any]:
    package = _Package(_manifest(max_length))
    try:
        reply, refused = answer(package, _manifest(max_length), *rest), False
    except ValueError:
        reply, refused = [], True
    return {"reply": reply, "ValueError": refused, "calls as (start, ids)": package.calls}


def _looping(prompt: list[int], limit: int, stop_at: int | None = None, max_length: int = SLOTS) -> Case:
    """A case whose stop id is the token that the model would say at step `stop_at`."""
    said = [] if stop_at is None else generate_from(_Package(_manifest()), _manifest(), prompt, stop_at + 1, set())
    return max_length, prompt, limit, set(said[-1:])


def _draw_loop(rng: random.Random) -> Case:
    prompt = props.token_ids(rng, longest=5)
    return _looping(prompt, rng.randint(1, 5), rng.choice([None, None, 0, 2]), rng.choice([6, 8, SLOTS]))


@mistake("start moved by one after the prompt")
def _start_by_one(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """Prefill fills a slot for every token of the prompt, and you moved `start` on by 1. The reply would overwrite the
    question, and never see the rest of it."""
    calls = iter(range(SLOTS))
    return generate_from(lambda ids, _, cache: package(ids, torch.tensor(next(calls)), cache), manifest, *rest)


@mistake("whole text fed again")
def _fed_again(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """The reply is right, but every call starts from 0 with all the text so far. That is lesson 01's quadratic loop,
    compiled."""
    fed: list[Tensor] = []

    def from_the_top(ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        fed.append(ids)
        return package(torch.cat(fed, dim=1), start * 0, cache)

    return generate_from(from_the_top, manifest, *rest)


@mistake("a new cache for each call")
def _cache_dropped(package: Any, manifest: Manifest, *rest: Any) -> list[int]:
    """The package remembers nothing: its memory is the cache that you pass. With a new one each time, the first token
    would be right and the rest would attend to zeros."""
    shape = manifest["cache_shape"]
    return generate_from(lambda ids, start, _: package(ids, start, empty_cache(shape)), manifest, *rest)


@mistake("never stops")
def _never_stops(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """No stop id is noticed, so every reply would run to the limit. If your token is a tensor, `token in stop_ids` is
    always False."""
    return generate_from(package, manifest, prompt, limit, set())


@mistake("an error when the cache fills")
def _overflows(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """When the cache is full you feed one more token, and the guard raises. The caller would lose a long reply at its
    last word. End the loop and return what you have."""
    reply = generate_from(package, manifest, prompt, limit, stop_ids)
    if len(reply) < limit and len(prompt) + len(reply) > manifest["max_length"]:
        raise ValueError
    return reply


@mistake("last token dropped when the cache fills")
def _one_short(package: Any, manifest: Manifest, prompt: list[int], limit: int, stop_ids: set[int]) -> list[int]:
    """The call that fills the cache still chooses a token, which needs no slot, and you threw it away. The longest
    prompt that fits would get an empty reply."""
    return generate_from(package, manifest, prompt, limit, stop_ids)[: manifest["max_length"] - len(prompt)]


@mistake("every prompt refused")
def _never_fed(*arguments: Any) -> list[int]:
    """A ValueError comes before your first call, even for a prompt that fits. Does `guard_inputs` get int64 ids of
    shape [1, new]? `torch.tensor(prompt)` lacks the first axis, and `torch.tensor([prompt])` has it."""
    raise ValueError


GENERATE_FROM = Exercise(
    reference=generate_from,
    examples=[
        _looping([3, 7], 1),
        _looping([3, 7], 3),
        _looping([4, 1, 9], 5, stop_at=2),
        _looping([4, 1, 9], 5, max_length=4),
        _looping([4, 1, 9], 2, max_length=3),
        _looping([4, 1, 9], 2, max_length=2),
    ],
    draw=_draw_loop,
    run=_observe_loop,
    shown=lambda *case: dict(zip(["max_length", "prompt", "max_new_tokens", "stop_ids"], case, strict=True)),
    mistakes=[_start_by_one, _fed_again, _cache_dropped, _never_stops, _overflows, _one_short, _never_fed],
    uses=["guard_inputs"],
    lends=[empty_cache],
)


# forward_for_generate


def forward_for_generate(
    package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Int[Tensor, "1 seq"]
) -> CausalLMOutput:
    tokens = input_ids[0].tolist()
    start = len(held) if len(held) < len(tokens) and tokens[: len(held)] == held else 0
    logits = package(guard_inputs(input_ids[:, start:], start, manifest), torch.tensor(start), cache)
    held[:] = tokens
    return CausalLMOutput(logits=logits[:, None])


def _observe_generate(answer: Callable[..., Any], prompts: list[list[int]]) -> dict[str, Any]:
    """Let transformers' own generate() drive the answer, once for each prompt, over one cache."""
    manifest = _manifest()
    package, cache = _Package(manifest), empty_cache(manifest["cache_shape"])
    held: list[int] = []
    before: list[int] = []
    wasted = 0

    def forward(input_ids: Tensor) -> Any:
        nonlocal before, wasted
        tokens, calls = input_ids[0].tolist(), len(package.calls)
        output = answer(package, manifest, cache, held, input_ids)
        require(isinstance(output, CausalLMOutput), "generate() reads `.logits`, so return a CausalLMOutput.")
        require_tensor(output.logits, [1, 1, props.VOCAB], "`logits`")
        needed = len(tokens) - len(before) * (len(before) < len(tokens) and tokens[: len(before)] == before)
        wasted += max(0, sum(len(ids) for _, ids in package.calls[calls:]) - needed)
        before = tokens
        return output

    shell = GenerateShell(_decoder().model.config, forward)
    replies = [shell.generate(torch.tensor([prompt]), max_new_tokens=2)[0, len(prompt) :] for prompt in prompts]
    return {"replies": torch.stack(replies), "tokens fed needlessly": wasted, "held afterwards": held}


def _followed_by_its_reply(prompt: list[int], tokens: int, more: list[int]) -> Case:
    reply = generate_from(_Package(_manifest()), _manifest(), prompt, tokens, set())
    return ([prompt, prompt + reply + more],)


def _draw_prompts(rng: random.Random) -> Case:
    first, second = props.token_ids(rng, longest=3), props.token_ids(rng, longest=5)
    return _followed_by_its_reply(first, 2, second) if rng.random() < 0.3 else ([first, second],)


@mistake("held by length alone")
def _by_length(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You skip as many tokens as are held, without asking whether they are the same tokens. A second, longer question
    would be answered as if it began with the first."""
    held[:] = input_ids[0, : len(held)].tolist()
    return forward_for_generate(package, manifest, cache, held, input_ids)


@mistake("held never updated")
def _held_rebound(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """The caller's `held` stays empty, so every token recomputes the whole text. `held = tokens` only renames things
    inside your function; `held[:] = tokens` changes the list."""
    return forward_for_generate(package, manifest, cache, list(held), input_ids)


@mistake("no seq axis")
def _no_seq_axis(*arguments: Any) -> Any:
    """generate() takes `logits[:, -1]`, as you did in lesson 01, so it needs a seq axis even of size 1. Without one it
    would be choosing from a single score."""
    return CausalLMOutput(logits=forward_for_generate(*arguments).logits[:, 0])


@mistake("nothing left to feed")
def _nothing_to_feed(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """When the input is exactly what is held, you feed no tokens, and logits come only from feeding one. Asking again
    for a reply would fail."""
    if input_ids[0].tolist() == held:
        guard_inputs(input_ids[:, :0], len(held), manifest)
    return forward_for_generate(package, manifest, cache, held, input_ids)


@mistake("cache never reused")
def _never_reused(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """You always feed from position 0, so every token recomputes the whole text. Do you update `held` before you
    compare with it, or compare a list with a tensor?"""
    held.clear()
    return forward_for_generate(package, manifest, cache, held, input_ids)


@mistake("old text left in held")
def _held_extended(package: Any, manifest: Manifest, cache: Cache, held: list[int], input_ids: Tensor) -> Any:
    """When a new text begins, you add it to the old one in `held`. Nothing matches after that, so from the second
    question on, every token would recompute the whole text. Use `held[:] = tokens`."""
    before = list(held)
    output = forward_for_generate(package, manifest, cache, held, input_ids)
    if held[:-1][: len(before)] != before:
        held[:0] = before
    return output


@mistake("only the last token fed")
def _last_token(package: Any, manifest: Manifest, *rest: Any) -> Any:
    """You take it that only one token follows those that are held. A chat's next turn adds many, and the model would
    never read the new question."""

    def last_only(ids: Tensor, start: Tensor, cache: Cache) -> Tensor:
        return package(ids[:, -1:] if start else ids, start, cache)

    return forward_for_generate(last_only, manifest, *rest)


FORWARD_FOR_GENERATE = Exercise(
    reference=forward_for_generate,
    examples=[
        ([[3, 7]],),
        ([[3, 7], [4, 1, 9, 2]],),
        ([[4, 1, 9], [5]],),
        _followed_by_its_reply([3, 7], 2, [6]),
        _followed_by_its_reply([3, 7], 1, []),
    ],
    draw=_draw_prompts,
    draws=7,
    run=_observe_generate,
    shown=lambda prompts: {"prompts, one generate() each": _Words(prompts), "max_new_tokens": 2},
    mistakes=[_by_length, _held_rebound, _no_seq_axis, _nothing_to_feed, _never_reused, _held_extended, _last_token],
    uses=["guard_inputs"],
)

EXERCISES = [RUN_STEP, DESCRIBE_INPUTS, MISMATCHES, GUARD_INPUTS, GENERATE_FROM, FORWARD_FOR_GENERATE]
