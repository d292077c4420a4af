"""Lesson 12's exercises: what an answer is run on, and how it is observed."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from helpers.backends.fast.blocks import blocks_needed
from helpers.course.checking import Case, Exercise, Unmet, require, strictly
from helpers.course.checks import props
from helpers.course.checks.continuous_batching import mistakes
from helpers.course.checks.continuous_batching.reference import (
    BlockAllocator,
    Requests,
    admit,
    schedule,
    shareable_prefix,
    slot_of,
    store_and_gather,
)
from helpers.course.paged_decoder import Request

# slot_of


def _draw_slot(rng: random.Random) -> Case:
    table, block_size = rng.sample(range(12), rng.randint(1, 4)), rng.choice([1, 2, 3, 4, 16])
    return table, rng.randrange(len(table) * block_size), block_size


SLOT_OF = Exercise(
    reference=slot_of,
    examples=[([5, 2], 1, 4), ([5, 2], 6, 4), ([5, 2], 4, 4), ([5, 2], 3, 4), ([0, 7, 3], 40, 16)],
    draw=_draw_slot,
    draws=40,
    mistakes=mistakes.for_slot_of,
)


# store_and_gather


def _storing(table: list[int], cached: int, new: int, block_size: int, kv_heads: int = 1, head_dim: int = 1) -> Case:
    """Numbers that say where they came from: the pool counts up from 0, and the new vectors from 1,000."""

    def counting(length: int) -> Tensor:
        return torch.arange(float(kv_heads * length * head_dim)).reshape(kv_heads, length, head_dim)

    return counting((max(table) + 1) * block_size), table, cached, 1000 + counting(new), block_size


def _draw_storing(rng: random.Random) -> Case:
    cached, new, block_size = rng.randint(0, 6), rng.randint(1, 5), rng.randint(2, 4)
    table = rng.sample(range(8), blocks_needed(cached + new, block_size) + rng.randint(0, 1))
    return _storing(table, cached, new, block_size, rng.randint(1, 3), rng.randint(1, 3))


def _observe_storing(
    answer: Callable[..., Any], pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int
) -> dict[str, Any]:
    return {"result": answer(pool, table, cached, new, block_size), "pool afterwards": pool}


STORE_AND_GATHER = Exercise(
    reference=store_and_gather,
    examples=[
        _storing([1], 1, 1, 2),
        _storing([2, 0], 1, 2, 2),
        _storing([1], 0, 2, 3),
        _storing([1, 0], 2, 3, 3, 2, 2),
    ],
    draw=_draw_storing,
    run=_observe_storing,
    note="Each line of a grid is one slot of the pool, or one token of `new` or of the result.",
    mistakes=mistakes.for_store_and_gather,
    uses=["slot_of"],
)


# BlockAllocator


def _observe_allocator(answer: Callable[..., Any], capacity: int, calls: list[str]) -> dict[str, Any]:
    """Play calls such as "allocate a". Blocks go by letters, since the choice among free ones is the learner's."""
    allocator, blocks, free = answer(capacity), dict[str, int](), []
    holders: Counter[int] = Counter()
    for method, _, name in (call.partition(" ") for call in calls):
        if method == "allocate" and len(+holders) == capacity:
            _require_refusal(allocator)
        elif method == "allocate":
            block = blocks[name] = allocator.allocate()
            require(isinstance(block, int), f"`allocate` should return an int, and it gave {block!r}.")
            require(block in range(capacity), f"Blocks are numbered from 0 to {capacity - 1}, and it gave {block!r}.")
            require(not holders[block], f"It handed out block {block}, which is still in use.")
            holders[block] = 1
        else:
            getattr(allocator, method)(blocks[name])
            holders[blocks[name]] += 1 if method == "share" else -1
        require(allocator.can_allocate(0), "`can_allocate(0)` should be True, even when no block is free.")
        free.append(max(count for count in range(capacity + 3) if allocator.can_allocate(count)))
        if free[-1] != capacity - len(+holders):
            break  # Later calls would fail on what this one left, and hide the cause.
    return {"free blocks after each call": free}


def _require_refusal(allocator: Any) -> None:
    try:
        instead = f"returned {allocator.allocate()!r}"
    except MemoryError:
        return
    except (LookupError, ValueError, StopIteration) as error:
        instead = f"raised {type(error).__name__}"
    raise Unmet(f"Every block is in use, so `allocate` should raise MemoryError. Yours {instead}.")


def _draw_calls(rng: random.Random) -> Case:
    capacity, held, calls = rng.randint(1, 4), list[str](), []
    for name in "abcdefghijklmnop"[: rng.randint(6, 16)]:
        method = rng.choice(["allocate", "allocate", "share", "release", "release"]) if held else "allocate"
        name = name if method == "allocate" else rng.choice(held)
        calls.append(f"{method} {name}")
        if method == "release":
            held.remove(name)
        elif method == "share" or len(set(held)) < capacity:
            held.append(name)
    return capacity, calls


BLOCK_ALLOCATOR = Exercise(
    reference=BlockAllocator,
    examples=[
        (capacity, calls.split(", "))
        for capacity, calls in [
            (2, "allocate a, release a"),
            (2, "allocate a, allocate b, allocate c"),
            (1, "allocate a, share a, release a, release a"),
            (1, "allocate a, share a, share a, release a, release a, release a"),
            (2, "allocate a, allocate b, release a, allocate c, release b, release c"),
        ]
    ],
    draw=_draw_calls,
    draws=40,
    run=_observe_allocator,
    note='"allocate a" stands for `a = allocator.allocate()`. Free blocks are counted by asking `can_allocate`, '
    "and the calls end at the first wrong count.",
    mistakes=mistakes.for_block_allocator,
)


# shareable_prefix


def _draw_prompts(rng: random.Random) -> Case:
    cached = props.token_ids(rng, 2, 12)
    at = rng.randrange(len(cached))
    edited = [*cached[:at], cached[at] + 1, *cached[at + 1 :], 1]
    return cached, rng.choice([edited, edited, cached, cached[: at + 1], [*cached, 1, 2, 3]]), rng.randint(1, 4)


SHAREABLE_PREFIX = Exercise(
    reference=shareable_prefix,
    examples=[
        ([1, 2, 3, 4], [1, 2, 3, 9, 5], 2),
        ([1, 2, 3, 4], [1, 2, 3, 4, 5], 2),
        ([1, 2, 3, 4], [1, 2, 3, 4], 2),
        ([1, 2, 3, 4], [9, 2, 3, 4, 5], 2),
        ([1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7], 3),
        ([], [1, 2], 1),
    ],
    draw=_draw_prompts,
    draws=40,
    mistakes=mistakes.for_shareable_prefix,
)


# admit


class _Pool(BlockAllocator):
    """Starts with the running requests' blocks in use, and notes which it hands out after that."""

    def __init__(self, running: Requests, free: int) -> None:
        held = Counter(block for request in running for block in request.table)
        first_free = max(held, default=-1) + 1
        super().__init__(len(held) + free)
        self.ref_counts, self.free = dict(held), list(range(first_free, first_free + free))
        self.handed_out: set[int] = set()

    def allocate(self) -> int:
        block = super().allocate()
        self.handed_out.add(block)
        return block

    def books(self, requests: Requests) -> dict[str, int]:
        for request in requests:
            require(isinstance(request.table, list), f"{request.name}'s table should be a list, so that it can grow.")
            require(isinstance(request.cached, int), f"`cached` should be an int, and is {request.cached!r}.")
            twice = f"{request.name}'s table, {request.table}, lists a block twice. Call `allocate` for each new one."
            require(len(set(request.table)) == len(request.table), twice)
        listed = Counter(block for request in requests for block in request.table)
        wrong = sum(listed[block] != self.ref_counts.get(block, 0) for block in {*listed, *self.ref_counts})
        return {"free blocks": len(self.free), "miscounted blocks": wrong}


def _described(requests: Sequence[Request], new: Any = ()) -> list[dict[str, Any]]:
    """Which free block a request gets depends on the order of calls, which is the learner's, so each is just "new"."""
    return [
        {"name": r.name, "tokens": r.tokens, "cached": r.cached, "table": ["new" if b in new else b for b in r.table]}
        | ({"finished": True} if r.finished else {})
        for r in requests
    ]


def _waiting(name: str, tokens: list[int]) -> Request:
    return Request(name, tokens, max_new_tokens=9)


def _running(name: str, tokens: list[int], table: list[int], finished: bool = False) -> Request:
    """A request as a step leaves it: its newest token has been chosen, and not yet fed."""
    return Request(name, tokens[:-1], 1 if finished else 9, tokens[-1:], table, cached=len(tokens) - 1)


def _draw_requests(rng: random.Random, running: int, waiting: int, block_size: int) -> tuple[Requests, Requests]:
    """Most start with the same tokens. Those that run have been admitted one by one, and have taken a step."""
    opening, allocator = props.token_ids(rng, 6, 6), BlockAllocator(99)
    names = "ABCDEFG"[: running + waiting]
    requests = [_waiting(name, opening[: rng.randint(0, 6)] + props.token_ids(rng, 1, 2)) for name in names]
    for index, request in enumerate(requests[:running]):
        admit(request, requests[:index], allocator, block_size)
        request.advance(rng.randrange(props.VOCAB))
    for preempted in requests[running::2]:
        preempted.reply = props.token_ids(rng, 0, 2)
    return requests[:running], requests[running:]


def _draw_admission(rng: random.Random) -> Case:
    block_size = rng.randint(2, 3)
    running, (request,) = _draw_requests(rng, rng.randint(0, 3), 1, block_size)
    return request, running, rng.randint(0, 4), block_size


def _observe_admission(
    answer: Callable[..., Any], request: Request, running: Requests, free: int, block_size: int
) -> dict[str, Any]:
    request, running = deepcopy((request, running))
    pool = _Pool(running, free)
    result = answer(request, running, pool, block_size)
    parts = {"request": _described([request], pool.handed_out), "running": _described(running, pool.handed_out)}
    return {"result": result, **parts, **pool.books([request, *running])}


def _show_admission(request: Request, running: Requests, free: int, block_size: int) -> dict[str, Any]:
    shown = {"request": _described([request]), "running": _described(running)}
    return {**shown, "free blocks": free, "block_size": block_size}


_A = _running("A", [1, 2, 3, 4, 5], [0, 1])
_BOOKS = (
    '"new" is any block that was free. A block is miscounted when its reference count in the allocator '
    "differs from the number of tables that list it."
)

ADMIT = Exercise(
    reference=admit,
    examples=[
        (_waiting("B", [1, 2, 3]), [], 2, 2),
        (_waiting("B", [1, 2, 3]), [], 1, 2),
        (_waiting("B", [1, 2, 9]), [_A], 1, 2),
        (_waiting("B", [1, 2, 9, 9, 9]), [_A], 1, 2),
        (_waiting("B", [1, 2, 3, 4, 9]), [_running("A", [1, 2, 3, 4], [0, 1])], 3, 2),
        (_waiting("C", [1, 2, 3, 4, 9, 9]), [_running("B", [1, 2, 7], [2]), _A], 2, 2),
        (_waiting("C", [1, 2, 9]), [_A, _running("B", [1, 2, 7], [2])], 2, 2),
        (Request("B", [7, 8], 9, reply=[9]), [_A], 2, 2),
    ],
    draw=_draw_admission,
    draws=40,
    run=_observe_admission,
    shown=_show_admission,
    note=_BOOKS,
    mistakes=mistakes.for_admit,
    uses=["shareable_prefix"],
    lends=[Request],
)


# schedule


def _draw_step(rng: random.Random) -> Case:
    block_size = rng.randint(2, 3)
    running, waiting = _draw_requests(rng, rng.randint(2, 4), rng.randint(0, 3), block_size)
    for request in running:
        request.max_new_tokens = rng.choice([1, 9, 9, 9])
    return waiting, running, rng.choice([0, 0, 1, 2, 5]), len(running) + rng.randint(0, 2), block_size


def _observe_step(
    answer: Callable[..., Any], waiting: Requests, running: Requests, free: int, batch_size: int, block_size: int
) -> dict[str, Any]:
    waiting, running = deepcopy((waiting, running))
    pool = _Pool(running, free)
    answer(waiting, running, pool, batch_size, block_size)
    for request in running:
        require(
            len(request.tokens) <= len(request.table) * block_size,
            f"{request.name} is left in `running` with the table {request.table}, which has too few slots for its "
            f"tokens, {request.tokens}. "
            + ("Its newest token isn't cached yet, but needs a slot too." if request.table else "Was it admitted?"),
        )
    parts = {"running": _described(running, pool.handed_out), "waiting": _described(waiting, pool.handed_out)}
    return {**parts, **pool.books(running + waiting)}


def _show_step(waiting: Requests, running: Requests, free: int, batch_size: int, block_size: int) -> dict[str, Any]:
    shown = {"waiting": _described(waiting), "running": _described(running)}
    return {**shown, "free blocks": free, "batch_size": batch_size, "block_size": block_size}


_ROOMY, _FULL = _running("A", [1, 2], [0]), _running("A", [1, 2, 3], [0])
_DONE = _running("B", [4, 5], [1], finished=True)

SCHEDULE = Exercise(
    reference=schedule,
    examples=[
        ([_waiting("A", [1]), _waiting("B", [4]), _waiting("C", [7])], [], 3, 2, 2),
        ([], [_FULL], 1, 2, 2),
        ([_waiting("C", [7])], [_ROOMY, _DONE], 0, 2, 2),
        ([], [_DONE, _running("C", [7, 8], [2], finished=True)], 0, 2, 2),
        ([_waiting("C", [7])], [_FULL], 1, 2, 2),
        ([_waiting("C", [7])], [_FULL, _running("B", [4, 5], [1])], 0, 2, 2),
        ([_waiting("B", [4, 5, 6]), _waiting("C", [7])], [_ROOMY], 1, 3, 2),
        ([], [_FULL, _running("B", [4, 5, 6], [1]), _running("C", [7, 8, 9], [2])], 0, 3, 2),
    ],
    draw=_draw_step,
    draws=60,
    run=_observe_step,
    shown=_show_step,
    note=_BOOKS,
    mistakes=mistakes.for_schedule,
    uses=["admit"],
    lends=[Request],
)

EXERCISES = strictly(SLOT_OF, STORE_AND_GATHER, BLOCK_ALLOCATOR, SHAREABLE_PREFIX, ADMIT, SCHEDULE)
