"""Lesson 11's exercises: what an answer is run on, and how it is observed."""

import builtins
import inspect
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from helpers.course.checking import Case, Exercise, require, strictly
from helpers.course.checking.judge import rebound
from helpers.course.checks.many_processes import mistakes
from helpers.course.checks.many_processes.reference import (
    count_copies,
    gather,
    in_order,
    request_seed,
    rows_left,
    shard,
)

# shard


def _every_shard(answer: Callable[..., Any], rows: list[Any], world_size: int) -> dict[str, Any]:
    return {f"shard of rank {rank}": answer(list(rows), rank, world_size) for rank in range(world_size)}


SHARD = Exercise(
    reference=shard,
    examples=[
        (list("abcd"), 2),
        (list("abcde"), 2),
        (list("ab"), 3),
        ([7, 2, 4, 9], 3),
        (list("aab"), 1),
        (list("aab"), 2),
        ([], 2),
    ],
    draw=lambda rng: (rng.choices("abcdefgh", k=rng.randint(1, 11)), rng.randint(2, 5)),
    run=_every_shard,
    mistakes=mistakes.for_shard,
)


# gather


def _dealt(rows: Iterable[Any], world_size: int) -> Case:
    rows = list(rows)
    return ([shard(rows, rank, world_size) for rank in range(world_size)],)


GATHER = Exercise(
    reference=gather,
    examples=[_dealt("ABCD", 2), _dealt("ABCDE", 2), _dealt("BA", 3), _dealt(["C", "", "A"], 2), _dealt("", 2)],
    draw=lambda rng: _dealt(rng.choices([*"ABCDEF", ""], k=rng.randint(1, 11)), rng.randint(1, 5)),
    mistakes=mistakes.for_gather,
)


# count_copies


def _draw_prompts(rng: random.Random) -> Case:
    first, second = rng.sample(range(1, 10), 2)
    kinds = [[first, second], [second, first], [first], [10 * first + second]]
    return ([list(prompt) for prompt in rng.choices(kinds, k=rng.randint(3, 8))],)


COUNT_COPIES = Exercise(
    reference=count_copies,
    examples=[([[3, 7], [3, 7]],), ([[3, 7], [5], [3, 7], [3, 7]],), ([[3, 7], [7, 3], [37], [3]],), ([],)],
    draw=_draw_prompts,
    mistakes=mistakes.for_count_copies,
)


# request_seed

Arguments = tuple[int, list[int], int]


def _hash_elsewhere(value: object) -> int:
    """`hash` as another process computes it: the same for numbers, and different for anything that holds text."""
    return builtins.hash(("another process", value) if re.search("['\"]", repr(value)) else value)


def _seeds_agree(answer: Callable[..., Any], first: Arguments, second: Arguments, crowd: int = 0) -> dict[str, str]:
    here = answer(*first)
    with rebound(getattr(inspect.unwrap(answer), "__globals__", {}), {"hash": _hash_elsewhere}):
        there = answer(*second)
    for seed in (here, there):
        require(isinstance(seed, int), f"The seed should be an int, and yours is of type {type(seed).__name__}.")
        require(0 <= seed < 2**64, f"The seed should be from 0 to 2**64 - 1, and yours is {seed}. Keep fewer bytes.")
    require(answer(*first) == here, "Two calls with the same arguments gave different seeds. Use only the arguments.")
    repeats = crowd - len({answer(0, [token], 0) for token in range(crowd)})
    require(repeats <= 2, f"Of those prompts, {repeats} got the seed of an earlier one. Keep more bytes: up to 8 fit.")
    return {"seeds": "the same" if here == there else "different"}


def _show_calls(first: Arguments, second: Arguments, crowd: int = 0) -> dict[str, Any]:
    more = {"and then with the prompts": f"[0] to [{crowd - 1}]"} if crowd else {}
    return {"one process calls it with": first, "another calls it with": second, **more}


def _draw_calls(rng: random.Random) -> Case:
    seed, copies = rng.randrange(100), rng.randrange(5)
    prompt = rng.sample(range(10, 50_000), rng.randint(2, 6))
    others = [
        (seed, prompt, copies),
        (seed + 1, prompt, copies),
        (seed, prompt, copies + 1),
        (seed + 1, prompt, copies - 1) if copies else (seed, prompt[:-1], copies),
        (seed, prompt[::-1], copies),
        (seed, [*prompt[:-1], prompt[-1] + 1], copies),
    ]
    return (seed, prompt, copies), rng.choice(others)


REQUEST_SEED = Exercise(
    reference=request_seed,
    examples=[
        ((0, [3, 7], 0), (0, [3, 7], 0)),
        ((0, [3, 7], 0), (1, [3, 7], 0)),
        ((0, [3, 7], 0), (0, [3, 8], 0)),
        ((0, [3, 7], 0), (0, [3, 7], 1)),
        ((0, [3, 7], 1), (1, [3, 7], 0)),
        ((0, [3, 7], 0), (1, [3, 7], 1)),
        ((0, [3, 7], 0), (0, [7, 3], 0)),
        ((0, [1, 23], 0), (0, [12, 3], 0)),
        ((0, [3, 7], 0), (0, [3, 8], 0), 2000),
    ],
    draw=_draw_calls,
    draws=32,
    run=_seeds_agree,
    shown=_show_calls,
    note="The arguments are (seed, prompt, copies_before).",
    mistakes=mistakes.for_request_seed,
    lends=[_hash_elsewhere],
)


# in_order


def _watch_arrivals(answer: Callable[..., Any], arrivals: list[tuple[int, str]]) -> dict[str, Any]:
    arrived: list[int] = []

    def one_at_a_time() -> Iterator[tuple[int, str]]:
        for row, text in arrivals:
            arrived.append(row)
            yield row, text

    answers = answer(one_at_a_time())
    require(isinstance(answers, Iterable), "Your function should yield the answers, but it gave nothing to loop over.")
    seen = [(text, len(arrived)) for text in islice(answers, 2 * len(arrivals) + 1)]
    for text, _ in seen:
        require(isinstance(text, str), f"Yield each answer by itself, as a string. Your function gave {text!r}.")
    return {"answers": [text for text, _ in seen], "timing": [count for _, count in seen]}


def _arriving(*rows: int) -> Case:
    return ([(row, "QWERTYUI"[row]) for row in rows],)


def _draw_arrivals(rng: random.Random) -> Case:
    rows = sorted(range(rng.randint(3, 8)), key=lambda row: row + rng.uniform(0, 4))
    if rng.random() < 0.25:
        rows.remove(rng.choice(rows))
    return ([(row, rng.choice([*"ABCDEF", ""])) for row in rows],)


IN_ORDER = Exercise(
    reference=in_order,
    examples=[
        _arriving(0, 1),
        _arriving(1, 0, 2),
        _arriving(2, 0, 1, 3),
        _arriving(0, 2),
        ([(1, "A"), (0, "")],),
        _arriving(),
    ],
    draw=_draw_arrivals,
    run=_watch_arrivals,
    note="The timing says how many arrivals had been read when each answer was yielded.",
    mistakes=mistakes.for_in_order,
)


# rows_left


def _log(*rows: int, text: str = "Yes") -> str:
    return "".join(json.dumps({"row": row, "text": text}) + "\n" for row in rows)


def _draw_logs(rng: random.Random) -> Case:
    count, world_size = rng.randint(3, 12), rng.randint(1, 3)
    rows = rng.sample(range(count), rng.randint(1, min(count, 6)))
    logs = [_log(*shard(rows, rank, world_size), text=rng.choice(["Yes", "", "a\n}"])) for rank in range(world_size)]
    return count, [log[: len(log) - rng.choice([0, 0, 1, rng.randint(2, 12)])] for log in logs]


ROWS_LEFT = Exercise(
    reference=rows_left,
    examples=[
        (3, [_log(0)]),
        (4, [_log(0, 2), ""]),
        (4, [_log(2, 0)[:-9]]),
        (3, [_log(0, 2)[:-9], _log(1)]),
        (2, [_log(0, 1)[:-1]]),
        (2, [_log(1), _log(0)]),
        (2, []),
        (9, [_log(0, 2, 4, 6), _log(3, 5, 7)]),
    ],
    draw=_draw_logs,
    shown=lambda count, logs: {"count": count, **{f"logs[{rank}]": log for rank, log in enumerate(logs)}},
    mistakes=mistakes.for_rows_left,
)

EXERCISES = strictly(SHARD, GATHER, COUNT_COPIES, REQUEST_SEED, IN_ORDER, ROWS_LEFT)
