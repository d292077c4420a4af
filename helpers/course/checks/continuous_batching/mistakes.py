"""Lesson 12's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.continuous_batching.reference import (
    BlockAllocator,
    Requests,
    admit,
    make_room,
    retire,
    schedule,
    shareable_prefix,
    shared_blocks,
    slot_of,
    store_and_gather,
)
from helpers.course.paged_decoder import Request
from helpers.decoding.prefix import reusable_prefix

# slot_of

for_slot_of = Mistakes()


@for_slot_of("blocks taken for neighbours")
def _contiguous(table: list[int], position: int, block_size: int) -> int:
    """You count on from the request's first block, but its second block can be anywhere in the pool. A request that
    outgrew one block would write over another request's block."""
    return table[0] * block_size + position


@for_slot_of("block number taken for a slot")
def _unscaled(table: list[int], position: int, block_size: int) -> int:
    """Block b starts at slot `b * block_size`, not at slot b. Neighbouring blocks would overlap, and requests would
    read each other's keys."""
    return table[position // block_size] + position % block_size


@for_slot_of("position for offset")
def _whole_position(table: list[int], position: int, block_size: int) -> int:
    """You use the whole `position` as the offset in the block. The offset is only `position % block_size`. From its
    second block on, a request would write into blocks that aren't its own."""
    return table[position // block_size] * block_size + position


# store_and_gather

for_store_and_gather = Mistakes()


@for_store_and_gather("pool left as it was")
def _on_a_copy(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The result is right, but the caller's pool has not changed, because the new vectors went into a copy. At its next
    step, the request would read old vectors from those slots. Write in place, with `pool[:, slots] = ...`."""
    return store_and_gather(pool.clone(), table, cached, new, block_size)


@for_store_and_gather("written from position 0")
def _from_zero(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You wrote the new vectors from position 0 on, but they belong after the cached tokens. Prefill would work, and
    every decode step would then overwrite the prompt's first token."""
    store_and_gather(pool, table, 0, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


@for_store_and_gather("whole blocks returned")
def _whole_blocks(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You returned the unused slots too. Those slots still hold the vectors of the block's previous owner, so the model
    would attend to another user's text."""
    store_and_gather(pool, table, cached, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(len(table) * block_size)]]


@for_store_and_gather("new vectors lost")
def _never_stored(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The new vectors are in neither the pool nor the result, so the model would attend to the vectors of the block's
    previous owner. Assign to `pool[:, slots]` in one step: indexing with a list makes a copy, and a second index writes
    to that copy."""
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


# BlockAllocator

for_block_allocator = Mistakes()


@for_block_allocator("freed while still shared")
class _FreedEarly(BlockAllocator):
    """You free a block at its first release, although another request still uses the block. A new request would write
    over the system message of a request that is still running."""

    def release(self, block: int) -> None:
        self.free.append(block)


@for_block_allocator("blocks never come back")
class _Leaking(BlockAllocator):
    """After the last request has released a block, `can_allocate` still doesn't count that block as free. The server
    would run well for a while, and then stop admitting requests."""

    def release(self, block: int) -> None:
        self.ref_counts[block] -= 1


@for_block_allocator("two holders at most")
class _SharedOnce(BlockAllocator):
    """A block that three requests use is freed at its second release, while the third request still reads it. Every
    call of `share` must add 1 to the reference count."""

    def share(self, block: int) -> None:
        self.ref_counts[block] = 2


# shareable_prefix

for_shareable_prefix = Mistakes()


@for_shareable_prefix("part of a block shared")
def _partial_block(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You share a block that the common tokens fill only in part. Both requests would write their own next token into
    the same slot, so one request would read the other's token."""
    return reusable_prefix(cached, prompt)


@for_shareable_prefix("blocks counted, not tokens")
def _in_blocks(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You returned a number of blocks, but the result should be a number of tokens. With a system message of 512 tokens
    and blocks of 16, only 32 tokens would count as cached."""
    return shareable_prefix(cached, prompt, block_size) // block_size


@for_shareable_prefix("nothing left to feed")
def _whole_prompt(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You let the prompt's last token count, so a whole prompt can be shared. A second user with the same question
    would then have no token to feed. The cache holds no logits, so that reply could not start."""
    return shareable_prefix(cached, [*prompt, -1], block_size)


@for_shareable_prefix("tokens matched past a difference")
def _every_equal_token(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You count every position where the ids agree, but you should stop at the first difference. A request would be
    given the keys of another user's words in place of its own."""
    return sum(old == new for old, new in zip(cached, prompt[:-1], strict=False)) // block_size * block_size


# admit

for_admit = Mistakes()


@for_admit("nothing shared")
def _never_shares(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You give every request blocks of its own. The replies would be right, but the system message would be computed
    and stored once for each user."""
    return admit(request, [], allocator, block_size)


@for_admit("shared without telling the allocator")
def _uncounted(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """The table lists the shared blocks, but `allocator.share` has not raised their reference counts. When their first
    owner finished, the blocks would go to a new request while this request still reads them."""
    admitted = admit(request, running, allocator, block_size)
    for block in request.table[: request.cached // block_size]:
        allocator.release(block)
    return admitted


@for_admit("shared before it is computed")
def _unfed_shared(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You compared with all of another request's tokens, but only its first `cached` tokens have keys and values yet.
    The new request would attend to slots that have not been written."""
    as_if_fed = [Request(other.name, other.tokens, 1, table=other.table, cached=len(other.tokens)) for other in running]
    return admit(request, as_if_fed, allocator, block_size)


@for_admit("refused, but holding blocks")
def _shares_first(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You share blocks before you know that the rest of the request will fit. Each refusal raises reference counts that
    nothing lowers again, so a busy server would never get those blocks back."""
    if admit(request, running, allocator, block_size):
        return True
    for block in shared_blocks(request, running, block_size):
        allocator.share(block)
    return False


# schedule

for_schedule = Mistakes()


@for_schedule("static batches")
def _static(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You admit no request while another request is running. A free place would stay empty until the longest reply had
    ended, as it did at the top of this lesson."""
    schedule(waiting, running, allocator, batch_size * all(request.finished for request in running), block_size)


@for_schedule("blocks not released")
def _leak(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Finished requests leave `running`, but their blocks are not released. The pool would fill up with the keys and
    values of replies that were sent long ago."""
    running[:] = [request for request in running if not request.finished]
    schedule(waiting, running, allocator, batch_size, block_size)


@for_schedule("preempted to the back of the queue")
def _to_back(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You put a preempted request at the back of `waiting`. It arrived before all the waiting requests, so it belongs
    at the front. Its user would see the reply freeze in mid-sentence until the whole queue had been served."""
    retire(running, allocator)
    waiting += reversed(make_room(running, allocator, block_size))
    schedule(waiting, running, allocator, batch_size, block_size)


@for_schedule("queue jumped")
def _jumped(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """When the first waiting request doesn't fit, you try the requests behind it. Short prompts would take every block
    as soon as it was free, and a long prompt could wait for ever."""
    schedule(waiting, running, allocator, batch_size, block_size)
    for request in waiting[1:]:
        if len(running) < batch_size and admit(request, running, allocator, block_size):
            waiting.remove(request)
            running.append(request)


@for_schedule("preempted, but still counted as cached")
def _stale(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """A preempted request has lost its keys and values, so its `cached` must go back to 0. Any code that trusted the
    old number would read blocks that are now somebody else's."""
    before = {request: request.cached for request in running}
    schedule(waiting, running, allocator, batch_size, block_size)
    for request in waiting:
        request.cached = before.get(request, 0)
