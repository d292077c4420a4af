"""Lesson 09's exercises: what an answer is run on, and how it is observed."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as memoized
from typing import Any

import torch

from helpers.course.checking import Case, Exercise, Unmet, require, require_tensor, strictly, unwatched
from helpers.course.checking.compare import same
from helpers.course.checks import props
from helpers.course.checks.speed_limit import mistakes
from helpers.course.checks.speed_limit.reference import (
    bytes_read,
    decode_step,
    median_seconds,
    speed_limit,
    static_attention,
)
from helpers.course.short_decoder import ShortDecoder, attend, rotate
from helpers.course.static_cache import StaticLayer, cache_shape, empty_cache
from helpers.course.tiny import tiny_model


@contextmanager
def _traced(answer: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Run `answer` as torch.compile traces it, and object to a graph break, a read by Python, or a second graph."""
    function, graphs = inspect.unwrap(answer), []

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    with unwatched(), torch.no_grad():
        compiled = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
        try:
            yield compiled
            reads = any(node.target in ("item", "tolist") for graph in graphs for node in graph.graph.nodes)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise Unmet(f"It runs in Python, but has a graph break. torch says: {str(error).splitlines()[0]}") from None
        finally:
            torch._dynamo.reset_code(entry.__code__)
    require(not reads, "It runs in Python, but reads a number out of a tensor. Python would have to wait for a GPU.")
    require(len(graphs) == 1, f"It was traced {len(graphs)} times. One graph should serve every call.")


def _traced_if_right(observe: Callable[[Any], Any], answer: Callable[..., Any], reference: Callable[..., Any]) -> Any:
    """Tracing is slow, and tells nothing more about an answer that is wrong in Python."""
    in_python = observe(answer)
    if not same(observe(reference), in_python, Exercise.tolerance):
        return in_python
    with _traced(answer) as compiled:
        return observe(compiled)


# median_seconds


class _Device:
    """Like a GPU, it queues work, and time passes only when someone waits for it."""

    def __init__(self, durations: list[float]) -> None:
        self.durations, self.calls, self.now, self.queued = durations, 0, 100.0, 0.0
        self.clock_read = False

    def action(self) -> None:
        require(self.calls < len(self.durations), "It called `action` too often. Make 1 + `repeats` calls in all.")
        self.queued += self.durations[self.calls]
        self.calls += 1

    def wait(self) -> None:
        self.now, self.queued = self.now + self.queued, 0.0

    def clock(self) -> float:
        self.clock_read = True
        return self.now


def _observe_timing(answer: Callable[..., Any], durations: list[float]) -> dict[str, Any]:
    device = _Device(durations)
    seconds = answer(device.action, len(durations) - 1, device.clock, device.wait)
    require(device.clock_read, "It never called `clock`. Read the time from `clock`, not from the `time` module.")
    return {"seconds": seconds, "calls": device.calls}


MEDIAN_SECONDS = Exercise(
    reference=median_seconds,
    examples=[([30.0, 2.0],), ([30.0, 2.0, 10.0, 3.0],), ([30.0, 1.0, 4.0, 2.0, 9.0],)],
    draw=lambda rng: ([50.0, *map(float, rng.sample(range(1, 30), rng.randint(1, 6)))],),
    run=_observe_timing,
    shown=lambda durations: {"seconds that each call takes": durations, "repeats": len(durations) - 1},
    mistakes=mistakes.for_median_seconds,
)


# bytes_read


_HEADS = ["tied", "untied", "untied, with the same values as the table"]


@memoized
def _model(head: str, dtype: torch.dtype, vocab: int) -> Any:
    model = tiny_model("llama", vocab, tie_word_embeddings=head == "tied").to(dtype)
    if head == _HEADS[-1]:
        model.lm_head.weight.data.copy_(model.get_input_embeddings().weight.data)
    return model


BYTES_READ = Exercise(
    reference=bytes_read,
    examples=[(head, dtype, 32) for head in _HEADS for dtype in (torch.float32, torch.bfloat16)],
    draw=lambda rng: (rng.choice(_HEADS[:2]), rng.choice([torch.float32, torch.float16]), rng.choice([24, 48])),
    draws=8,
    run=lambda answer, *case: answer(_model(*case)),
    shown=lambda head, dtype, vocab: {"output head": head, "dtype": dtype, "embedding table": (vocab, 32)},
    mistakes=mistakes.for_bytes_read,
)


# speed_limit


def _draw_limit(rng: random.Random) -> Case:
    weights = rng.randint(1, 80) * 1e8
    machine = rng.randint(20, 90) * 1e9, rng.randint(2, 9) * rng.choice([1e10, 1e11, 1e11])
    return weights, weights * rng.choice([1, 2, 4]), rng.choice([1, 2, 4, 64, 512]), *machine


SPEED_LIMIT = Exercise(
    reference=speed_limit,
    examples=[(1e9, 2e9, tokens, 2e10, 2e11) for tokens in (1, 4, 50)] + [(1e9, 5e8, 1, 1e11, 1e11)],
    draw=_draw_limit,
    mistakes=mistakes.for_speed_limit,
)


# static_attention

_FREQUENCIES = torch.tensor([1.0, 0.3])


def _observe_attention(answer: Callable[..., Any], start: int, new: int, slots: int, traced: bool) -> dict[str, Any]:
    def feed(function: Callable[..., Any]) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(start)
        queries, keys, values, *held = (
            torch.randn(2, heads, length, 4, generator=generator)
            for heads, length in [(4, new), (2, new), (2, new), (2, slots), (2, slots)]
        )
        layer = StaticLayer(held[0], held[1], torch.arange(start, start + new))
        before = torch.stack(held)
        result = function(queries, keys, values, layer, _FREQUENCIES)
        require(
            not torch.equal(before, torch.stack(held)),
            "The tensors in `layer.keys` and `layer.values` have not changed, so the next token would find the cache "
            "empty. Write into them in place.",
        )
        return {"result": result, "cached keys": held[0], "cached values": held[1]}

    return _traced_if_right(feed, answer, static_attention) if traced else feed(answer)


STATIC_ATTENTION = Exercise(
    reference=static_attention,
    examples=[(1, 1, 3, False), (0, 2, 3, False), (2, 2, 4, False), (2, 1, 5, True)],
    draw=lambda rng: (rng.randint(0, 4), rng.randint(1, 3), rng.randint(7, 9), False),
    run=_observe_attention,
    shown=lambda start, new, slots, traced: {
        "positions": [*range(start, start + new)],
        "slots": slots,
        "traced": traced,
    },
    mistakes=mistakes.for_static_attention,
    lends=[rotate, attend, StaticLayer],
)


# decode_step


@memoized
def _decoder() -> ShortDecoder:
    return ShortDecoder(tiny_model(num_hidden_layers=1).requires_grad_(False), static_attention)


def _observe_steps(answer: Callable[..., Any], first: list[int], end_id: int, traced: bool) -> dict[str, Any]:
    def decode(step: Callable[..., Any]) -> dict[str, Any]:
        cache = empty_cache(cache_shape(_decoder().model.config, slots=4, batch=len(first)))
        tokens, position, said = torch.tensor(first)[:, None], torch.tensor([0]), []
        for _ in range(3):
            tokens, position = step(_decoder(), tokens, position, cache, end_id)
            said.append(require_tensor(tokens, [len(first), 1], "The tensor of next tokens").clone())
            require_tensor(position, [1], "The next position")
        return {"tokens of three steps": torch.cat(said, dim=1), "last position": position}

    return _traced_if_right(decode, answer, decode_step) if traced else decode(answer)


def _draw_steps(rng: random.Random) -> Case:
    first = props.token_ids(rng, longest=3)
    return first, rng.choice([first[-1], rng.randrange(props.VOCAB)]), False


DECODE_STEP = Exercise(
    reference=decode_step,
    examples=[([3], 0, False), ([3, 7], 7, False), ([5, 7], 7, True)],
    draw=_draw_steps,
    run=_observe_steps,
    shown=lambda first, end_id, traced: {"each row's first token": first, "end_id": end_id, "traced": traced},
    mistakes=mistakes.for_decode_step,
    lends=[StaticLayer],
)

EXERCISES = strictly(BYTES_READ, SPEED_LIMIT, MEDIAN_SECONDS, STATIC_ATTENTION, DECODE_STEP)
