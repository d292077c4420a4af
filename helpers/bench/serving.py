"""Servers under the same load of streaming clients, and the same requests in `generate`, for the cost of HTTP."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy

from helpers.bench.contenders import BASELINE, quant_of
from helpers.bench.http_client import send_all
from helpers.bench.prompts import queue
from helpers.bench.server_commands import NUM_CLIENTS, Launch, launches
from helpers.bench.server_process import Server, running
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, best_setting, in_turn, progress
from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.loading.checkpoint import Checkpoint

DEFAULT = [BASELINE, "llama.cpp F16", "fast", "fast w8", "llama.cpp Q8_0", "fast w8a8"]
"""In the order of their turns, so that each contender runs near its peer."""
NUM_REQUESTS = 32
IN_GENERATE = ", in generate"


class Turn(NamedTuple):
    speed: float
    tokens: int
    first_token_p95: float = 0.0
    cached_tokens: int = 0


Requests = tuple[list[str], list[int]]
"""The prompts, and the length of each reply."""
Contender = Callable[[Requests], Turn]
Key = tuple[str, str]
"""The name of a contender, and its setting."""


def measure(subject: Subject, names: Sequence[str]) -> Iterator[Figure]:
    subject = subject.on_disk()
    tokenizer = Checkpoint.find(subject.model).load_tokenizer()
    count = subject.scaled(NUM_REQUESTS)
    # Every round has the same lengths. Its prompts start one token later than the last round's, so no prefix recurs.
    rounds = [queue(tokenizer, count, subject.scaled, offset) for offset in range(1, subject.repeats + 1)]
    warm_up = queue(tokenizer, min(count, NUM_CLIENTS), lambda length: length // 8)
    trials = {}
    with ExitStack() as servers:
        for name in dict.fromkeys(names):
            progress(f"{name}: starting")
            try:
                for key, contender in _start(name, subject, tokenizer, servers):
                    contender(warm_up)
                    trials[key] = partial(next, map(contender, rounds))
            except UsageError as error:
                progress(f"  left out: {error}")
        if not trials:
            raise UsageError("No contender can take part in serve; add --contender fast, or leave --contender out.")
        # transformers runs once, because its turn is several times as long as another's.
        slow = {key: trials.pop(key) for key in list(trials) if key[0].startswith(BASELINE)}
        turns = in_turn(slow, repeats=1) | in_turn(trials, subject.repeats)
    yield from _figures(turns, f"{count} requests from {min(count, NUM_CLIENTS)} clients")


def _start(name: str, subject: Subject, tokenizer: Any, servers: ExitStack) -> Iterator[tuple[Key, Contender]]:
    for setting, launch in launches(name, subject).items():
        server = servers.enter_context(running(launch.command))
        yield (name, setting), partial(_serve, server, launch, tokenizer)
    if name.startswith("fast"):
        yield (name + IN_GENERATE, ""), partial(_generate, subject.load(fast=True, quant=quant_of(name)))


def _serve(server: Server, launch: Launch, tokenizer: Any, requests: Requests) -> Turn:
    """A server is suspended between its turns, so that it takes no time from another."""
    texts, limits = requests
    prompts = tokenizer(texts)["input_ids"] if launch.takes_ids else texts
    bodies = [{"prompt": p, "max_tokens": n, **launch.fields} for p, n in zip(prompts, limits, strict=True)]
    server.resume()
    start = time.perf_counter()
    replies = send_all(server.port, bodies, NUM_CLIENTS)
    taken = time.perf_counter() - start
    server.suspend()
    waits, tokens, cached_tokens = zip(*replies, strict=True)
    return Turn(sum(tokens) / taken, sum(tokens), float(numpy.percentile(waits, 95)), sum(cached_tokens))


def _generate(lm: LanguageModel, requests: Requests) -> Turn:
    prompts, limits = requests
    start = time.perf_counter()
    completions = lm.generate(prompts, limits, batch_size=NUM_CLIENTS)
    taken = time.perf_counter() - start
    tokens = sum(len(completion.token_ids) for completion in completions)
    return Turn(tokens / taken, tokens, cached_tokens=sum(completion.cached_tokens for completion in completions))


def _figures(turns: dict[Key, list[Turn]], title: str) -> Iterator[Figure]:
    speeds = {key: [turn.speed for turn in taken] for key, taken in turns.items()}
    for name in dict.fromkeys(name for name, _ in turns):
        setting, _ = best_setting(speeds, name)
        speed, tokens, first_token_p95, cached_tokens = zip(*turns[name, setting], strict=True)
        if name.endswith(IN_GENERATE):
            yield Figure(name, title, "tok/s", speed, name.removesuffix(IN_GENERATE))
        else:
            yield Figure(name, title, "tok/s", speed, BASELINE, ops=setting or None)
            yield Figure(name, "first token, 95th percentile", "s", first_token_p95, BASELINE)
        yield Figure(name, "tokens made", "tokens", tokens)
        yield Figure(name, "prompt tokens from a prefix cache", "tokens", cached_tokens)
