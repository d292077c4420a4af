"""What lesson 12's cases and mistakes both use."""

from collections import Counter

from helpers.course.checking import require
from helpers.course.checks.continuous_batching.reference import BlockAllocator, Requests


class Pool(BlockAllocator):
    """Starts with the running requests' blocks in use, and notes which it hands out after that."""

    def __init__(self, running: Requests, free: int) -> None:
        held = Counter(block for request in running for block in request.table)
        first_free = max(held, default=-1) + 1
        super().__init__(len(held) + free)
        self.holders, self.free = dict(held), list(range(first_free, first_free + free))
        self.handed_out: set[int] = set()

    def allocate(self) -> int:
        block = super().allocate()
        self.handed_out.add(block)
        return block

    def books(self, requests: Requests) -> dict[str, int]:
        for request in requests:
            twice = f"{request.name}'s table, {request.table}, lists a block twice. Call `allocate` for each new one."
            require(len(set(request.table)) == len(request.table), twice)
        listed = Counter(block for request in requests for block in request.table)
        wrong = sum(listed[block] != self.holders.get(block, 0) for block in {*listed, *self.holders})
        return {"free blocks": len(self.free), "miscounted blocks": wrong}
