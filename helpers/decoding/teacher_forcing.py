"""The logprobs of tokens that are already known. One pass scores many tokens, since none has to be chosen first."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.decoding.backend import Backend, KVCache
from helpers.decoding.sampler import BadLogitsError
from helpers.decoding.transfers import read_back, to_device

MAX_LOGITS = 256
"""The most positions whose logits exist at once. With 128,000 tokens in the vocabulary, they take 131 MB."""
SEQUENCE = 0


class Forced(NamedTuple):
    logprob: float
    is_best: bool


class TeacherForcing:
    """Scores texts in turn on one sequence of a cache. Each text computes only what differs from the one before."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cache: KVCache = backend.new_cache()
        self._context: list[int] = []
        self._logits_after_context: Float[Tensor, "1 vocab"] = torch.empty(0)

    def score(self, context: list[int], targets: list[int]) -> list[Forced]:
        """Score each of `targets`, given `context` and the targets before it."""
        tokens = context + targets
        results = []
        if context == self._context:  # So a label of one token needs no pass at all.
            results += _read(self._logits_after_context, targets[:1])

        for start, end in self._chunks(len(context) + len(results), len(tokens)):
            # The logits at a position score the token after it, so the chunk's own last token is not fed.
            num_cached = self._cache.reuse_prefix(SEQUENCE, tokens[:start])
            logits = self._backend.forward(self._cache, {SEQUENCE: tokens[num_cached : end - 1]}, last=end - start)[0]
            if start == len(context):
                self._context, self._logits_after_context = context, logits[:1].clone()
            results += _read(logits, tokens[start:end])
        return results

    def close(self, keep_prefix: bool) -> None:
        self._cache.free(SEQUENCE, keep_prefix)

    def _chunks(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Cut the targets into passes. One cut is where LongRoPE changes its frequencies, as it does in decoding."""
        while start < end:
            chunk_end = min(start + MAX_LOGITS, end)
            short_context = self._backend.short_context
            if short_context and start <= short_context:
                chunk_end = min(chunk_end, short_context + 1)
            yield start, chunk_end
            start = chunk_end


def _read(logits: Float[Tensor, "position vocab"], targets: Sequence[int]) -> list[Forced]:
    ids = to_device(torch.tensor(targets, device="cpu"), logits.device)
    logprobs = logits.log_softmax(dim=-1).gather(1, ids[:, None])[:, 0]
    is_best = logits.argmax(dim=-1) == ids
    results = [Forced(*result) for result in zip(*read_back(logprobs, is_best), strict=True)]
    if any(math.isnan(result.logprob) for result in results):
        raise BadLogitsError
    return results
