"""The socket and uvicorn: in the foreground for `decodelab serve`, or in the background for a notebook or a test."""

import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from types import FrameType
from typing import Any

import uvicorn

from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.serve.app import create_app
from helpers.serve.settings import Settings

LOOPBACK = "127.0.0.1"
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection. If the server closed it first, a new request could be lost."""
INTERRUPTED = 130


def listen(host: str, port: int) -> socket.socket:
    """Open the port. A client that connects while the model loads waits for its answer."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"Can't listen on {host}, port {port} ({error}); pass another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a small chunk can wait for 40 ms.
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(self, lm: LanguageModel, settings: Settings, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(lm, settings, is_loopback(listener)),
            loop="asyncio",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)


class ForegroundServer(Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own second Ctrl-C still waits for threads, and a step can take seconds."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(INTERRUPTED)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            with suppress(OSError):  # In `decodelab serve | tee`, Ctrl-C has closed the pipe.
                print("Finishing the replies in progress. Press Ctrl-C again to stop at once.", file=sys.stderr)
        await super().shutdown(sockets)


class BackgroundServer(Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on every client, which aborts its replies."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


@contextmanager
def serving(lm: LanguageModel, port: int = 0, **settings: Any) -> Iterator[str]:
    """Serve `lm` on loopback until the block ends, and give the URL for a client. Port 0 is any free port.

    The keywords are the fields of `Settings`, which are named as the flags of `decodelab serve` are.
    """
    with listen(LOOPBACK, port) as listener:
        url = base_url(listener)
        server = BackgroundServer(lm, Settings(**settings), listener)
        thread = Thread(target=server.run, args=([listener],), name="server", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
