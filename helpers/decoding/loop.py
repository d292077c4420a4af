"""The one loop: admit, forward, sample, retire. Batches, streams, chats and drafts are all written on top of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from helpers.backends import Backend
from helpers.decoding.request import Request
from helpers.decoding.sampling import best_tokens
from helpers.decoding.scheduler import Scheduler
from helpers.decoding.speculative import speculate

DEFAULT_BATCH_SIZE = 32


def decode(
    backend: Backend, requests: Iterable[Request], batch_size: int | None = None, kept_cache: Any = None
) -> Iterator[tuple[Request, int]]:
    """Yield each token as it is chosen, the end token included. To end a request early, set its `finish_reason`.

    A lone request's row, which is 0, is left in `kept_cache` for the caller to reuse.
    """
    cache = backend.new_cache() if kept_cache is None else kept_cache
    scheduler = Scheduler(backend, cache, requests, batch_size or DEFAULT_BATCH_SIZE)
    while running := scheduler.schedule():
        for request, tokens in zip(running.values(), step(backend, cache, running), strict=True):
            for token in tokens:
                request.accept(token)
                yield request, token
                if request.finish_reason:
                    break


def step(backend: Backend, cache: Any, running: dict[int, Request]) -> list[list[int]]:
    """Run one forward pass, and return each row's new tokens: one, or several if its draft was good."""
    (row, first), *_ = running.items()
    if first.drafter:
        return [speculate(backend, cache, row, first, first.drafter)]
    feeds = {row: request.tokens[request.cached :] for row, request in running.items()}
    logits = backend.forward(cache, feeds)[:, -1]
    for row, request in running.items():
        request.cached += len(feeds[row])
    scores = torch.stack([request.scores(own) for request, own in zip(running.values(), logits, strict=True)])
    return [[token] for token in best_tokens(scores)]
