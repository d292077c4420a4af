"""Lesson 15's exercises: what an answer is run on, and how it is observed."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, require, require_tensor, strictly
from helpers.course.checking.drawing import Words
from helpers.course.checks import props
from helpers.course.checks.on_the_gpu import mistakes
from helpers.course.checks.on_the_gpu.reference import (
    finish_time,
    gpu_times,
    kernel_bytes,
    norm_program,
    replay,
    run_in_bucket,
)
from helpers.course.on_the_gpu.operations import Operation
from helpers.course.on_the_gpu.tiles import launch_norm, tile_for
from helpers.course.on_the_gpu.traces import queued

# gpu_times


def _events(*events: tuple[str, str, float, float]) -> Case:
    return ([dict(zip(("name", "cat", "ts", "dur"), event, strict=True)) for event in events],)


def _draw_trace(rng: random.Random) -> Case:
    work = [float(rng.randint(1, 20)) for _ in range(rng.randint(1, 3))]
    events = queued(rng.sample(["mm", "add", "mul"], len(work)), work, float(rng.randint(3, 12)))
    if rng.random() < 0.5:
        last_kernel = events[-1]
        wait = {"ts": last_kernel["ts"] - 1, "dur": last_kernel["dur"] + rng.randint(2, 6)}
        events.append({"name": "sync", "cat": "cuda_runtime"} | wait)
    origin = rng.randint(1, 90) * 100
    return ([event | {"ts": event["ts"] + origin} for event in rng.sample(events, len(events))],)


GPU_TIMES = Exercise(
    reference=gpu_times,
    examples=[
        _events(("mm", "cpu_op", 100.0, 10.0), ("mm", "kernel", 110.0, 4.0)),
        _events(("mm", "kernel", 110.0, 4.0), ("add", "kernel", 120.0, 2.0), ("mm", "cpu_op", 100.0, 10.0)),
        _events(("mm", "cpu_op", 0.0, 10.0), ("sync", "cuda_runtime", 10.0, 30.0), ("mm", "kernel", 12.0, 25.0)),
    ],
    draw=_draw_trace,
    mistakes=mistakes.for_gpu_times,
)


# finish_time

FINISH_TIME = Exercise(
    reference=finish_time,
    examples=[
        ([2.0], 10.0),
        ([2.0, 2.0, 2.0], 10.0),
        ([25.0, 25.0], 10.0),
        ([25.0, 2.0, 2.0, 2.0], 10.0),
        ([2.0, 25.0, 2.0], 10.0),
        ([1.5], 0.5),
    ],
    draw=lambda rng: (
        [float(rng.choice([1, 2, 3, rng.randint(10, 40)])) for _ in range(rng.randint(2, 8))],
        float(rng.randint(4, 12)),
    ),
    mistakes=mistakes.for_finish_time,
)


# kernel_bytes


def _draw_operations(rng: random.Random) -> Case:
    names, operations = ["x", "y", "w"], []
    for output in "abcd"[: rng.randint(1, 4)]:
        operations.append(Operation(rng.choice(["add", "mul"]), [names[-1], rng.choice(names)], output))
        names.append(output)
    sizes = {name: 4 * size for name, size in zip(names, rng.sample(range(1, 99), len(names)), strict=True)}
    return operations, sizes, {names[-1], *rng.sample(names, rng.randint(0, 2))}


def _shown_operations(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> dict[str, Any]:
    lines = [f"{operation.output} = {operation.name}({', '.join(operation.inputs)})" for operation in operations]
    return {"operations": Words("; ".join(lines)), "sizes": sizes, "needed": needed}


_ADD, _MUL = Operation("add", ["x", "y"], "a"), Operation("mul", ["a", "x"], "b")
_SIZES = {"x": 100, "y": 4, "a": 100, "b": 100}
KERNEL_BYTES = Exercise(
    reference=kernel_bytes,
    examples=[
        ([_ADD], {"x": 100, "y": 4, "a": 100}, {"a"}),
        *(([_ADD, _MUL], _SIZES, needed) for needed in ({"b"}, {"a", "b"}, {"b", "y"})),
        ([_ADD], {"x": 100, "y": 4, "a": 100, "z": 40}, {"a", "z"}),
    ],
    draw=_draw_operations,
    shown=_shown_operations,
    mistakes=mistakes.for_kernel_bytes,
    lends=[Operation],
)


# replay and run_in_bucket

_VOCAB, _OLD_SLOT, _SPARE_SLOT = 10, 7, 8


class _Graph:
    """A step that keeps each token id in its slot of a cache. A token's "logits" are its id and its slot."""

    def __init__(self, size: int, cache: Tensor, replayed: list[int], slot: int = _SPARE_SLOT) -> None:
        self.inputs = {"token_ids": torch.zeros(size, dtype=torch.long), "slots": torch.full([size], slot)}
        self.output = torch.stack([*self.inputs.values()], dim=1).float()
        self._cache, self._replayed = cache, replayed
        # `detach` gives the same memory under a name that an answer can't rebind.
        self._captured = [tensor.detach() for tensor in (*self.inputs.values(), self.output)]

    def replay(self) -> None:
        token_ids, slots, output = self._captured
        require(all(0 <= id < _VOCAB for id in token_ids.tolist()), "Padding needs a real token id too, such as 0.")
        require(all(0 <= slot <= _SPARE_SLOT for slot in slots.tolist()), "A token's slot lies outside the cache.")
        self._cache[slots] = token_ids
        output.copy_(torch.stack([token_ids, slots], dim=1))
        self._replayed.append(len(slots))


def _cache() -> Tensor:
    return torch.full([_SPARE_SLOT + 1], 9)


def _observe_replays(answer: Callable[..., Any], token_ids: list[list[int]], slots: list[list[int]]) -> dict[str, Any]:
    graph, results = _Graph(len(slots[0]), _cache(), []), {}
    for number, step in enumerate(zip(token_ids, slots, strict=True), 1):
        inputs = dict(zip(("token_ids", "slots"), map(torch.tensor, step), strict=True))
        results[f"result {number}"] = require_tensor(answer(graph, inputs), [len(slots[0]), 2])
    return results


def _draw_replays(rng: random.Random) -> Case:
    size, steps = rng.randint(1, 3), range(rng.randint(2, 3))
    return [rng.sample(range(1, 9), size) for _ in steps], [rng.sample(range(_SPARE_SLOT), size) for _ in steps]


_LOGITS = "The check's tiny step gives each token a row of two logits: the token's id, and its slot."
REPLAY = Exercise(
    reference=replay,
    examples=[([[5]], [[1]]), ([[5], [7]], [[1], [2]])],
    draw=_draw_replays,
    run=_observe_replays,
    shown=lambda token_ids, slots: {"token_ids, a call a line": token_ids, "slots, a call a line": slots},
    note=f"{_LOGITS} The results are read after the last call.",
    mistakes=mistakes.for_replay,
)


def _observe_bucket(
    answer: Callable[..., Any], sizes: list[int], token_ids: list[int], slots: list[int]
) -> dict[str, Any]:
    cache, replayed = _cache(), list[int]()
    graphs = {size: _Graph(size, cache, replayed, _OLD_SLOT) for size in sizes}
    logits = answer(graphs, torch.tensor(token_ids), torch.tensor(slots), _SPARE_SLOT)
    return {"logits": logits, "sizes replayed": replayed, "cache": cache[:_SPARE_SLOT]}


def _draw_bucket(rng: random.Random) -> Case:
    sizes, count = [8, *rng.sample(range(1, 8), 3)], rng.randint(1, 6)
    return rng.sample(sizes, 4), rng.sample(range(1, 9), count), rng.sample(range(1, _OLD_SLOT), count)


RUN_IN_BUCKET = Exercise(
    reference=run_in_bucket,
    examples=[([1, 2, 4], [5, 6], [1, 4]), ([1, 2, 4], [5, 6, 7], [1, 4, 6]), ([6, 3, 1], [5, 6], [3, 2])],
    draw=_draw_bucket,
    run=_observe_bucket,
    shown=lambda sizes, token_ids, slots: {
        "sizes of the graphs": sizes,
        "token_ids": token_ids,
        "slots": slots,
        "spare_slot": _SPARE_SLOT,
    },
    note=(
        f"{_LOGITS} It keeps the id in that slot of a cache, whose slots all held 9. An earlier step left the id 0 and "
        f"the slot {_OLD_SLOT} in the input buffers."
    ),
    mistakes=mistakes.for_run_in_bucket,
    uses=["replay"],
)


# norm_program


def _observe_norm(answer: Callable[..., Any], *case: Any) -> dict[str, Any]:
    return dict(zip(("summed", "out", "numbers moved"), launch_norm(answer, *case), strict=True))


def _draw_norm(rng: random.Random) -> Case:
    rows, width = rng.randint(1, 3), rng.randint(3, 7)
    numbers = torch.randn(2 * rows + 1, width, generator=props.generator(rng)).round(decimals=1)
    return numbers[:rows], numbers[rows:-1], numbers[-1], rng.choice([0.5, 2.0])


def _shown_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> dict[str, Any]:
    return {"x": x, "residual": residual, "weight": weight, "eps": eps, "tile": tile_for(len(weight))}


_X, _RESIDUAL = torch.tensor([[1.0, 0, 4], [0, 2, -1]]), torch.tensor([[0.0, 1, 1], [2, 0, -1]])
_WEIGHT = torch.tensor([3.0, 6, 3])
NORM_PROGRAM = Exercise(
    reference=norm_program,
    examples=[(_X[:1], _RESIDUAL[:1], _WEIGHT, 0.0), (_X, _RESIDUAL, _WEIGHT, 0.0), (_X, _RESIDUAL, _WEIGHT, 7.0)],
    draw=_draw_norm,
    run=_observe_norm,
    shown=_shown_norm,
    note="The outputs hold nan until a program stores to them.",
    mistakes=mistakes.for_norm_program,
)

EXERCISES = strictly(GPU_TIMES, FINISH_TIME, REPLAY, RUN_IN_BUCKET, KERNEL_BYTES, NORM_PROGRAM)
