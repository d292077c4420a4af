"""Lesson 10's exercises: what an answer is run on, and how it is observed."""

import inspect
import io
import random
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache as memoized
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from helpers.course.checking import Case, Exercise, Unmet, require, require_tensor, strictly, unwatched
from helpers.course.checking.drawing import Words
from helpers.course.checks import props
from helpers.course.checks.aotinductor import mistakes
from helpers.course.checks.aotinductor.reference import (
    Manifest,
    describe_inputs,
    forward_for_generate,
    generate_from,
    guard_inputs,
    mismatches,
    run_step,
)
from helpers.course.generate_shell import GenerateShell
from helpers.course.short_decoder import ShortDecoder
from helpers.course.static_cache import Cache, StaticLayer, StepModule, cache_shape, empty_cache, static_attention
from helpers.course.tiny import tiny_model

SLOTS = 12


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


def _exported_step(answer: Any) -> nn.Module:
    decoder = _decoder(layers=1)
    inputs = describe_inputs(empty_cache(cache_shape(decoder.model.config, SLOTS)), SLOTS)
    try:
        return _export(StepModule(answer, decoder), *inputs)
    except Exception as error:
        reason = _headline(error)
    if "data-dependent" in reason:
        raise Unmet(
            "The export failed, because Python needed a number from inside a tensor, as `int(start)` and "
            "`if start == 0` do. While exporting, a tensor has a shape and no values. Leave `start` a tensor."
        )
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
    is_ours = function.__module__ in (run_step.__module__, mistakes.__name__)
    step = (_exported_once if is_ours else _exported_step)(function)
    with unwatched():
        return feed(step)


RUN_STEP = Exercise(
    reference=run_step,
    examples=[([[3, 7]], False), ([[3, 7], [1]], False), ([[5], [4, 1], [9] * (SLOTS - 3)], True)],
    draw=lambda rng: ([props.token_ids(rng, longest=4) for _ in range(rng.randint(2, 3))], False),
    draws=8,
    run=_observe_step,
    shown=lambda pieces, exported: {"ids of each call": Words(pieces), "exported first": exported},
    mistakes=mistakes.for_run_step,
    lends=[ShortDecoder, StaticLayer],
)


# describe_inputs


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
    require(
        is_row and ids.dtype == start.dtype == torch.int64,
        "`ids` should have shape [1, new]. `ids` and `start` should be int64.",
    )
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


DESCRIBE_INPUTS = Exercise(
    reference=describe_inputs,
    examples=[(1, 6), (2, 9)],
    draw=lambda rng: (rng.randint(1, 3), rng.randint(8, 16)),
    draws=3,
    run=_observe_inputs,
    shown=lambda layers, max_length: {"layers in the cache": layers, "max_length": max_length},
    mistakes=mistakes.for_describe_inputs,
)


# mismatches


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
    mistakes=mistakes.for_mismatches,
)


# guard_inputs

_LIMITS = {"vocab_size": 10, "max_length": 4}


def _is_valid(ids: Tensor, start: int, manifest: Manifest) -> bool:
    try:
        guard_inputs(ids, start, manifest)
    except ValueError:
        return False
    return True


def _observe_guard(answer: Callable[..., Any], ids: Tensor, start: int, manifest: Manifest, strided: bool) -> str:
    """Strides are made here, because copying a case would lose them."""
    given = ids.repeat_interleave(2, dim=-1)[..., ::2] if strided else ids.clone()
    try:
        result = answer(given, start, manifest)
    except ValueError:
        if _is_valid(ids, start, manifest):
            raise  # The learner is then shown which of their tests refused good ids.
        return Words("a ValueError")
    require(isinstance(result, Tensor), "It neither raised a ValueError nor returned a tensor. Is a `return` missing?")
    same = result.dtype == ids.dtype and torch.equal(result, ids)
    return Words(f"{'the same' if same else 'other'} ids, {'' if result.is_contiguous() else 'not '}contiguous")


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
        _guarded([[3, 7]], start=-1),
        _guarded([[3]], start=0),
    ],
    draw=_draw_guarded,
    draws=40,
    run=_observe_guard,
    shown=lambda ids, start, manifest, strided: {
        "ids": Words(f"{ids.tolist()}, {ids.dtype}{', as a slice of a longer tensor' * strided}"),
        "start": start,
        "manifest": manifest,
    },
    mistakes=mistakes.for_guard_inputs,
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
            raise Unmet(f"The package got an input that `guard_inputs` would refuse. {error}") from None
        self.calls.append((int(start), ids[0].tolist()))
        with unwatched():
            return self.step(ids, start, cache)


def _observe_loop(answer: Callable[..., Any], max_length: int, prompt: list[int], *rest: Any) -> dict[str, Any]:
    package = _Package(_manifest(max_length))
    try:
        reply, refused = answer(package, _manifest(max_length), prompt, *rest), False
    except ValueError:
        if len(prompt) <= max_length and sum(len(ids) for _, ids in package.calls) < max_length:
            raise  # The cache has room, so this is a crash like any other.
        reply, refused = [], True
    return {"reply": reply, "ValueError": refused, "calls as (start, ids)": package.calls}


def _looping(prompt: list[int], limit: int, stop_at: int | None = None, max_length: int = SLOTS) -> Case:
    """A case whose stop id is the token that the model would say at step `stop_at`."""
    said = [] if stop_at is None else generate_from(_Package(_manifest()), _manifest(), prompt, stop_at + 1, set())
    return max_length, prompt, limit, set(said[-1:])


def _draw_loop(rng: random.Random) -> Case:
    prompt = props.token_ids(rng, longest=5)
    return _looping(prompt, rng.randint(1, 5), rng.choice([None, None, 0, 2]), rng.choice([6, 8, SLOTS]))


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
    mistakes=mistakes.for_generate_from,
    uses=["guard_inputs"],
    lends=[empty_cache],
)


# forward_for_generate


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
    shown=lambda prompts: {"prompts, one generate() each": Words(prompts), "max_new_tokens": 2},
    mistakes=mistakes.for_forward_for_generate,
    uses=["guard_inputs"],
)

EXERCISES = strictly(RUN_STEP, DESCRIBE_INPUTS, GUARD_INPUTS, MISMATCHES, GENERATE_FROM, FORWARD_FOR_GENERATE)
