"""Lesson 12's bookkeeping for a paged KV cache. There are no tensors here.

The pool has one *slot* for each token's keys and values, and is handed out in *blocks* of consecutive slots. A
sequence's *table* lists its blocks in order, so the blocks can lie anywhere in the pool, and sequences can share them.
"""

from collections.abc import Sequence

BLOCK_SIZE = 16


def blocks_needed(length: int, block_size: int = BLOCK_SIZE) -> int:
    """Count the blocks that hold `length` tokens. The last may be partly empty."""
    return (length + block_size - 1) // block_size


def slot_of(table: Sequence[int], position: int, block_size: int = BLOCK_SIZE) -> int:
    """Find where in the pool a sequence keeps the token at `position`."""
    return table[position // block_size] * block_size + position % block_size


class BlockAllocator:
    """Hands out blocks, and takes each block back when the last table that lists it has released it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = list(reversed(range(capacity)))
        self.ref_counts: dict[int, int] = {}

    def can_allocate(self, count: int) -> bool:
        return count <= len(self.free)

    def allocate(self) -> int:
        if not self.free:
            raise MemoryError(f"All {self.capacity} blocks are in use.")
        block = self.free.pop()
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self.ref_counts[block] += 1

    def release(self, block: int) -> None:
        if self.ref_counts[block] > 1:
            self.ref_counts[block] -= 1
        else:
            del self.ref_counts[block]
            self.free.append(block)
