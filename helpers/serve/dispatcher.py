"""The event loop's side of the engine: which requests get in, and which request each event belongs to."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext

from helpers.completion import Reply
from helpers.serve.engine_thread import EngineThread, Event
from helpers.serve.errors import Refusal
from helpers.serve.metrics import Metrics
from helpers.text_engine import TextEngine

MAX_COMPILING = 2
"""A grammar can take seconds and 512 MB to compile, so only this many worker threads compile one at a time."""


class Ticket:
    """One request's replies, and the events that its client has not been sent yet."""

    def __init__(self, replies: list[Reply], arrival: float) -> None:
        self.replies, self.arrival = replies, arrival
        self.first_token_times: dict[Reply, float] = {}
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        """The queue has no limit, so the engine never waits for a slow client. `max_tokens` bounds the events."""

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Yield all the events that have arrived, until every reply has ended. Raise the error of one that fails."""
        num_left = len(self.replies)
        while num_left:
            batch = [await self.events.get()]
            batch += [self.events.get_nowait() for _ in range(self.events.qsize())]
            for event in batch:
                if event.error:
                    raise event.error
            num_left -= sum(event.finish_reason is not None for event in batch)
            yield batch


class Dispatcher:
    """Only the event loop calls these methods, so they need no lock."""

    def __init__(self, engine: TextEngine, capacity: int) -> None:
        self._capacity = capacity
        self._tickets: dict[Reply, Ticket] = {}  # The replies that are waiting or running.
        self._num_preparing = 0
        self._compiling = asyncio.Semaphore(MAX_COMPILING)
        loop = asyncio.get_running_loop()
        self.thread = EngineThread(engine, publish=lambda events: loop.call_soon_threadsafe(self._deliver, events))
        self.metrics = Metrics(lambda: self.thread.load)

    async def submit(self, num_replies: int, prepare: Callable[[], list[Reply]], may_compile: bool) -> Ticket:
        """Refuse a request at once if there is no room. Otherwise encode it on another thread, and queue it."""
        arrival = time.perf_counter()
        if len(self._tickets) + self._num_preparing + num_replies > self._capacity:
            message = f"The server is full, with up to {self._capacity} replies running or waiting; try again shortly."
            raise Refusal(429, message, "queue_full", {"Retry-After": "1"})
        self._num_preparing += num_replies
        try:
            async with self._compiling if may_compile else nullcontext():
                ticket = Ticket(await asyncio.to_thread(prepare), arrival)
        finally:
            self._num_preparing -= num_replies
        self._tickets |= dict.fromkeys(ticket.replies, ticket)
        self.thread.add(ticket.replies)
        return ticket

    def close(self, ticket: Ticket) -> None:
        """Abort whichever of a request's replies have not ended. Their blocks are free before the next step."""
        unfinished = [reply for reply in ticket.replies if self._tickets.pop(reply, None)]
        if unfinished:
            self.thread.abort(unfinished)
            self.metrics.replies.labels("abort").inc(len(unfinished))

    def _deliver(self, events: list[Event]) -> None:
        now = time.perf_counter()
        for event in events:
            ticket = self._tickets.get(event.reply)
            if ticket is None:  # The client hung up during the step.
                continue
            ticket.events.put_nowait(event)
            if event.reply not in ticket.first_token_times:
                ticket.first_token_times[event.reply] = now
                self.metrics.record_start(event.reply, now - ticket.arrival)
            if event.finish_reason:
                del self._tickets[event.reply]
                self.metrics.record_end(event, now - ticket.first_token_times[event.reply])
        self.metrics.generated_tokens.inc(sum(event.num_tokens for event in events))
