"""The engine as its callers see it: prompts go in, and each step gives pieces of text back."""

from collections.abc import Generator
from typing import Any, NamedTuple

from helpers.completion import Piece, Reply
from helpers.decoding.backend import Backend
from helpers.decoding.engine import DEFAULT_BATCH_SIZE, DEFAULT_TOKEN_BUDGET, Engine
from helpers.decoding.request import Request
from helpers.errors import UsageError, require_count
from helpers.options import DEFAULT_MAX_NEW_TOKENS, Options
from helpers.text.messages import Prompt
from helpers.text.templates import Template


class Update(NamedTuple):
    """What one step added to one reply."""

    request: Reply
    """What `add` returned. If the reply has just ended, its `finish_reason` is set."""
    text: Piece
    token_ids: list[int]


class Load(NamedTuple):
    """How busy an engine is. The blocks are those of the whole model, and the transformers backend has none."""

    running: int
    waiting: int
    blocks_in_use: int
    blocks_evictable: int


class TextEngine:
    """One thread calls `step`. Any thread may call `add`, `abort` and `load`."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Any,
        batch_size: int = DEFAULT_BATCH_SIZE,
        token_budget: int = DEFAULT_TOKEN_BUDGET,
    ) -> None:
        require_count("batch_size", batch_size)
        require_count("token_budget", token_budget)
        self._engine = Engine(backend, batch_size, token_budget)
        self._tokenizer = tokenizer
        self._replies: dict[Request, Reply] = {}

    @property
    def num_requests(self) -> int:
        """How many requests are waiting or running."""
        return len(self._replies)

    @property
    def has_work(self) -> bool:
        return bool(self._replies)

    def load(self) -> Load:
        """Count the requests and the blocks, without waiting for a running step to end."""
        scheduler = self._engine.scheduler
        return Load(len(scheduler.running), len(scheduler.waiting), *self._engine.cache.count_blocks())

    def add(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        *,
        seed: int | None = None,
        template: str | None = None,
        **options: Any,
    ) -> Reply:
        """Queue a prompt, with the options of `stream`. A bad prompt is refused here, and disturbs no other request."""
        checked = Options(self._engine.backend, Template(self._tokenizer, template), **options)
        reply = checked.start(prompt, max_new_tokens, seed)
        self.enqueue(reply)
        return reply

    def enqueue(self, reply: Reply) -> None:
        """Queue a reply whose prompt has already been checked and encoded."""
        self._replies[reply.request] = reply
        self._engine.add(reply.request, reply.drafter)

    def abort(self, request: Reply) -> None:
        """End a request where it is, and free its place in the cache. Aborting a finished request does nothing."""
        if not isinstance(request, Reply):
            raise UsageError(f"abort got {request!r:.60}; pass the request that add returned.")
        if self._replies.pop(request.request, None):
            request.finish_reason = request.finish_reason or "abort"
            self._engine.abort(request.request)

    def step(self) -> list[Update]:
        """Run one forward pass, and return an update for each request that got tokens or ended."""
        updates = []
        for request, samples in self._engine.step():
            reply = self._replies.get(request)
            if reply is None:  # Another thread has aborted it during the step.
                continue
            num_before = len(reply.token_ids)
            try:
                text = reply.read(samples)
            except Exception as error:
                text = Piece()
                reply.fail(error)
            updates.append(Update(reply, text, reply.token_ids[num_before:]))
            if request.finish_reason and reply.finish_reason:
                self._replies.pop(request, None)
            elif reply.finish_reason:
                self.abort(reply)  # The engine can't see a stop string, so it is still running the request.
        return updates

    def stream(self, reply: Reply) -> Generator[Piece, None, None]:
        """Run an engine that has no other request to the end of `reply`, and yield its text in pieces."""
        self.enqueue(reply)
        try:
            while self.has_work:
                yield from (update.text for update in self.step() if update.text.has_news)
        finally:
            self.abort(reply)
        if reply.error:
            raise reply.error
