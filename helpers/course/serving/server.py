"""The plumbing of the learner's server: a thread that steps the engine, and a thread for each connection.

It serves one demo on a loopback port, and has few of the guards that `helpers.serve` has.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Event, Thread
from typing import Any

from helpers.course.serving.engine import Engine, Request
from helpers.text.streaming import Detokenizer

POLL_SECONDS = 0.005


class Connection(BaseHTTPRequestHandler):
    """One client's HTTP request."""

    server: "_Server"
    disable_nagle_algorithm = True  # Or the system would hold small writes back, to send several together.
    timeout = 30  # Seconds for which a client may neither send nor read.
    has_started = False

    def do_POST(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/chat/completions":
            return self.refuse(404, "This small server has only /v1/chat/completions.")
        try:
            body = json.loads(content)
        except ValueError:
            return self.refuse(400, "The body must be JSON.")
        if not isinstance(body, dict) or not body.get("messages") or not body.get("stream"):
            return self.refuse(400, "This small server only streams chats. Pass `messages` and `stream=True`.")
        return self.server.respond(self.server.engine, body, self)

    def write(self, data: bytes) -> None:
        """Send the next bytes of a stream. This raises a ConnectionError if the client has hung up."""
        if not self.has_started:
            self._start(200, "text/event-stream")
        self.wfile.write(data)

    def refuse(self, status: int, message: str) -> None:
        self._start(status, "application/json")
        self.wfile.write(json.dumps({"error": {"message": message}}).encode())

    def _start(self, status: int, content_type: str) -> None:
        self.has_started = True
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Print no line for each request."""


Respond = Callable[[Engine, dict[str, Any], Connection], None]


class _Server(ThreadingTCPServer):
    request_queue_size = 64

    def __init__(self, engine: Engine, respond: Respond) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.engine, self.respond = engine, respond


@contextmanager
def small_server(engine: Engine, respond: Respond) -> Iterator[str]:
    """Serve on a free loopback port, and yield the address. Leaving the block aborts every request that is left."""
    server, closed = _Server(engine, respond), Event()
    stepper = Thread(target=_keep_stepping, args=(engine, closed), daemon=True)
    listener = Thread(target=server.serve_forever, args=(0.05,), daemon=True)
    stepper.start()
    listener.start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}/v1"
    finally:
        closed.set()
        server.shutdown()
        stepper.join()
        server.server_close()  # This waits for the connections' threads.


def _keep_stepping(engine: Engine, closed: Event) -> None:
    reason = "error"  # If a step raises, no client may be left waiting for a token.
    try:
        while not closed.is_set():
            if engine.has_work:
                engine.step()
            else:
                closed.wait(POLL_SECONDS)
        reason = "abort"
    finally:
        engine.close(reason)


def wait_until_idle(engine: Engine) -> None:
    while engine.has_work:
        time.sleep(POLL_SECONDS)


def chat_chunks(request: Request, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Wait for each token, and yield its text in OpenAI's format. The last chunk says why the reply ended."""
    detokenizer, created = Detokenizer(tokenizer), int(time.time())

    def chunk(text: str, finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
        header = {"id": f"chatcmpl-{id(request)}", "object": "chat.completion.chunk", "created": created}
        return header | {"model": "decodelab", "choices": [choice]}

    for token in request.new_tokens():
        yield chunk(detokenizer.add(token))
    if request.finish_reason in ("stop", "length"):
        yield chunk(detokenizer.rest(), request.finish_reason)
    else:
        yield {"error": {"message": f"The server ended this reply early: {request.finish_reason}."}}
