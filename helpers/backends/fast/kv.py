"""The memory for the keys and values of all of a model's sequences. Only the ops know the layout inside a block."""

from threading import Lock
from typing import Any

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.backends.fast.config import ModelConfig
from helpers.backends.fast.prefix_cache import PrefixCachingAllocator
from helpers.decoding.transfers import to_device

LayerPool = Float[Tensor, "2 kv_head slot head_dim"]
"""One layer's keys, and then its values."""


class Pool:
    def __init__(self, blocks: Float[Tensor, "layer 2 kv_head block slot head_dim"]) -> None:
        self.blocks = blocks
        self.layers: list[LayerPool] = list(blocks.flatten(3, 4))
        self.graphs: dict[tuple[int, int], Any] = {}
        """CUDA graphs, which hold the address of this pool's memory."""

    @classmethod
    def empty(cls, config: ModelConfig, capacity: int, dtype: torch.dtype, device: torch.device) -> "Pool":
        shape = (config.num_layers, 2, config.num_kv_heads, capacity, BLOCK_SIZE, config.head_dim)
        return cls(torch.empty(shape, dtype=dtype, device=device))

    @property
    def spare_block(self) -> int:
        """A CUDA graph's padding tokens write to the last block. A store with graphs never hands that block out."""
        return self.blocks.shape[3] - 1

    def grown(self, capacity: int) -> "Pool":
        shape = list(self.blocks.shape)
        old_capacity, shape[3] = shape[3], capacity
        blocks = self.blocks.new_empty(shape)
        blocks[:, :, :, :old_capacity] = self.blocks
        return Pool(blocks)

    def only(self, blocks: list[int]) -> "Pool":
        return Pool(self.blocks.index_select(3, self._index(blocks)))

    def clear(self, blocks: list[int]) -> None:
        """Zero newly allocated blocks: a masked slot that holds inf would give 0 * inf = NaN."""
        self.blocks.index_fill_(3, self._index(blocks), 0)

    def _index(self, blocks: list[int]) -> Tensor:
        return to_device(torch.tensor(blocks, dtype=torch.int64, device="cpu"), self.blocks.device)


class KVStore:
    """A pool and its allocator. Every cache of one backend shares the store, and holds `lock` to use it."""

    def __init__(self, pool: Pool, has_graphs: bool = False, clears_blocks: bool = True) -> None:
        self.pool = pool
        self.allocator = PrefixCachingAllocator(0)
        self.has_graphs = has_graphs
        """Resizing would lose the CUDA graphs, so the pool then takes `max_blocks` at once, and never shrinks."""
        self.clears_blocks = clears_blocks
        """The native ops and older packages read a block's spare slots. Triton's kernels don't."""
        self.max_blocks = 0
        """The scheduler keeps to this limit. The pool grows past it only for a sequence that has to run."""
        self.max_evictable = 0
        self.abandoned: list[list[int]] = []
        """The tables of dropped caches, to release later. A finalizer runs at any moment, and so takes no lock."""
        self.lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model starts with an empty store."""
        return KVStore, (self.pool.only([]), self.has_graphs, self.clears_blocks)

    def fits(self, num_blocks: int) -> bool:
        self._release_abandoned()
        return self.allocator.num_in_use + num_blocks <= self.max_blocks

    @torch.inference_mode()
    def allocate(self, count: int) -> list[int]:
        self._release_abandoned()
        self.allocator.evict_down_to(self.max_evictable)  # A chat never calls `free`, so `trim` may not run.
        if count > len(self.allocator.free):
            self._grow(count)
        blocks = [self.allocator.allocate() for _ in range(count)]
        if self.clears_blocks:
            self.pool.clear(blocks)
        return blocks

    def release(self, table: list[int], keep: int) -> None:
        """Remove all but the first `keep` blocks from a table. The last block goes first, so it is evicted first."""
        while len(table) > keep:
            self.allocator.release(table.pop())

    @torch.inference_mode()
    def trim(self, keep_prefixes: bool = True) -> None:
        """Evict the prefixes that are over the limit. If no block is in use, also give back a half-empty pool."""
        self._release_abandoned()
        allocator = self.allocator
        allocator.evict_down_to(min(self.max_evictable, self.max_blocks) if keep_prefixes else 0)
        is_too_large = allocator.capacity > min(2 * len(allocator.evictable), self.max_blocks)
        if is_too_large and not allocator.ref_counts and not self.has_graphs:
            # One assignment, so that Ctrl-C can't leave a new allocator with the old pool.
            self.allocator, self.pool = allocator.compacted(), self.pool.only(list(allocator.evictable))

    def _release_abandoned(self) -> None:
        while self.abandoned:
            self.release(self.abandoned.pop(), keep=0)

    def _grow(self, count: int) -> None:
        """Make room for `count` more blocks. At `max_blocks`, evicting prefixes makes the room."""
        allocator = self.allocator
        needed = allocator.num_in_use + count
        if needed > max(self.max_blocks, allocator.capacity):
            capacity = needed * 3 // 2
        elif self.has_graphs:
            capacity = self.max_blocks
        else:
            capacity = min((needed + len(allocator.evictable)) * 3 // 2, self.max_blocks)
        if capacity > allocator.capacity:
            self.pool = self.pool.grown(capacity + 1 if self.has_graphs else capacity)
            allocator.grow(capacity)
