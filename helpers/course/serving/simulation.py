"""Lesson 19's engine on a simulated clock, with made-up traffic."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.course.serving.engine import Engine, Request

# A straight line near four of docs/speed.md's figures for SmolLM2-135M with fast=True, under "Weight formats".
# Steps of 1, 4, 16 and 512 tokens took 12, 18, 46 and 1,078 ms there. The line gives 12, 18, 42 and 1,034.
STEP_SECONDS, TOKEN_SECONDS = 0.010, 0.002

NUM_SHOPS, SYSTEM_TOKENS, DOCUMENT_TOKENS = 4, 256, 600


class SimulatedModel:
    """Computes nothing, and moves a clock on by the time that each step would take."""

    def __init__(self) -> None:
        self.clock = 0.0
        self.latest_batch: list[Request] = []

    def feed(self, counts: Mapping[Request, int]) -> list[int]:
        self.clock += STEP_SECONDS + TOKEN_SECONDS * sum(counts.values())
        self.latest_batch = list(counts)
        return [0] * len(counts)

    def blocks(self, request: Request) -> list[str]:
        return ["a block"] * (len(request.prompt) // BLOCK_SIZE)

    def start(self, request: Request, blocks: list[str]) -> None:
        pass

    def free(self, request: Request) -> None:
        pass


@dataclass
class Stream:
    """What one user saw, in seconds. A refused request has no tokens."""

    arrival: float
    token_times: list[float] = field(default_factory=list)


def help_desk(count: int, seed: int = 0) -> list[Request]:
    """Questions to four shops, each with a system message of its own. Every tenth question quotes a long document."""
    rng, requests = random.Random(seed), []
    for number in range(count):
        system = [rng.randrange(NUM_SHOPS)] * SYSTEM_TOKENS
        length = rng.randint(20, 60) + (DOCUMENT_TOKENS if number % 10 == 9 else 0)
        question = [NUM_SHOPS + number] * length
        requests.append(Request(system + question, max_new_tokens=rng.randint(20, 60)))
    return requests


def open_loop(parts: Any, rate: float, count: int = 200, **settings: Any) -> list[Stream]:
    """The help desk's requests arrive at random, `rate` a second on average, whatever the server does."""
    rng = random.Random(1)
    moments = list(accumulate(rng.expovariate(1) for _ in range(count)))
    arrivals = [moment / moments[-1] * count / rate for moment in moments]  # Their mean rate is then exactly `rate`.
    return simulate(parts, help_desk(count), arrivals, **settings)


def closed_loop(parts: Any, users: int, count: int = 200, **settings: Any) -> list[Stream]:
    """Each user sends the next of the help desk's requests as soon as the last reply has ended."""
    return simulate(parts, help_desk(count), [0.0] * users, ask_again=True, **settings)


def simulate(
    parts: Any, requests: Iterable[Request], arrivals: Iterable[float], ask_again: bool = False, **settings: Any
) -> list[Stream]:
    """Send the requests, at these times, to an engine with these settings. Return the streams in order of arrival."""
    model = SimulatedModel()
    engine = Engine(model, parts, **settings)
    unsent, due = deque(requests), deque(arrivals)
    streams: dict[Request, Stream] = {}
    while engine.has_work or (unsent and due):
        if not engine.has_work:
            model.clock = max(model.clock, due[0])
        while unsent and due and due[0] <= model.clock:
            request = unsent.popleft()
            streams[request] = Stream(due.popleft())
            engine.add(request)

        engine.step()
        for request in model.latest_batch:
            if request.reply:
                streams[request].token_times.append(model.clock)
            if request.finish_reason and ask_again:
                due.append(model.clock)
    return list(streams.values())
