"""The real cache and KV store, around a stand-in model that checks every slot that it reads."""

from collections import Counter

import torch

from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.blocks import slot_of
from helpers.backends.fast.config import ModelConfig

VOCAB = 5
MODULUS = 1_000_003


def digest(previous, token):
    return (31 * previous + token + 1) % MODULUS


def next_token(tokens):
    state = 0
    for token in tokens:
        state = digest(state, token)
    return state % VOCAB


class LedgerModel:
    """Each slot holds its token, and a digest of the whole prefix, as real keys and values in effect do."""

    config = ModelConfig(VOCAB, 1, 1, 1, 1, 1, 0, 1, [0], [None])
    device, dtype, weights = torch.device("cpu"), torch.int64, None
    has_kernels = False

    def __call__(self, pools, batch):
        tokens, digests = pools[0].numpy()[:, 0, :, 0]
        tables = batch.tables.tolist()
        states = []
        for token, position, row in zip(
            *(field.tolist() for field in batch[:2]), batch.sequences.tolist(), strict=True
        ):
            previous = digests[slot_of(tables[row], position - 1)] if position else 0
            slot = slot_of(tables[row], position)
            tokens[slot], digests[slot] = token, digest(previous, token)
        for index in batch.logits_indices.tolist():
            state = 0
            for position in range(batch.positions[index] + 1):
                slot = slot_of(tables[batch.sequences[index]], position)
                state = digest(state, tokens[slot])
                assert digests[slot] == state, "a slot was overwritten, or is another sequence's"
            states.append(state)
        return torch.eye(VOCAB)[[state % VOCAB for state in states]]


class Ledger(FastBackend):
    def __init__(self, num_blocks):
        super().__init__(LedgerModel(), None, None, max_length=10_000)
        self.cache_tokens = 16 * num_blocks
        self.steps = []

    def forward(self, cache, feeds, last=1):
        self.steps.append({sequence: len(tokens) for sequence, tokens in feeds.items()})
        return super().forward(cache, feeds, last)

    def assert_balanced(self, *caches):
        """Every block is free, evictable or in use, and is counted once for each table that lists it."""
        self.store._release_abandoned()
        allocator = self.store.allocator
        tables = [cached.table for cache in caches for cached in cache.sequences.values()]
        assert allocator.ref_counts == Counter(block for table in tables for block in table)
        assert sorted([*allocator.free, *allocator.evictable, *allocator.ref_counts]) == list(range(allocator.capacity))
        assert {block: key for key, block in allocator.block_by_hash.items()} == allocator.hash_by_block
        assert set(allocator.evictable) <= set(allocator.hash_by_block) <= {*allocator.evictable, *allocator.ref_counts}
