"""Which rows a process gets next."""

import hashlib
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from threading import Lock

from helpers.jobs.rows import Row
from helpers.jobs.tasks import TaskReader

BATCHES_PER_CHUNK = 8
"""A larger chunk sorts into batches with less padding, but leaves one process more to finish alone at the end."""


def count_copies(rows: Iterable[Row], tasks: TaskReader) -> Iterator[Row]:
    """Tell each row how many earlier rows encode to the same tokens, as `generate` counts them within its list.

    A row with a seed of its own is not counted, so the same seed and prompt always give the same sample.
    The counts are in a temporary database, which SQLite moves to disk once it outgrows a small cache.
    """
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY, copies INTEGER) WITHOUT ROWID")
        for row in rows:
            with suppress(ValueError, TypeError):  # The process that gets a bad row reports it.
                task = tasks.read(row)
                if not task.has_own_seed:
                    row.copies_before = _count(seen, tasks.encode(task))
            yield row


def _count(seen: sqlite3.Connection, ids: list[int]) -> int:
    key = [hashlib.blake2b(repr(ids).encode(), digest_size=16).digest()]
    seen.execute("INSERT INTO seen VALUES (?, 0) ON CONFLICT (digest) DO UPDATE SET copies = copies + 1", key)
    return seen.execute("SELECT copies FROM seen WHERE digest = ?", key).fetchone()[0]


class WorkQueue:
    """Gives each row to exactly one of the threads that ask, in chunks that shrink towards the end of the file."""

    def __init__(self, rows: Iterator[Row], count: int, processes: int, batch_size: int) -> None:
        self._rows, self._left, self._processes = rows, count, processes
        self._smallest = min(batch_size, math.ceil(count / processes))
        self._largest = BATCHES_PER_CHUNK * batch_size
        self._lock = Lock()

    def take(self) -> list[Row]:
        """Return the next chunk of rows, or an empty list once there are no more."""
        with self._lock:
            share = max(self._left // self._processes, self._smallest)
            size = min(share, self._largest, self._left)
            self._left -= size
            return list(islice(self._rows, size))
