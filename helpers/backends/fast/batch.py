"""The input of one step: the new tokens of every sequence in one flat list, and where each token belongs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.axes import Int
from helpers.backends.fast.blocks import blocks_needed, slot_of

MAX_STEP_TOKENS = 512
"""Longer input takes several steps, which bounds the memory of a step."""
MAX_GRID_CELLS = 8 * MAX_STEP_TOKENS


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
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


def split_into_steps(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks, in order, into steps of bounded size."""
    step: list[Chunk] = []
    num_tokens = width = 0
    for chunk in chunks:
        for piece in _cut(chunk):
            size = len(piece.tokens)
            grid_cells = (len(step) + 1) * max(width, size)
            if num_tokens + size > MAX_STEP_TOKENS or grid_cells > MAX_GRID_CELLS:
                yield step
                step, num_tokens, width = [], 0, 0
            step.append(piece)
            num_tokens += size
            width = max(width, size)
    yield step


def _cut(chunk: Chunk) -> Iterator[Chunk]:
    """Cut a chunk that is too long for one step."""
    for offset in range(0, len(chunk.tokens), MAX_STEP_TOKENS):
        tokens = chunk.tokens[offset : offset + MAX_STEP_TOKENS]
        num_later = len(chunk.tokens) - offset - len(tokens)
        num_logits = min(max(chunk.num_logits - num_later, 0), len(tokens))
        yield Chunk(tokens, chunk.start + offset, chunk.table, num_logits, chunk.is_long)


def make_batch(chunks: Sequence[Chunk], num_blocks: int | None = None) -> Batch:
    """Flatten chunks into tensors on the CPU. The tables are `num_blocks` wide, or as wide as the longest needs."""
    width = max(len(chunk.tokens) for chunk in chunks)
    num_blocks = num_blocks or longest_table(chunks)
    per_token: list[tuple[int, ...]] = []
    logits_indices: list[int] = []
    grid, tables = [], []
    for row, chunk in enumerate(chunks):
        indices = range(len(per_token), len(per_token) + len(chunk.tokens))
        for column, token in enumerate(chunk.tokens):
            position = chunk.start + column
            per_token.append((token, position, slot_of(chunk.table, position), row, column, chunk.is_long))
        grid.append(_padded(indices, width))
        tables.append(_padded(chunk.table, num_blocks))
        logits_indices += indices[len(indices) - chunk.num_logits :]
    logits_indices = logits_indices or [0]  # A compiled step takes no empty tensor.
    fields = (*zip(*per_token, strict=True), grid, tables, logits_indices)
    return Batch(*(torch.tensor(field, dtype=torch.int64) for field in fields))


def longest_table(chunks: Sequence[Chunk]) -> int:
    return blocks_needed(max(chunk.end for chunk in chunks))


def _padded(indices: Sequence[int], length: int) -> list[int]:
    """Pad with the first index, so that the padding also points at the sequence's own data."""
    return [*indices[:length], *[indices[0]] * (length - len(indices))]
