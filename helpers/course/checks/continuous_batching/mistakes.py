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
    """You count on from the first block, but the second can lie anywhere. Once a request outgrew one block, it would
    write over somebody else's."""
    return table[0] * block_size + position


@for_slot_of("block number taken for a slot")
def _unscaled(table: list[int], position: int, block_size: int) -> int:
    """Block b starts at slot `b * block_size`, not at slot b. Neighbouring blocks would overlap, and requests would
    read each other's keys."""
    return table[position // block_size] + position % block_size


@for_slot_of("position for offset")
def _whole_position(table: list[int], position: int, block_size: int) -> int:
    """You go the whole `position` into the block, and should go only `position % block_size`. From its second block
    on, a request would write into blocks that aren't its own."""
    return table[position // block_size] * block_size + position


# store_and_gather

for_store_and_gather = Mistakes()


@for_store_and_gather("pool left as it was")
def _on_a_copy(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The result is right, but the caller's pool has not changed: the new vectors went into a copy. At its next step
    the request would read what the block's last owner left. Write in place, with `pool[:, slots] = ...`."""
    return store_and_gather(pool.clone(), table, cached, new, block_size)


@for_store_and_gather("written from position 0")
def _from_zero(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You wrote the new vectors at the start of the request, and they follow the cached ones. Prefill would work,
    and every decode step would then overwrite the prompt's first token."""
    store_and_gather(pool, table, 0, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


@for_store_and_gather("whole blocks returned")
def _whole_blocks(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You returned the empty slots too. They hold what the block's last owner left, so the model would attend to
    another user's text."""
    store_and_gather(pool, table, cached, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(len(table) * block_size)]]


@for_store_and_gather("new vectors lost")
def _never_stored(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The new vectors are in neither the pool nor the result, so the model would attend to what the block's last owner
    left. Assign to `pool[:, slots]` in one step: indexing with a list makes a copy, and a second index writes to that
    copy."""
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


# BlockAllocator

for_block_allocator = Mistakes()


@for_block_allocator("freed while still shared")
class _FreedEarly(BlockAllocator):
    """You free a block at its first release, though it has another holder. A newcomer would write over the system
    message of a request that is still running."""

    def release(self, block: int) -> None:
        self.free.append(block)


@for_block_allocator("blocks never come back")
class _Leaking(BlockAllocator):
    """After its last holder has released a block, `can_allocate` still doesn't count that block as free. The server
    would run well for a while, and then stop admitting anybody."""

    def release(self, block: int) -> None:
        self.holders[block] -= 1


@for_block_allocator("two holders at most")
class _SharedOnce(BlockAllocator):
    """A block with three holders is freed at its second release. With three requests on one system message, the block
    would be freed under the last of them. Count every holder."""

    def share(self, block: int) -> None:
        self.holders[block] = 2


# shareable_prefix

for_shareable_prefix = Mistakes()


@for_shareable_prefix("part of a block shared")
def _partial_block(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You share a block that the common tokens fill only in part. Both requests would write their own next token
    into the same slot, and one would read the other's."""
    return reusable_prefix(cached, prompt)


@for_shareable_prefix("blocks counted, not tokens")
def _in_blocks(cached: list[int], prompt: list[int], block_size: int) -> int:
    """That is the number of blocks, and the result is in tokens. Of a 512-token system message in blocks of 16, only
    32 tokens would count as cached."""
    return shareable_prefix(cached, prompt, block_size) // block_size


@for_shareable_prefix("nothing left to feed")
def _whole_prompt(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You let the prompt's last token count, so a whole prompt can be shared. The cache holds no logits, so a second
    user with the same question would have nothing to start a reply from."""
    return shareable_prefix(cached, [*prompt, -1], block_size)


@for_shareable_prefix("tokens matched past a difference")
def _every_equal_token(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You count every place where the ids agree, and should stop at the first where they don't. A request would be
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
    """The table lists the shared blocks, but `allocator.share` has not counted their new holder. When their first owner
    finished, they would be handed to a newcomer while this request still reads them."""
    admitted = admit(request, running, allocator, block_size)
    for block in request.table[: request.cached // block_size]:
        allocator.release(block)
    return admitted


@for_admit("shared before it is computed")
def _unfed_shared(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You compared with all of another request's tokens, and only the first `cached` have keys and values yet.
    The newcomer would attend to slots that nobody has written."""
    as_if_fed = [Request(other.name, other.tokens, 1, table=other.table, cached=len(other.tokens)) for other in running]
    return admit(request, as_if_fed, allocator, block_size)


@for_admit("refused, but holding blocks")
def _shares_first(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You share blocks before you know that the rest will fit. Each refusal adds a holder who never releases, so a
    busy server would lose those blocks for good."""
    if admit(request, running, allocator, block_size):
        return True
    for block in shared_blocks(request, running, block_size):
        allocator.share(block)
    return False


# schedule

for_schedule = Mistakes()


@for_schedule("static batches")
def _static(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You admit nobody while anybody is running. A free place would stay empty until the longest reply had ended,
    as it did at the top of this lesson."""
    schedule(waiting, running, allocator, batch_size * all(request.finished for request in running), block_size)


@for_schedule("blocks not released")
def _leak(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Finished requests leave, but keep their blocks. The pool would fill with replies that were sent long ago."""
    running[:] = [request for request in running if not request.finished]
    schedule(waiting, running, allocator, batch_size, block_size)


@for_schedule("preempted to the back of the queue")
def _to_back(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """A preempted request came before all that are waiting, so it goes to the front. Its user would see the reply
    freeze in mid-sentence until the whole queue had been served."""
    retire(running, allocator)
    waiting += reversed(make_room(running, allocator, block_size))
    schedule(waiting, running, allocator, batch_size, block_size)


@for_schedule("queue jumped")
def _jumped(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """When the first in the queue doesn't fit, you try those behind it. Short prompts would take every block as it
    came free, and a long one would wait for ever."""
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
