"""Full blocks that outlive their request, so that a later request with the same start need not compute them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from helpers.backends.fast.blocks import BlockAllocator


def hash_block(parent_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Keys and values depend on every earlier token, so a block's hash includes the hash of the block before it."""
    return hashlib.sha256(parent_hash + array("q", tokens).tobytes()).digest()


class PrefixCachingAllocator(BlockAllocator):
    """A block is in use, free, or *evictable*: no table lists it, but it can still be found by its hash."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.block_by_hash: dict[bytes, int] = {}
        self.hash_by_block: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()
        """Least recently used first."""

    @property
    def num_in_use(self) -> int:
        return self.capacity - len(self.free) - len(self.evictable)

    def register(self, block: int, block_hash: bytes) -> None:
        """Make a full block findable. If two sequences have computed the same block, the first copy is kept."""
        if block_hash not in self.block_by_hash:
            self.hash_by_block[block] = block_hash
            self.block_by_hash[block_hash] = block

    def unregister(self, block: int) -> None:
        """Call this before a block's contents change."""
        if block in self.hash_by_block:
            self.block_by_hash.pop(self.hash_by_block[block], None)
            del self.hash_by_block[block]

    def can_allocate(self, count: int) -> bool:
        return count <= len(self.free) + len(self.evictable)

    def allocate(self) -> int:
        if not self.free and self.evictable:
            self.evict_down_to(len(self.evictable) - 1)
        return super().allocate()

    def share(self, block: int) -> None:
        self.evictable.pop(block, None)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, block: int) -> None:
        if self.ref_counts[block] == 1 and block in self.hash_by_block:
            del self.ref_counts[block]
            self.evictable[block] = None
        else:
            super().release(block)

    def evict_down_to(self, count: int) -> None:
        while len(self.evictable) > count:
            block, _ = self.evictable.popitem(last=False)
            self.unregister(block)
            self.free.append(block)

    def grow(self, capacity: int) -> None:
        new_blocks = range(self.capacity, capacity)
        self.capacity = capacity
        self.free[:0] = reversed(new_blocks)

    def compacted(self) -> "PrefixCachingAllocator":
        """Make an allocator that has only the evictable blocks, numbered from 0 in their present order."""
        compact = PrefixCachingAllocator(len(self.evictable))
        for old_block in self.evictable:
            block = compact.allocate()
            compact.register(block, self.hash_by_block[old_block])
            compact.evictable[block] = None
        compact.ref_counts.clear()
        return compact
