import gc
import sys
from contextlib import suppress
from threading import Lock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.ledger import Ledger, next_token
from tests.backends.support import assert_logits, fast, variant


def run(backend, cache, sequence, tokens):
    """Compute `tokens` as the engine would, check the answer, and return how many tokens were reused."""
    reused = cache.reuse_prefix(sequence, tokens)
    logits = backend.forward(cache, {sequence: tokens[reused:]})
    assert logits.argmax() == next_token(tokens)
    return reused


def run_and_free(backend, tokens, **options):
    cache = backend.new_cache()
    reused = run(backend, cache, 0, tokens)
    cache.free(0, **options)
    return reused


STRETCHES = st.lists(st.sampled_from([[1] * 16, [2] * 16, [1] * 7, [3]]), min_size=1, max_size=5)
ACTIONS = st.tuples(st.sampled_from(["run", "run", "grow", "crop", "free", "drop"]), st.integers(0, 2), STRETCHES)


@settings(max_examples=60)
@given(st.lists(ACTIONS, min_size=10, max_size=30), st.sampled_from([3, 8, 99]), st.sampled_from([0, 48, 999]))
def test_sequences_read_back_what_they_wrote_and_no_block_leaks(actions, num_blocks, prefix_tokens):
    backend = Ledger(num_blocks)
    backend.prefix_tokens = prefix_tokens
    caches, held = [backend.new_cache() for _ in range(3)], [[], [], []]
    for action, index, stretches in actions:
        tokens = [token for stretch in stretches for token in stretch]
        if action == "run":
            run(backend, caches[index], 0, tokens)
            held[index] = tokens
        elif action == "grow":
            held[index] = held[index] + tokens
            assert backend.forward(caches[index], {0: tokens}).argmax() == next_token(held[index])
        elif action == "crop":
            held[index] = held[index][: caches[index].crop(0, len(tokens))]
        else:
            if action == "free":
                caches[index].free(0)
            else:
                caches[index] = backend.new_cache()
            held[index] = []
        backend.assert_balanced(*caches)


def test_full_blocks_outlive_their_cache_but_the_last_token_is_always_computed():
    backend = Ledger(99)
    run(backend, backend.new_cache(), 0, [1] * 40)
    gc.collect()
    assert [run_and_free(backend, [1] * length) for length in (40, 33, 32, 16)] == [32, 32, 16, 0]
    assert run_and_free(backend, [2] * 16 + [1] * 20) == 0, "the same tokens after another start"
    backend.forget_prefixes()
    assert (backend.new_cache().nbytes(), run_and_free(backend, [1] * 40)) == (0, 0)


@pytest.mark.parametrize("limit", [{"prefix_tokens": 5 * 16}, {"cache_tokens": 6 * 16}])
def test_the_least_recently_used_prefix_is_evicted_from_its_end(limit):
    backend = Ledger(99)
    vars(backend).update(limit)
    first, second, third = ([token] * 33 for token in (1, 2, 3))
    assert [run_and_free(backend, tokens) for tokens in (first, second, first, third)] == [0, 0, 32, 0]
    assert [backend.new_cache().reuse_prefix(0, tokens) for tokens in (first, second, third)] == [32, 16, 32]


def test_a_sequence_that_keeps_changing_its_start_leaves_no_more_than_the_limit_behind():
    backend = Ledger(999)
    backend.prefix_tokens = 64
    cache = backend.new_cache()
    for turn in range(25):
        run(backend, cache, 0, [turn // 5, turn % 5] + [1] * 62)
    assert backend.store.allocator.capacity <= 1.5 * (4 + 4)


def test_a_failed_sequence_leaves_no_prefix():
    backend = Ledger(99)
    run_and_free(backend, [1] * 40, keep_prefix=False)
    assert run_and_free(backend, [1] * 40) == 0


def test_memory_follows_the_tokens():
    backend, block_bytes = Ledger(999), 16 * 2 * 8
    backend.prefix_tokens = 32
    cache = backend.new_cache()
    for num_blocks in range(1, 20):
        backend.forward(cache, {0: [1] * 16})
        assert num_blocks * block_bytes <= cache.nbytes() <= 1.5 * num_blocks * block_bytes
    cache.free(0)
    assert cache.nbytes() == 2 * block_bytes
    assert run(backend, cache, 0, [1] * 99) == 32


@torch.inference_mode()
def test_a_reused_block_passes_on_no_nan():
    model = variant("llama2")
    backend = fast(model)
    cache = backend.new_cache()
    backend.forward(cache, {0: [1], 1: [2] * 20})
    cache.free(1, keep_prefix=False)
    backend.store.pool.blocks[:, :, :, backend.store.allocator.free] = torch.nan
    assert_logits(backend.forward(cache, {1: [3]})[0], model, [3])


def test_ctrl_c_at_any_line_of_the_bookkeeping_leaves_no_wrong_block():
    """The store outlives the call that was interrupted, so a wrong block would change every later answer."""
    prompts = [[1] * 40, [1] * 20 + [2] * 30, [3] * 70, [1] * 50]

    def work(backend, cache):
        for tokens in prompts:
            run(backend, cache, 0, tokens)
        cache.free(0)

    def trace(frame, event, _):
        nonlocal countdown
        if not frame.f_code.co_filename.endswith(("cache.py", "kv.py", "blocks.py")) or "slot_of" in str(frame):
            return None
        countdown -= event == "line"
        if countdown == 0:
            raise KeyboardInterrupt
        return trace

    for line in range(1, 10_000, 3):
        backend, countdown, previous = Ledger(6), line, sys.gettrace()
        backend.prefix_tokens = 32
        cache = backend.new_cache()
        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                work(backend, cache)
            finally:
                sys.settrace(previous)
        if countdown > 0:
            break
        backend.store.lock = Lock()  # A trace can raise where a signal can't: as `with` ends.
        work(backend, cache)
    assert 300 < line < 9_000
