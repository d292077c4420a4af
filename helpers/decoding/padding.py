"""Prompts of different lengths, as one rectangle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from helpers.axes import Int


def mask_from_lengths(lengths: Sequence[int]) -> Int[Tensor, "batch seq"]:
    """Mark the last `length` columns of each row as real.

    Comparing ids with the pad id would not do: that id is often a real token too.
    """
    width = max(lengths)
    return (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()


def left_pad(
    prompts: Sequence[Sequence[int]], pad_id: int
) -> tuple[Int[Tensor, "batch seq"], Int[Tensor, "batch seq"]]:
    """Return ids and mask, padded on the left so that every row's next token is predicted in the last column."""
    lengths = [len(prompt) for prompt in prompts]
    width = max(lengths)
    ids = torch.tensor([[pad_id] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    return ids, mask_from_lengths(lengths)


def position_ids(mask: Int[Tensor, "batch seq"]) -> Int[Tensor, "batch seq"]:
    """Number each row's real tokens from 0, so that padding shifts no position."""
    return (mask.cumsum(dim=-1) - 1).clamp(min=0)


def bucket_by_length(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """Group the prompts' indices into batches of similar length.

    The longest go first, so that a job which is too big for memory fails at once.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
