"""Lesson 07's right answers."""

import math
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from helpers.course.nf4 import dequantize

IGNORE = -100
Examples = list[tuple[list[int], list[int]]]
Pair = tuple[Tensor, Tensor]


def lora_forward(
    x: Float[Tensor, "*batch in"], base: Any, A: Float[Tensor, "rank in"], B: Float[Tensor, "out rank"], alpha: float
) -> Float[Tensor, "*batch out"]:
    return base(x) + alpha / len(A) * (x @ A.T @ B.T)


def new_adapter(in_features: int, out_features: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    bound = 1 / math.sqrt(in_features)
    A = torch.empty(rank, in_features).uniform_(-bound, bound)
    return nn.Parameter(A), nn.Parameter(torch.zeros(out_features, rank))


def training_batch(
    examples: Examples, end_id: int, pad_id: int
) -> tuple[Int[Tensor, "batch seq"], Int[Tensor, "batch seq"]]:
    ids = [[*prompt, *reply, end_id] for prompt, reply in examples]
    labels = [[IGNORE] * len(prompt) + [*reply, end_id] for prompt, reply in examples]
    return pad_right(ids, pad_id), pad_right(labels, IGNORE)


def pad_right(rows: list[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


def reply_loss(logits: Float[Tensor, "batch seq vocab"], labels: Int[Tensor, "batch seq"]) -> Float[Tensor, ""]:
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORE)


def train_step(model: Any, optimizer: Any, ids: Int[Tensor, "batch seq"], labels: Int[Tensor, "batch seq"]) -> float:
    optimizer.zero_grad()
    loss = reply_loss(model(ids).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def merge_lora(base: Any, A: Float[Tensor, "rank in"], B: Float[Tensor, "out rank"], alpha: float) -> nn.Linear:
    layer = nn.Linear(base.in_features, base.out_features)
    layer.weight = nn.Parameter(dequantize(base) + alpha / len(A) * (B @ A))
    layer.bias = base.bias
    return layer
