"""Lesson 12's right answers."""

from helpers.backends.fast.blocks import BlockAllocator, blocks_needed, slot_of
from helpers.course.paged_decoder import Request, store_and_gather
from helpers.decoding.prefix import shareable_prefix

__all__ = ["BlockAllocator", "admit", "schedule", "shareable_prefix", "slot_of", "store_and_gather"]

Requests = list[Request]


def admit(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """Give `request` blocks for all its tokens, shared where they can be, or return False and change nothing."""
    shared = shared_blocks(request, running, block_size)
    missing = blocks_needed(len(request.tokens), block_size) - len(shared)
    if not allocator.can_allocate(missing):
        return False
    for block in shared:
        allocator.share(block)
    request.table = shared + [allocator.allocate() for _ in range(missing)]
    request.cached = len(shared) * block_size
    return True


def shared_blocks(request: Request, running: Requests, block_size: int) -> list[int]:
    shared: list[int] = []
    for other in running:
        count = shareable_prefix(other.tokens[: other.cached], request.tokens, block_size) // block_size
        shared = max(shared, other.table[:count], key=len)
    return shared


def schedule(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Retire, make room, admit: afterwards every request in `running` has blocks for its next step."""
    retire(running, allocator)
    waiting[:0] = make_room(running, allocator, block_size)
    while waiting and len(running) < batch_size and admit(waiting[0], running, allocator, block_size):
        running.append(waiting.pop(0))


def _evict(request: Request, running: Requests, allocator: BlockAllocator) -> Request:
    running.remove(request)
    for block in request.table:
        allocator.release(block)
    request.table, request.cached = [], 0
    return request


def retire(running: Requests, allocator: BlockAllocator) -> None:
    for request in [request for request in running if request.finished]:
        _evict(request, running, allocator)


def make_room(running: Requests, allocator: BlockAllocator, block_size: int) -> Requests:
    """Give a block to each request that has outgrown its table, and return those that were preempted for it."""

    def outgrown() -> Requests:
        return [request for request in running if len(request.tokens) > len(request.table) * block_size]

    preempted: Requests = []
    while not allocator.can_allocate(len(outgrown())):
        preempted.insert(0, _evict(running[-1], running, allocator))
    for request in outgrown():
        request.table.append(allocator.allocate())
    return preempted
