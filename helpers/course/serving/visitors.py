"""Lesson 19's scene, over real HTTP: three users read their replies, and a fourth sends a long prompt."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from helpers.course.serving.simulation import Stream

QUESTIONS = {
    "A": "Tell me a long story about a bicycle.",
    "B": "Explain in detail how to mend a puncture.",
    "C": "Describe a long ride through the mountains.",
}
HEAD_START = 12  # D arrives when the others have this many tokens each.
ReadEvents = Callable[[Iterable[bytes]], Iterable[str]]


def watch_streams(url: str, long_prompt: str, tokens: int, read_events: ReadEvents | None = None) -> dict[str, Stream]:
    """Note when each piece of each reply reaches its user. Without `read_events`, an event must be one line."""
    streams: dict[str, Stream] = {}
    start, left = time.perf_counter(), Event()

    def visit(name: str, text: str, max_tokens: int) -> None:
        stream = streams[name] = Stream(arrival=time.perf_counter() - start)
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        for data in _events(url, body | {"stream": True, "temperature": 0, "ignore_eos": True}, read_events):
            if left.is_set():
                return
            if data != "[DONE]" and _text_in(json.loads(data)):
                stream.token_times.append(time.perf_counter() - start)

    def has_head_start(name: str) -> bool:
        return name in streams and len(streams[name].token_times) >= HEAD_START

    pool = ThreadPoolExecutor(len(QUESTIONS) + 1)
    try:
        visits = [pool.submit(visit, name, text, tokens) for name, text in QUESTIONS.items()]
        while not all(map(has_head_start, QUESTIONS)) and not any(each.done() for each in visits):
            time.sleep(0.005)
        visits.append(pool.submit(visit, "D", long_prompt, HEAD_START))
        while not all(each.done() for each in visits):
            time.sleep(0.05)  # On Windows, an interrupt can't break into a wait for a result.
        for each in visits:
            each.result()
    finally:
        left.set()
        pool.shutdown(wait=False)
    return dict(sorted(streams.items()))


def _events(url: str, body: dict[str, Any], read_events: ReadEvents | None) -> Iterator[str]:
    address = urlsplit(url)
    with closing(HTTPConnection(address.netloc)) as connection:  # Unlike most clients, it never uses a proxy.
        headers = {"Content-Type": "application/json"}
        connection.request("POST", f"{address.path}/chat/completions", json.dumps(body), headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"The server answered {response.status}: {response.read().decode()}")
            if read_events:
                yield from read_events(iter(response.read1, b""))
            else:
                yield from (line.decode().removeprefix("data: ").strip() for line in response if line.strip())


def _text_in(chunk: dict[str, Any]) -> str | None:
    if "error" in chunk:
        raise RuntimeError(chunk["error"]["message"])
    return chunk["choices"][0]["delta"].get("content")
