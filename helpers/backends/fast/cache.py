"""One caller's sequences in the KV store: their tokens and their block tables. There are no tensors here.

Each method changes things in such an order that Ctrl-C can leak a block, but can't leave a wrong block findable.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from helpers.backends.fast.batch import Chunk
from helpers.backends.fast.blocks import BLOCK_SIZE, blocks_needed
from helpers.backends.fast.kv import KVStore
from helpers.backends.fast.prefix_cache import hash_block
from helpers.decoding.prefix import reusable_prefix


@dataclass
class CachedSequence:
    tokens: list[int] = field(default_factory=list)
    """The tokens whose keys and values are in the pool."""
    table: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    """One for each full block."""
    is_long: bool = False
    """Whether the keys were turned with LongRoPE's frequencies for long sequences."""
    num_reused: int = 0

    def next_hash(self, tokens: Sequence[int]) -> bytes:
        """Hash the first block of `tokens` that has no hash yet."""
        start = len(self.hashes) * BLOCK_SIZE
        parent_hash = self.hashes[-1] if self.hashes else bytes([self.is_long])
        return hash_block(parent_hash, tokens[start : start + BLOCK_SIZE])


class PagedCache:
    """The `KVCache` of the fast backend. `decoding/backend.py` describes its first seven methods."""

    def __init__(self, store: KVStore, short_context: int | None = None) -> None:
        self.store = store
        self.short_context = short_context
        self.sequences: dict[int, CachedSequence] = defaultdict(CachedSequence)
        weakref.finalize(self, _abandon, store, self.sequences)

    def reuse_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        with self.store.lock:
            cached = self.sequences[sequence]
            self._choose_frequencies(cached, len(tokens))
            self._crop(cached, reusable_prefix(cached.tokens, tokens))
            num_full_blocks = (len(tokens) - 1) // BLOCK_SIZE
            while len(cached.hashes) < num_full_blocks and self._share_next_block(cached, tokens):
                pass
            cached.num_reused = len(cached.tokens)
            return cached.num_reused

    def fork(self, parent: int, child: int) -> int:
        """The child shares the parent's full blocks, which the store finds by their hashes."""
        any_token = 0  # `reuse_prefix` never reuses the last token that it is given.
        return self.reuse_prefix(child, [*self.sequences[parent].tokens, any_token])

    def num_reused(self, sequence: int) -> int:
        return self.sequences[sequence].num_reused if sequence in self.sequences else 0

    def fits(self, lengths: Mapping[int, int]) -> bool:
        with self.store.lock:
            return self.store.fits(sum(self._missing_blocks(*item) for item in lengths.items()))

    def crop(self, sequence: int, length: int) -> int:
        with self.store.lock:
            cached = self.sequences[sequence]
            if cached.is_long:
                self._choose_frequencies(cached, length)
            self._crop(cached, max(length, 0))
            return len(cached.tokens)

    def free(self, sequence: int, keep_prefix: bool = True) -> None:
        with self.store.lock:
            cached = self.sequences.pop(sequence, CachedSequence())
            if not keep_prefix:
                for block in cached.table:
                    self.store.allocator.unregister(block)
            self.store.release(cached.table, keep=0)
            self.store.trim()

    def count_blocks(self) -> tuple[int, int]:
        allocator = self.store.allocator  # Without the lock, which a forward pass holds until it ends.
        return len(allocator.ref_counts), len(allocator.evictable)

    def length(self, sequence: int) -> int:
        return len(self.sequences[sequence].tokens) if sequence in self.sequences else 0

    def nbytes(self) -> int:
        """The memory of the whole pool, with its spare room and the other caches' blocks."""
        return self.store.pool.blocks.nbytes

    # The backend calls these two around a forward pass, and holds the store's lock meanwhile.

    def reserve(self, feeds: Mapping[int, Sequence[int]], num_logits: int) -> dict[int, Chunk]:
        """Allocate the blocks that the new tokens need, and return the chunk that each sequence has to compute."""
        chunks = {}
        for sequence, tokens in feeds.items():
            cached = self.sequences[sequence]
            length = len(cached.tokens) + len(tokens)
            if self._is_long(length) and not cached.is_long:
                tokens = [*cached.tokens, *tokens]
                self._choose_frequencies(cached, length)
            chunks[sequence] = Chunk(tokens, len(cached.tokens), cached.table, num_logits, cached.is_long)

        missing = {sequence: self._missing_blocks(sequence, chunk.end) for sequence, chunk in chunks.items()}
        if any(missing.values()):
            blocks = iter(self.store.allocate(sum(missing.values())))
            for sequence, count in missing.items():
                self.sequences[sequence].table += [next(blocks) for _ in range(count)]
        return chunks

    def commit(self, chunks: Mapping[int, Chunk]) -> None:
        """Record that the chunks have been computed, and let other sequences find the blocks that are now full."""
        for sequence, chunk in chunks.items():
            cached = self.sequences[sequence]
            cached.tokens += chunk.tokens
            while len(cached.hashes) < len(cached.tokens) // BLOCK_SIZE:
                block_hash = cached.next_hash(cached.tokens)
                self.store.allocator.register(cached.table[len(cached.hashes)], block_hash)
                cached.hashes.append(block_hash)

    def _share_next_block(self, cached: CachedSequence, tokens: Sequence[int]) -> bool:
        """Extend a sequence by the next full block of `tokens`, if the store has that block."""
        block_hash = cached.next_hash(tokens)
        block = self.store.allocator.block_by_hash.get(block_hash)
        if block is None:
            return False
        start = len(cached.hashes) * BLOCK_SIZE
        self.store.allocator.share(block)
        self._crop(cached, start)  # Drop the sequence's own partly filled block.
        cached.table.append(block)
        cached.tokens += tokens[start : start + BLOCK_SIZE]
        cached.hashes.append(block_hash)
        return True

    def _crop(self, cached: CachedSequence, length: int) -> None:
        length = min(length, len(cached.tokens))
        num_full_blocks = length // BLOCK_SIZE
        if length % BLOCK_SIZE:  # The next token will be written into the middle of this block.
            block = cached.table[num_full_blocks]
            if self.store.allocator.ref_counts[block] > 1:
                length = num_full_blocks * BLOCK_SIZE
            else:
                self.store.allocator.unregister(block)
        del cached.hashes[num_full_blocks:]
        del cached.tokens[length:]
        self.store.release(cached.table, keep=blocks_needed(length))

    def _choose_frequencies(self, cached: CachedSequence, length: int) -> None:
        """Under LongRoPE, a sequence that crosses `short_context` has to compute all of its keys again."""
        if self._is_long(length) != cached.is_long:
            self._crop(cached, 0)
            cached.num_reused = 0
            cached.is_long = self._is_long(length)

    def _is_long(self, length: int) -> bool:
        return self.short_context is not None and length > self.short_context

    def _missing_blocks(self, sequence: int, length: int) -> int:
        num_blocks = len(self.sequences[sequence].table) if sequence in self.sequences else 0
        return max(blocks_needed(length) - num_blocks, 0)


def _abandon(store: KVStore, sequences: dict[int, CachedSequence]) -> None:
    store.abandoned.extend([cached.table for cached in sequences.values()])
