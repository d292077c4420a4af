"""Lesson 12: continuous batching."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from helpers.backends.fast.blocks import BlockAllocator, blocks_needed, slot_of
from helpers.course.checking import Case, Exercise, mistake, require
from helpers.course.checks import props
from helpers.course.paged_decoder import Request, store_and_gather
from helpers.decoding.prefix import reusable_prefix, shareable_prefix

Requests = list[Request]


# slot_of


def _draw_slot(rng: random.Random) -> Case:
    table, block_size = rng.sample(range(12), rng.randint(1, 4)), rng.choice([1, 2, 3, 4, 16])
    return table, rng.randrange(len(table) * block_size), block_size


@mistake("table ignored")
def _no_table(table: list[int], position: int, block_size: int) -> int:
    """You used the position as the slot. Every request would write at the start of the pool, over all the others."""
    return position


@mistake("blocks taken for neighbours")
def _contiguous(table: list[int], position: int, block_size: int) -> int:
    """You count on from the first block, but the second can lie anywhere. Once a request outgrew one block, it would
    write over somebody else's."""
    return table[0] * block_size + position


@mistake("block number taken for a slot")
def _unscaled(table: list[int], position: int, block_size: int) -> int:
    """Block b starts at slot `b * block_size`, not at slot b. Neighbouring blocks would overlap, and requests would
    read each other's keys."""
    return table[position // block_size] + position % block_size


@mistake("offset forgotten")
def _block_start(table: list[int], position: int, block_size: int) -> int:
    """That is where the block starts. All of its tokens would land in one slot, and the model would remember only
    the last of them."""
    return table[position // block_size] * block_size


@mistake("position for offset")
def _whole_position(table: list[int], position: int, block_size: int) -> int:
    """You go the whole `position` into the block, and should go only `position % block_size`. From its second block
    on, a request would write into blocks that aren't its own."""
    return table[position // block_size] * block_size + position


@mistake("entry and offset swapped")
def _swapped(table: list[int], position: int, block_size: int) -> int:
    """The quotient says which entry of the table to read, and the remainder how far into that block to go. The other
    way round, a request would run off the end of its table within a few tokens."""
    return table[position % block_size] * block_size + position // block_size


SLOT_OF = Exercise(
    reference=slot_of,
    examples=[([5, 2], 1, 4), ([5, 2], 6, 4), ([5, 2], 4, 4), ([5, 2], 3, 4), ([0, 7, 3], 40, 16)],
    draw=_draw_slot,
    draws=40,
    mistakes=[_no_table, _contiguous, _unscaled, _block_start, _whole_position, _swapped],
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


@mistake("pool left as it was")
def _on_a_copy(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The result is right, but the pool has not changed. Indexing with a list makes a copy, so write with
    `pool[:, slots] = ...` in one step. At its next step the request would read what the block's last owner left."""
    return store_and_gather(pool.clone(), table, cached, new, block_size)


@mistake("written from position 0")
def _from_zero(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You wrote the new vectors at the start of the request, and they follow the cached ones. Prefill would work,
    and every decode step would then overwrite the prompt's first token."""
    store_and_gather(pool, table, 0, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


@mistake("whole blocks returned")
def _whole_blocks(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You returned the empty slots too. They hold what the block's last owner left, so the model would attend to
    another user's text."""
    store_and_gather(pool, table, cached, new, block_size)
    return pool[:, [slot_of(table, position, block_size) for position in range(len(table) * block_size)]]


@mistake("gathered before storing")
def _gathered_first(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """You read the slots before you wrote to them. In place of its own key and value, each new token would see
    whatever the slot held before."""
    before = pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]
    store_and_gather(pool, table, cached, new, block_size)
    return before


@mistake("new vectors lost")
def _never_stored(pool: Tensor, table: list[int], cached: int, new: Tensor, block_size: int) -> Tensor:
    """The new vectors are in neither the pool nor the result. `pool[:, slots]` is a copy, so a second index writes to
    that copy: assign in one step. The model would attend to what the block's last owner left."""
    return pool[:, [slot_of(table, position, block_size) for position in range(cached + new.shape[1])]]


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
    note="Each row of a grid is one slot, or one token.",
    mistakes=[_on_a_copy, _from_zero, _whole_blocks, _gathered_first, _never_stored],
    uses=["slot_of"],
)


# BlockAllocator


def _observe_allocator(answer: Callable[..., Any], capacity: int, calls: list[str]) -> dict[str, Any]:
    """Play calls such as "allocate a". Blocks go by letters, since the choice among free ones is the learner's."""
    allocator, blocks, free = answer(capacity), dict[str, int](), []
    holders: Counter[int] = Counter()
    for method, _, name in (call.partition(" ") for call in calls):
        if method == "allocate" and len(+holders) == capacity:
            require(_refuses(allocator), "Every block is in use, so `allocate` should raise MemoryError.")
        elif method == "allocate":
            block = blocks[name] = allocator.allocate()
            require(block in range(capacity), f"Blocks are numbered from 0 to {capacity - 1}, and it gave {block!r}.")
            require(not holders[block], f"It handed out block {block}, which somebody still holds.")
            holders[block] = 1
        else:
            getattr(allocator, method)(blocks[name])
            holders[blocks[name]] += 1 if method == "share" else -1
        require(allocator.can_allocate(0), "`can_allocate(0)` should be True, even when no block is free.")
        free.append(max(count for count in range(capacity + 3) if allocator.can_allocate(count)))
        if free[-1] != capacity - len(+holders):
            break  # Later calls would fail on what this one left, and hide the cause.
    return {"free blocks after each call": free}


def _refuses(allocator: Any) -> bool:
    try:
        allocator.allocate()
    except MemoryError:
        return True
    except (IndexError, KeyError, ValueError, StopIteration):
        pass
    return False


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


class _FreedEarly(BlockAllocator):
    """You free a block at its first release, though it has another holder. A newcomer would write over the system
    message of a request that is still running."""

    def release(self, block: int) -> None:
        self.free.append(block)


class _Leaking(BlockAllocator):
    """A block whose last holder has released it never becomes free. The server would run well for a while, and then
    stop admitting anybody."""

    def release(self, block: int) -> None:
        self.holders[block] -= 1


class _SharedOnce(BlockAllocator):
    """You note that a block is shared, but not by how many. With three requests on one system message, it would be
    freed under the last of them."""

    def share(self, block: int) -> None:
        self.holders[block] = 2


class _Unguarded(BlockAllocator):
    """An empty pool should raise MemoryError. With any other error, or none, a server can't tell a full cache from
    a bug."""

    def allocate(self) -> int:
        return super().allocate() if self.free else self.free.pop()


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
    mistakes=[
        mistake("freed while still shared")(_FreedEarly),
        mistake("blocks never come back")(_Leaking),
        mistake("two holders at most")(_SharedOnce),
        mistake("no MemoryError")(_Unguarded),
    ],
)


# shareable_prefix


def _draw_prompts(rng: random.Random) -> Case:
    cached = props.token_ids(rng, 2, 12)
    at = rng.randrange(len(cached))
    edited = [*cached[:at], cached[at] + 1, *cached[at + 1 :], 1]
    return cached, rng.choice([edited, edited, cached, cached[: at + 1], [*cached, 1, 2, 3]]), rng.randint(1, 4)


@mistake("part of a block shared")
def _partial_block(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You share a block that the common tokens fill only in part. Both requests would write their own next token
    into the same slot, and one would read the other's."""
    return reusable_prefix(cached, prompt)


@mistake("blocks counted, not tokens")
def _in_blocks(cached: list[int], prompt: list[int], block_size: int) -> int:
    """That is the number of blocks, and the result is in tokens. Of a 512-token system message in blocks of 16, only
    32 tokens would count as cached."""
    return shareable_prefix(cached, prompt, block_size) // block_size


@mistake("nothing left to feed")
def _whole_prompt(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You share the whole prompt. The cache holds no logits, so a second user with the same question would have
    nothing to start a reply from."""
    return shareable_prefix(cached, [*prompt, -1], block_size)


@mistake("blocks matched past a difference")
def _every_equal_block(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You counted equal blocks that follow an unequal one. Their keys were computed after other text, and would
    carry one user's words into another's reply."""
    starts = range(0, min(len(cached), len(prompt) - 1) - block_size + 1, block_size)
    return block_size * sum(cached[at : at + block_size] == prompt[at : at + block_size] for at in starts)


@mistake("tokens matched past a difference")
def _every_equal_token(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You count every place where the ids agree, and should stop at the first where they don't. A request would be
    given the keys of another user's words in place of its own."""
    return sum(old == new for old, new in zip(cached, prompt[:-1], strict=False)) // block_size * block_size


@mistake("one token always held back")
def _always_one_less(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You take one off the common prefix even when the prompt goes on past it. Only the prompt's own last token must
    be fed. A system message that ends with a block would have that block computed again for each user."""
    return max(0, reusable_prefix(cached, [*prompt, -1]) - 1) // block_size * block_size


@mistake("nothing shared when nothing differs")
def _needs_a_difference(cached: list[int], prompt: list[int], block_size: int) -> int:
    """You look for the first difference, and give 0 when there is none, as `argmax` does. The best matches of all would
    share nothing. With no difference, all of the shorter list is common."""
    differs = any(old != new for old, new in zip(cached, prompt[:-1], strict=False))
    return shareable_prefix(cached, prompt, block_size) * differs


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
    mistakes=[
        _partial_block,
        _in_blocks,
        _whole_prompt,
        _every_equal_block,
        _every_equal_token,
        _always_one_less,
        _needs_a_difference,
    ],
)


# admit


def admit(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """Give `request` blocks for all its tokens, shared where they can be, or return False and change nothing."""
    shared: list[int] = []
    for other in running:
        count = shareable_prefix(other.tokens[: other.cached], request.tokens, block_size) // block_size
        shared = max(shared, other.table[:count], key=len)
    missing = blocks_needed(len(request.tokens), block_size) - len(shared)
    if not allocator.can_allocate(missing):
        return False
    for block in shared:
        allocator.share(block)
    request.table = shared + [allocator.allocate() for _ in range(missing)]
    request.cached = len(shared) * block_size
    return True


class _Pool(BlockAllocator):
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


@mistake("nothing shared")
def _never_shares(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You give every request blocks of its own. The replies would be right, but the system message would be computed
    and stored once for each user."""
    return admit(request, [], allocator, block_size)


@mistake("shared without telling the allocator")
def _uncounted(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You list the shared blocks in the table, but never call `allocator.share`. When their first owner finished,
    they would be handed to a newcomer while this request still reads them."""
    admitted = admit(request, running, allocator, block_size)
    for block in request.table[: request.cached // block_size]:
        allocator.release(block)
    return admitted


@mistake("shared before it is computed")
def _unfed_shared(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You compared with all of another request's tokens, and only the first `cached` have keys and values yet.
    The newcomer would attend to slots that nobody has written."""
    as_if_fed = [Request(other.name, other.tokens, 1, table=other.table, cached=len(other.tokens)) for other in running]
    return admit(request, as_if_fed, allocator, block_size)


@mistake("cached left at 0")
def _cached_unset(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You share the blocks, but leave `request.cached` at 0. The decoder would compute the whole prompt again, so
    sharing would save no time."""
    admitted = admit(request, running, allocator, block_size)
    request.cached = 0
    return admitted


@mistake("refused, but holding blocks")
def _shares_first(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You share blocks before you know that the rest will fit. Each refusal adds a holder who never releases, so a
    busy server would lose those blocks for good."""
    if admit(request, running, allocator, block_size):
        return True
    trial = deepcopy(request)
    admit(trial, running, _Pool(running, 99), block_size)
    for block in trial.table[: trial.cached // block_size]:
        allocator.share(block)
    return False


@mistake("cached counted in blocks")
def _cached_in_blocks(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """You set `request.cached` to the number of shared blocks, and it counts tokens. The decoder would compute most
    of the shared prefix again."""
    admitted = admit(request, running, allocator, block_size)
    request.cached //= block_size
    return admitted


@mistake("last of a tie")
def _last_tie(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """Of equal offers you take the last, and should take the first. The replies would be right, but newcomers would
    keep a later copy of the system message in the pool, where all could share the oldest."""
    return admit(request, running[::-1], allocator, block_size)


@mistake("table cut by tokens")
def _cut_by_tokens(request: Request, running: Requests, allocator: BlockAllocator, block_size: int) -> bool:
    """`shareable_prefix` counts tokens, and you took that many blocks. The newcomer would write its own tokens over
    those of a request that is still running. Divide by `block_size`."""
    trial = deepcopy(request)
    admit(trial, running, _Pool(running, 99), block_size)
    shared = trial.table[: trial.cached // block_size]
    taken = next((other.table[: trial.cached] for other in running if other.table[: len(shared)] == shared), [])
    missing = len(trial.table) - len(taken)
    if not allocator.can_allocate(missing):
        return False
    for block in taken:
        allocator.share(block)
    request.table, request.cached = taken + [allocator.allocate() for _ in range(missing)], trial.cached
    return True


_A = _running("A", [1, 2, 3, 4, 5], [0, 1])
_BOOKS = (
    '"new" is any block that was free. A block is miscounted when its holders, as the allocator knows them, '
    "are not as many as the tables that list it."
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
    mistakes=[
        _never_shares,
        _uncounted,
        _unfed_shared,
        _cached_unset,
        _shares_first,
        _cached_in_blocks,
        _last_tie,
        _cut_by_tokens,
    ],
    uses=["shareable_prefix"],
    lends=[Request],
)


# schedule


def schedule(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Retire, make room, admit: afterwards every request in `running` has blocks for its next step."""
    _retire(running, allocator)
    waiting[:0] = _make_room(running, allocator, block_size)
    while waiting and len(running) < batch_size and admit(waiting[0], running, allocator, block_size):
        running.append(waiting.pop(0))


def _evict(request: Request, running: Requests, allocator: BlockAllocator) -> Request:
    running.remove(request)
    for block in request.table:
        allocator.release(block)
    request.table, request.cached = [], 0
    return request


def _retire(running: Requests, allocator: BlockAllocator) -> None:
    for request in [request for request in running if request.finished]:
        _evict(request, running, allocator)


def _make_room(
    running: Requests, allocator: BlockAllocator, block_size: int, victim: int = -1, spare: int = 0
) -> Requests:
    """Give a block to each request that has outgrown its table, and return those that were preempted for it."""

    def outgrown() -> Requests:
        return [request for request in running if len(request.tokens) + spare > len(request.table) * block_size]

    preempted: Requests = []
    while not allocator.can_allocate(len(outgrown())):
        preempted.insert(0, _evict(running[victim], running, allocator))
    for request in outgrown():
        request.table.append(allocator.allocate())
    return preempted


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
            + ("The newest needs one too, though it isn't cached yet." if request.table else "Was it admitted?"),
        )
    parts = {"running": _described(running, pool.handed_out), "waiting": _described(waiting, pool.handed_out)}
    return {**parts, **pool.books(running + waiting)}


def _show_step(waiting: Requests, running: Requests, free: int, batch_size: int, block_size: int) -> dict[str, Any]:
    shown = {"waiting": _described(waiting), "running": _described(running)}
    return {**shown, "free blocks": free, "batch_size": batch_size, "block_size": block_size}


@mistake("static batches")
def _static(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You admit nobody while anybody is running. A free place would stay empty until the longest reply had ended,
    as it did at the top of this lesson."""
    schedule(waiting, running, allocator, batch_size * all(request.finished for request in running), block_size)


@mistake("blocks not released")
def _leak(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Finished requests leave, but keep their blocks. The pool would fill with replies that were sent long ago."""
    running[:] = [request for request in running if not request.finished]
    schedule(waiting, running, allocator, batch_size, block_size)


@mistake("oldest preempted")
def _oldest(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You preempt the request that has run longest. That throws away the most work, and on a busy server a long
    reply might never end."""
    _retire(running, allocator)
    waiting[:0] = _make_room(running, allocator, block_size, victim=0)
    schedule(waiting, running, allocator, batch_size, block_size)


@mistake("preempted to the back of the queue")
def _to_back(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """A preempted request came before all that are waiting, so it goes to the front. Its user would see the reply
    freeze in mid-sentence until the whole queue had been served."""
    _retire(running, allocator)
    waiting += reversed(_make_room(running, allocator, block_size))
    schedule(waiting, running, allocator, batch_size, block_size)


@mistake("queue jumped")
def _jumped(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """When the first in the queue doesn't fit, you try those behind it. Short prompts would take every block as it
    came free, and a long one would wait for ever."""
    schedule(waiting, running, allocator, batch_size, block_size)
    for request in waiting[1:]:
        if len(running) < batch_size and admit(request, running, allocator, block_size):
            waiting.remove(request)
            running.append(request)


@mistake("preempted, but still counted as cached")
def _stale(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """A preempted request has lost its keys and values, so its `cached` must go back to 0. Any code that trusted the
    old number would read blocks that are now somebody else's."""
    before = {request: request.cached for request in running}
    schedule(waiting, running, allocator, batch_size, block_size)
    for request in waiting:
        request.cached = before.get(request, 0)


@mistake("refused request lost")
def _lost(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """You take a request off the queue before you know that it fits. If it doesn't, it is in neither list, and its
    user would never get a reply."""
    schedule(waiting, running, allocator, batch_size, block_size)
    if len(running) < batch_size:
        del waiting[:1]


@mistake("a block too early")
def _early(waiting: Requests, running: Requests, allocator: BlockAllocator, batch_size: int, block_size: int) -> None:
    """Tokens that exactly fill their table need no new block yet. You would keep others waiting, or preempt them, for
    a block that may never be used."""
    _retire(running, allocator)
    waiting[:0] = _make_room(running, allocator, block_size, spare=1)
    schedule(waiting, running, allocator, batch_size, block_size)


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
    mistakes=[_static, _leak, _oldest, _to_back, _jumped, _stale, _lost, _early],
    uses=["admit"],
    lends=[Request],
)

EXERCISES = [SLOT_OF, STORE_AND_GATHER, BLOCK_ALLOCATOR, SHAREABLE_PREFIX, ADMIT, SCHEDULE]
