"""Lesson 02's right answers."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.decoding.padding import bucket_by_length, left_pad, position_ids

__all__ = [
    "batch_logits",
    "bucket_by_length",
    "choose_pad_id",
    "cut_replies",
    "greedy_batch",
    "left_pad",
    "position_ids",
]


def choose_pad_id(tokenizer: Any, vocab_size: int) -> int:
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token for token in candidates if token is not None and token < vocab_size), 0)


def batch_logits(
    model: Any, ids: Int[Tensor, "batch seq"], mask: Int[Tensor, "batch seq"]
) -> Float[Tensor, "batch vocab"]:
    with torch.no_grad():
        return model(ids, attention_mask=mask, position_ids=position_ids(mask)).logits[:, -1]


def greedy_batch(
    model: Any,
    ids: Int[Tensor, "batch seq"],
    mask: Int[Tensor, "batch seq"],
    max_new_tokens: int,
    stop_ids: set[int],
    pad_id: int,
) -> Int[Tensor, "batch longer"]:
    finished = torch.zeros(len(ids), dtype=torch.bool)
    for _ in range(max_new_tokens):
        tokens = batch_logits(model, ids, mask).argmax(dim=-1).masked_fill(finished, pad_id)
        ids, mask = append(ids, tokens), append(mask, torch.ones_like(tokens))
        finished |= among(tokens, stop_ids)
        if finished.all():
            break
    return ids


def append(grid: Tensor, column: Tensor) -> Tensor:
    return torch.cat([grid, column[:, None]], dim=1)


def among(tokens: Tensor, stop_ids: set[int]) -> Tensor:
    return torch.isin(tokens, torch.tensor(list(stop_ids), dtype=torch.long))


def cut_replies(output: Int[Tensor, "batch longer"], width: int, stop_ids: set[int]) -> list[list[int]]:
    rows = output[:, width:].tolist()
    return [row[: next((i for i, token in enumerate(row) if token in stop_ids), len(row))] for row in rows]
