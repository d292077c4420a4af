"""Timing an engine that is fed token ids and chooses none. Our backends and llama.cpp run through the same code."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from helpers.axes import Float
from helpers.bench.timing import seconds


class Session(Protocol):
    """The KV cache of a few rows, in one engine."""

    def feed(self, rows: Sequence[Sequence[int]], last: int = 1) -> Float[Tensor, "row last vocab"]:
        """Append tokens to each row, and return the logits of its `last` positions, valid until the next call."""

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens of each row."""


class BackendSession:
    """`forward` computes every token that it is given, so nothing comes from the prefix cache."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.cache = backend.new_cache()

    def feed(self, rows: Sequence[Sequence[int]], last: int = 1) -> Float[Tensor, "row last vocab"]:
        return self.backend.forward(self.cache, dict(enumerate(rows)), last)

    def rewind(self, length: int) -> None:
        for row in self.cache.sequences:
            self.cache.crop(row, length)


class Steps(NamedTuple):
    """A workload of `num_steps` steps, which each add `width` tokens to every row, after `context` tokens."""

    rows: int
    context: int
    num_steps: int
    width: int = 1

    @property
    def length(self) -> int:
        """The most tokens that a row holds."""
        return self.context + 1 + self.num_steps * self.width

    def fill(self, session: Session, ids: Sequence[int]) -> None:
        """Compute the context. Every sample then starts from it."""
        if self.context:
            session.feed(self._tokens(ids, 0, self.context))

    def speed(self, session: Session, ids: Sequence[int]) -> float:
        """Take one sample, in tokens a second."""
        session.rewind(self.context)
        start = self.context
        if self.width == 1:  # An untimed step wakes the threads, and lets llama.cpp build the graph that it reuses.
            session.feed(self._tokens(ids, start, 1))
            start += 1
        steps = [self._tokens(ids, start + step * self.width, self.width) for step in range(self.num_steps)]
        taken = sum(seconds(session.feed, rows) for rows in steps)
        return self.rows * self.num_steps * self.width / taken

    def _tokens(self, ids: Sequence[int], start: int, count: int) -> list[list[int]]:
        """Each row reads `ids` from a place of its own."""
        firsts = [row * self.length + start for row in range(self.rows)]
        return [[ids[(first + index) % len(ids)] for index in range(count)] for first in firsts]


ONE_ROW = Steps(rows=1, context=32, num_steps=8)
