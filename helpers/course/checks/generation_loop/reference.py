"""Lesson 01's right answers."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.decoding.sampling import keep_top_k, keep_top_p
from helpers.text.stops import cut_at_stop, safe_to_show

__all__ = [
    "cut_at_stop",
    "generate_until",
    "greedy_generate",
    "keep_top_k",
    "keep_top_p",
    "next_token_logits",
    "safe_to_show",
    "to_probabilities",
]

Choose = Callable[[Tensor], int]


def all_logits(model: Any, ids: list[int]) -> Float[Tensor, "seq vocab"]:
    return model(torch.tensor([ids])).logits[0]


def next_token_logits(model: Any, ids: list[int]) -> Float[Tensor, " vocab"]:
    with torch.no_grad():
        return all_logits(model, ids)[-1]


def greedy_generate(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(best(next_token_logits(model, prompt + reply)))
    return reply


def best(logits: Tensor) -> int:
    return int(logits.argmax())


def to_probabilities(logits: Float[Tensor, "*batch vocab"], temperature: float) -> Float[Tensor, "*batch vocab"]:
    if temperature == 0:
        return (logits == logits.amax(dim=-1, keepdim=True)).float()
    return (logits / temperature).softmax(dim=-1)


def generate_until(
    model: Any, prompt: list[int], max_new_tokens: int, stop_ids: set[int], choose: Choose
) -> tuple[list[int], str]:
    reply: list[int] = []
    for _ in range(max_new_tokens):
        token = choose(next_token_logits(model, prompt + reply))
        if token in stop_ids:
            return reply, "stop"
        reply.append(token)
    return reply, "length"
