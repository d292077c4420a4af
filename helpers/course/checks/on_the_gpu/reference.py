"""Lesson 15's right answers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.on_the_gpu.operations import kernel_bytes
from helpers.course.on_the_gpu.tiles import Pointer

__all__ = ["finish_time", "gpu_times", "kernel_bytes", "norm_program", "replay", "run_in_bucket"]


def gpu_times(events: list[dict[str, Any]]) -> tuple[float, float]:
    start = min(event["ts"] for event in events)
    end = max(event["ts"] + event["dur"] for event in events)
    busy = sum((event["dur"] for event in events if event["cat"] == "kernel"), 0.0)
    return busy, end - start - busy


def finish_time(work: list[float], launch: float) -> float:
    gpu_free = 0.0
    for count, duration in enumerate(work, 1):
        gpu_free = max(gpu_free, count * launch) + duration
    return gpu_free


def replay(graph: Any, inputs: dict[str, Tensor]) -> Tensor:
    for name, tensor in inputs.items():
        graph.inputs[name].copy_(tensor)
    graph.replay()
    return graph.output.clone()


def run_in_bucket(graphs: dict[int, Any], token_ids: Tensor, slots: Tensor, spare_slot: int) -> Tensor:
    count = len(token_ids)
    size = min(size for size in graphs if size >= count)
    padding = (0, size - count)
    inputs = {"token_ids": F.pad(token_ids, padding), "slots": F.pad(slots, padding, value=spare_slot)}
    return replay(graphs[size], inputs)[:count]


def norm_program(
    row: int,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    summed: Pointer,
    out: Pointer,
    width: int,
    eps: float,
    tile: int,
) -> None:
    columns = torch.arange(tile)
    mask = columns < width
    offsets = row * width + columns
    total = x.load(offsets, mask) + residual.load(offsets, mask)
    summed.store(offsets, total, mask)
    mean_square = (total * total).sum() / width
    out.store(offsets, total / torch.sqrt(mean_square + eps) * weight.load(columns, mask), mask)
