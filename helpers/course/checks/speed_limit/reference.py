"""Lesson 09's right answers."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.course.static_cache import Cache, StaticLayer, static_attention

__all__ = ["bytes_read", "decode_step", "median_seconds", "speed_limit", "static_attention"]

Action = Callable[[], Any]


def median_seconds(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    action()
    samples = []
    for _ in range(repeats):
        wait()
        start = clock()
        action()
        wait()
        samples.append(clock() - start)
    return statistics.median(samples)


def bytes_read(model: Any) -> int:
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    total = sum(weight.nbytes for weight in model.parameters())
    return total if table is head else total - table.nbytes


def speed_limit(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    return tokens / max(step_bytes / bandwidth, 2 * weights * tokens / flops)


def decode_step(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> tuple[Tensor, Tensor]:
    logits = decoder(tokens, [StaticLayer(keys, values, position) for keys, values in cache])
    return torch.where(tokens == end_id, tokens, logits.argmax(dim=-1, keepdim=True)), position + 1
