import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.backends.fast.batch import MAX_STEP_TOKENS, Chunk, make_batch
from helpers.backends.fast.blocks import BlockAllocator, blocks_needed, slot_of
from helpers.backends.fast.steps import MAX_GRID_CELLS, split_into_steps


def test_slots_follow_the_table():
    assert [slot_of([5, 2], position, 4) for position in range(6)] == [20, 21, 22, 23, 8, 9]
    assert [blocks_needed(length, 4) for length in (0, 1, 4, 5)] == [0, 1, 1, 2]


def test_a_block_comes_back_after_its_last_holder():
    allocator = BlockAllocator(1)
    block = allocator.allocate()
    allocator.share(block)
    allocator.release(block)
    assert not allocator.can_allocate(1)
    with pytest.raises(MemoryError):
        allocator.allocate()
    allocator.release(block)
    assert allocator.allocate() == block


@given(st.lists(st.sampled_from([1, 1, 1, 1, 30, 500, 1100]), min_size=1, max_size=40))
def test_steps_are_bounded_and_hold_every_token_once(sizes):
    steps = list(split_into_steps([Chunk(range(size), 3, range(70), 1) for size in sizes]))
    batches = [make_batch(step) for step in steps]
    assert all(len(batch.tokens) <= MAX_STEP_TOKENS and batch.grid.numel() <= MAX_GRID_CELLS for batch in batches)
    assert [at for batch in batches for at in batch.positions.tolist()] == [3 + i for n in sizes for i in range(n)]
    assert [chunk.tokens[-1] for step in steps for chunk in step if chunk.num_logits] == [size - 1 for size in sizes]
