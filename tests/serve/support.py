"""Clients for a server on loopback, and a gate that lets a test run the engine one step at a time."""

import json
import socket
from contextlib import contextmanager
from threading import Semaphore
from urllib.parse import urlsplit

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from helpers.serve import serving
from tests.waiting import wait_until

NAME = "decodelab"
ENDLESS = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True}


class Clients:
    def __init__(self, url, api_key="unused"):
        self.url = url
        self.http = httpx2.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=60)
        self.openai, self.lenient = (
            openai.OpenAI(
                base_url=url, api_key=api_key, max_retries=0, http_client=self.http, _strict_response_validation=strict
            )
            for strict in (True, False)
        )

    def chat(self, messages, **fields):
        return self.openai.chat.completions.create(model=NAME, messages=messages, **fields)

    def complete(self, prompt, **fields):
        """The client's own type refuses two nulls that OpenAI sends: an echo's first logprob, and a chunk's reason."""
        client = self.lenient if fields.get("echo") or fields.get("stream") else self.openai
        return client.completions.create(model=NAME, prompt=prompt, **fields)

    def post(self, body, **headers):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"} | headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == f"decodelab_{name}" and each.labels == labels)

    def wait_for(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value, seconds=60)

    def start(self, body, length=None):
        """Send a request on a socket that the test reads, or closes, when it chooses."""
        data = json.dumps(body).encode()
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(60)
        client.connect(("127.0.0.1", urlsplit(self.url).port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close"
        client.sendall(f"{head}\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return client


@contextmanager
def served(lm, **settings):
    with serving(lm, **settings) as url:
        clients = Clients(url, settings.get("api_key", "unused"))
        with clients.http:
            yield clients


def read_all(client):
    with client, client.makefile("rb") as stream:
        return stream.read()


class Gate:
    """Holds each forward pass until the test lets it through, and records how many sequences each one fed."""

    def __init__(self, lm):
        self.passes, self.is_open, self.widths = Semaphore(0), False, []
        forward = lm.backend.forward

        def gated(cache, feeds, **options):
            self.widths.append(len(feeds))
            if not self.is_open:
                assert self.passes.acquire(timeout=60)
            return forward(cache, feeds, **options)

        lm.backend.forward = gated

    def wait_at(self, step):
        """Let the engine run until it is held inside this step, counting from 1."""
        wait_until(lambda: self.widths, seconds=60)
        while (reached := len(self.widths)) < step:
            self.passes.release()
            wait_until(lambda: len(self.widths) > reached, seconds=60)

    def open(self):
        self.is_open = True
        self.passes.release()
