"""Sending a request's replies, whole or as server-sent events, for as long as its client is there."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from helpers.openai_format.replies import ResponseWriter
from helpers.serve.dispatcher import Ticket
from helpers.serve.engine_thread import Event
from helpers.serve.errors import as_refusal, json_response

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the events back.
]
DONE = b"data: [DONE]\n\n"


class TicketResponse(Response):
    """Listens for a hang-up while it answers. A queued request writes nothing, so no failed write would reveal one."""

    def __init__(self, ticket: Ticket, writer: ResponseWriter, close: Callable[[Ticket], None]) -> None:
        super().__init__()
        self.ticket, self.writer, self._close = ticket, writer, close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self.answer(scope, receive, send))
        listening = asyncio.create_task(_wait_for_hang_up(receive))
        try:
            finished, _ = await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()
        finally:
            answering.cancel()
            listening.cancel()
            self._close(self.ticket)

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(TicketResponse):
    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self.ticket.batches():
                pass
            response = await asyncio.to_thread(lambda: json_response(self.writer.whole()))  # Logprobs can take seconds.
        except Exception as error:
            response = as_refusal(error).response()
        await response(scope, receive, send)


class StreamResponse(TicketResponse):
    def __init__(
        self, ticket: Ticket, writer: ResponseWriter, close: Callable[[Ticket], None], include_usage: bool
    ) -> None:
        super().__init__(ticket, writer, close)
        self._include_usage = include_usage
        self._indices = {reply: index for index, reply in enumerate(ticket.replies)}
        self._scores_prompts = any(reply.request.num_prompt_logprobs is not None for reply in ticket.replies)

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for batch in self.ticket.batches():
                data = await asyncio.to_thread(self._encode, batch) if self._scores_prompts else self._encode(batch)
                await send({"type": "http.response.body", "body": data, "more_body": True})
            ending = _as_event(self.writer.usage_chunk()) if self._include_usage else b""
        except Exception as error:  # The status has been sent, so the error is an event. Clients raise it.
            self._close(self.ticket)
            ending = _as_event(as_refusal(error).body)
        await send({"type": "http.response.body", "body": ending + DONE})

    def _encode(self, batch: list[Event]) -> bytes:
        chunks = []
        for event in batch:
            chunks += self.writer.chunks(self._indices[event.reply], event.piece, event.finish_reason)
        return b"".join(map(_as_event, chunks))


def _as_event(chunk: dict[str, Any]) -> bytes:
    """JSON escapes every newline, and as ASCII it also escapes the characters that some clients take for one."""
    return f"data: {json.dumps(chunk, allow_nan=False)}\n\n".encode()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
