"""The input of one step: the new tokens of every sequence in one flat list, and where each token belongs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from helpers.axes import Int
from helpers.backends.fast.blocks import blocks_needed, slot_of
from helpers.decoding.transfers import to_device

MAX_STEP_TOKENS = 512
"""Longer input takes several steps, which bounds the memory of a step."""


class Chunk(NamedTuple):
    """Consecutive new tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    table: Sequence[int]
    num_logits: int
    """How many of the tokens, counted from the end, need logits."""
    is_long: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batch(NamedTuple):
    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    slots: Int[Tensor, " token"]
    """Where each token's keys and values go in the pool."""
    sequences: Int[Tensor, " token"]
    """The row of `grid` and `tables` that each token belongs to."""
    columns: Int[Tensor, " token"]
    is_long: Int[Tensor, " token"]
    """1 for a token whose sequence uses LongRoPE's frequencies for long sequences, and otherwise 0."""
    grid: Int[Tensor, "sequence column"]
    """The tokens' indices as a padded rectangle, for torch's attention: `grid[sequences[i], columns[i]] == i`."""
    tables: Int[Tensor, "sequence block"]
    logits_indices: Int[Tensor, " logits"]
    """The tokens that need logits."""

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        return unflatten(to_device(flatten(self), device), shapes_of(self))


Shapes = dict[str, tuple[int, ...]]


def shapes_of(batch: Batch) -> Shapes:
    """The tensors' shapes, in the order in which `flatten` stores them: the tables go last."""
    names = sorted(Batch._fields, key=lambda name: name == "tables")
    return {name: tuple(getattr(batch, name).shape) for name in names}


def flat_sizes(shapes: Shapes) -> list[int]:
    """Round each tensor's size up to an even number: compiled code expects addresses that are multiples of 16."""
    return [math.prod(shape) + math.prod(shape) % 2 for shape in shapes.values()]


def flatten(batch: Batch) -> Int[Tensor, " size"]:
    """Put a batch into one tensor, so that one copy takes the whole batch to the device.

    The tables are stored column by column. Narrow tables then fill just the start of a buffer for wide tables.
    """
    shapes = shapes_of(batch)
    sizes = flat_sizes(shapes)
    flat = torch.zeros(sum(sizes), dtype=torch.int64, device="cpu")
    by_columns = batch._replace(tables=batch.tables.T)
    for name, part in zip(shapes, flat.split(sizes), strict=True):
        tensor = getattr(by_columns, name)
        part[: tensor.numel()] = tensor.flatten()
    return flat


def unflatten(flat: Int[Tensor, " size"], shapes: Shapes) -> Batch:
    tensors = {}
    for (name, shape), part in zip(shapes.items(), flat.split(flat_sizes(shapes)), strict=True):
        values = part[: math.prod(shape)]
        tensors[name] = values.view(shape[::-1]).T.contiguous() if name == "tables" else values.view(shape)
    return Batch(**tensors)


def make_batch(chunks: Sequence[Chunk], num_blocks: int | None = None) -> Batch:
    """Flatten chunks into tensors on the CPU. The tables are `num_blocks` wide, or as wide as the longest needs."""
    width = max(len(chunk.tokens) for chunk in chunks)
    num_blocks = num_blocks or longest_table(chunks)
    per_token: list[tuple[int, ...]] = []
    logits_indices: list[int] = []
    grid = np.empty((len(chunks), width), dtype=np.int64)
    tables = np.empty((len(chunks), num_blocks), dtype=np.int64)
    for row, chunk in enumerate(chunks):
        indices = range(len(per_token), len(per_token) + len(chunk.tokens))
        for column, token in enumerate(chunk.tokens):
            position = chunk.start + column
            per_token.append((token, position, slot_of(chunk.table, position), row, column, chunk.is_long))
        _fill(grid[row], indices)
        _fill(tables[row], chunk.table)
        logits_indices += indices[len(indices) - chunk.num_logits :]
    logits_indices = logits_indices or [0]  # A compiled step takes no empty tensor.
    fields = (*zip(*per_token, strict=True), grid, tables, logits_indices)
    return Batch(*(torch.from_numpy(np.asarray(field, dtype=np.int64)) for field in fields))


def longest_table(chunks: Sequence[Chunk]) -> int:
    return blocks_needed(max(chunk.end for chunk in chunks))


def _fill(row: np.ndarray, indices: Sequence[int]) -> None:
    """Pad with the first index, so that the padding also points at the sequence's own data."""
    row[: len(indices)] = indices[: len(row)]
    row[len(indices) :] = indices[0]
