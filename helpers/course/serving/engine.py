"""Lesson 19's engine. The learner's functions make its decisions, and its model is either real or simulated.

Lesson 12 dealt with a pool that runs out, so this engine assumes that its running requests fit in memory.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock
from typing import Any, Protocol

from helpers.backends.fast.blocks import BLOCK_SIZE

BATCH_SIZE = 8


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_ids: Collection[int] = ()
    reply: list[int] = field(default_factory=list)
    cached: int = 0
    """How many tokens, of the prompt and then the reply, have their keys and values."""
    reused: int = 0
    """How many tokens of the prompt came from the prefix cache."""
    finish_reason: str | None = None
    outbox: SimpleQueue[int | None] = field(default_factory=SimpleQueue)
    """Carries each new token to the thread that sends the reply, and then None."""

    @property
    def uncached(self) -> int:
        return len(self.prompt) + len(self.reply) - self.cached

    def append(self, token: int) -> None:
        if token in self.stop_ids:
            self.finish("stop")
            return
        self.reply.append(token)
        self.outbox.put(token)
        if len(self.reply) >= self.max_new_tokens:
            self.finish("length")

    def finish(self, reason: str) -> None:
        if not self.finish_reason:
            self.finish_reason = reason
            self.outbox.put(None)

    def abort(self) -> None:
        """Any thread may call this. The engine retires the request at the end of the running step."""
        self.finish("abort")

    def new_tokens(self) -> Iterator[int]:
        """Wait for each token in turn, until the reply ends."""
        while (token := self.outbox.get()) is not None:
            yield token


class Model(Protocol):
    """Holds the keys and values of the running requests."""

    def start(self, request: Request, blocks: list[Any]) -> None:
        """Begin a request with these blocks, which hold the start of its prompt."""

    def feed(self, counts: Mapping[Request, int]) -> list[int]:
        """Feed that many uncached tokens of each request in one pass. Return the best next token of each."""

    def blocks(self, request: Request) -> list[Any]:
        """Return the full blocks of a request's prompt."""

    def free(self, request: Request) -> None: ...


class Engine:
    """`parts` has `share_budget`, `block_hashes` and `PrefixCache`. One thread steps, and any thread may add."""

    def __init__(
        self, model: Model, parts: Any, token_budget: int, cache_blocks: int = 0, max_queue: float = math.inf
    ) -> None:
        self.model, self.parts = model, parts
        self.token_budget, self.max_queue = token_budget, max_queue
        self.batch_size = min(BATCH_SIZE, token_budget)  # Every running request feeds at least one token.
        self.prefix_cache = parts.PrefixCache(cache_blocks)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._adding = Lock()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> bool:
        """Queue a request, or return False if the queue is full."""
        with self._adding:
            if len(self.waiting) >= self.max_queue:
                return False
            self.waiting.append(request)
            return True

    def step(self) -> None:
        while self.waiting and len(self.running) < self.batch_size:
            self.admit(self.waiting[0])
            self.waiting.popleft()

        uncached = [request.uncached for request in self.running]
        counts = self.parts.share_budget(uncached, self.token_budget)
        feeds = dict(zip(self.running, counts, strict=True))
        tokens = self.model.feed(feeds)

        for request, token in zip(self.running, tokens, strict=True):
            request.cached += feeds[request]
            if request.cached == len(request.prompt):
                self.keep_prompt(request)
            if request.uncached == 0:  # No token in mid-prompt.
                request.append(token)
        self.retire()

    def admit(self, request: Request) -> None:
        self.running.append(request)
        reusable = request.prompt[:-1]  # We need the last token's logits.
        hashes = self.parts.block_hashes(reusable, BLOCK_SIZE)
        blocks = self.prefix_cache.lookup(hashes)
        self.model.start(request, blocks)
        request.cached = request.reused = len(blocks) * BLOCK_SIZE

    def keep_prompt(self, request: Request) -> None:
        hashes = self.parts.block_hashes(request.prompt, BLOCK_SIZE)
        self.prefix_cache.store(hashes, self.model.blocks(request))

    def retire(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:
            self.model.free(request)
            self.running.remove(request)

    def close(self, reason: str) -> None:
        """End every request, and take no more."""
        with self._adding:
            self.max_queue = 0
        for request in [*self.running, *self.waiting]:
            request.finish(reason)
        self.waiting.clear()
        self.retire()
