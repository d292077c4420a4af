"""The pool's memory, which grows and shrinks with the tokens that it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.blocks import BLOCK_SIZE, BlockTables
from helpers.decoding.prefix import reusable_prefix

LayerPool = Float[Tensor, "2 kv_head slot head_dim"]
"""One layer's keys, then its values."""


@dataclass
class Pool:
    layers: list[LayerPool]
    graphs: dict[tuple[int, int], Any] = field(default_factory=dict)
    """CUDA graphs, which hold the addresses of these very tensors."""

    @property
    def capacity(self) -> int:
        return self.layers[0].shape[2] // BLOCK_SIZE

    def moved(self, capacity: int, blocks: list[int]) -> "Pool":
        """Make a pool of another size that starts with copies of `blocks`."""
        index = torch.tensor(blocks, dtype=torch.int64).to(self.layers[0].device, non_blocking=True)
        layers = []
        for old in self.layers:
            _, kv_heads, _, head_dim = old.shape
            # Zeros, because a masked slot is multiplied by 0, and that would not get rid of a stray NaN.
            new = old.new_zeros(2, kv_heads, capacity * BLOCK_SIZE, head_dim)
            kept = old.unflatten(2, (-1, BLOCK_SIZE)).index_select(2, index)
            new[:, :, : len(blocks) * BLOCK_SIZE] = kept.flatten(2, 3)
            layers.append(new)
        return Pool(layers)


class PagedCache:
    """A pool and its bookkeeping. It takes at most twice the blocks in use, or `floor` blocks if that is more."""

    def __init__(self, pool: Pool, limit: int, floor: int = 0) -> None:
        self.pool = pool
        self.blocks = BlockTables(pool.capacity)
        self.limit, self.floor = limit, floor
        self.tokens: dict[int, list[int]] = {}
        self.reused: dict[int, int] = {}

    def reuse_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        self.reused[sequence] = self.crop(sequence, reusable_prefix(self.tokens.get(sequence, []), tokens))
        return self.reused[sequence]

    def num_reused(self, sequence: int) -> int:
        return self.reused.get(sequence, 0)

    def free(self, sequence: int, keep_prefix: bool = True) -> None:
        self.crop(sequence, 0)

    def fits(self, lengths: Mapping[int, int]) -> bool:
        """The limit is for the scheduler to keep: `reserve` goes past it for a row that has to run."""
        return len(self.blocks.allocator.holders) + self.blocks.missing(lengths) <= self.limit

    def reserve(self, lengths: Mapping[int, int]) -> None:
        self._fit(self.blocks.missing(lengths))
        self.blocks.reserve(lengths)

    @torch.inference_mode()
    def crop(self, row: int, length: int) -> int:
        kept = self.blocks.crop(row, length)
        self._fit(0)
        return kept

    def _fit(self, extra: int) -> None:
        allocator = self.blocks.allocator
        needed = allocator.capacity - len(allocator.free) + extra
        if not needed <= allocator.capacity <= max(2 * needed, self.floor):
            roomy = needed + needed // 2
            capacity = max(min(roomy, self.limit) if needed <= self.limit else roomy, self.floor)
            blocks, origins = self.blocks.moved(capacity)
            self.blocks, self.pool = blocks, self.pool.moved(capacity, origins)  # An interrupt changes neither.

    def nbytes(self) -> int:
        """The memory that the keys and values really occupy, spare room included."""
        return sum(layer.nbytes for layer in self.pool.layers)
