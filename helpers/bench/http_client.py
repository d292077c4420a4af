"""Streaming clients for /v1/completions. They share the cores with the server, so they use only `http.client`."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any, NamedTuple

from helpers.errors import UsageError

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 900
STREAMED_AND_GREEDY = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}


class Served(NamedTuple):
    """One reply. The counts are those of the server's own `usage`."""

    first_token_seconds: float
    tokens: int
    cached_tokens: int


def send_all(port: int, bodies: Sequence[dict[str, Any]], num_clients: int) -> list[Served]:
    """Each client takes the next request as soon as its last reply has ended."""
    with ThreadPoolExecutor(num_clients) as clients:
        return list(clients.map(partial(send, port), bodies))


def send(port: int, body: dict[str, Any]) -> Served:
    payload = json.dumps(body | STREAMED_AND_GREEDY)
    arrivals, event = [], {}
    start = time.perf_counter()
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise UsageError(f"The server answered {response.status}: {response.read().decode():.300}")
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if event.get("choices"):
                    arrivals.append(time.perf_counter() - start)
    if not (usage := event.get("usage")):
        raise UsageError(f"The server's stream ended with no usage. Its last event was {event!s:.300}")
    details = usage.get("prompt_tokens_details") or {}
    return Served(arrivals[0], usage["completion_tokens"], details.get("cached_tokens", 0))
