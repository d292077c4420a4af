"""Lesson 11's right answers."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from helpers.decoding.sampling import request_seed

__all__ = ["count_copies", "gather", "in_order", "request_seed", "rows_left", "shard"]

Arrivals = Iterable[tuple[int, str]]


def shard(rows: list[Any], rank: int, world_size: int) -> list[Any]:
    return rows[rank::world_size]


def gather(shards: list[list[Any]]) -> list[Any]:
    total = sum(map(len, shards))
    return [shards[row % len(shards)][row // len(shards)] for row in range(total)]


def count_copies(prompts: list[list[int]]) -> list[int]:
    seen: Counter[tuple[int, ...]] = Counter()
    counts = []
    for prompt in prompts:
        counts.append(seen[tuple(prompt)])
        seen[tuple(prompt)] += 1
    return counts


def in_order(arrivals: Arrivals) -> Iterator[str]:
    """Not a generator itself: calling one runs no code, so an answer that only handed it on would go unnoticed."""
    return _released(arrivals)


def _released(arrivals: Arrivals) -> Iterator[str]:
    waiting, next_row = {}, 0
    for row, answer in arrivals:
        waiting[row] = answer
        while next_row in waiting:
            yield waiting.pop(next_row)
            next_row += 1


def rows_done(logs: list[str]) -> set[int]:
    return {json.loads(line)["row"] for log in logs for line in log.split("\n")[:-1]}


def rows_left(count: int, logs: list[str]) -> list[int]:
    return sorted(set(range(count)) - rows_done(logs))
