"""The logprobs of tokens that are already known. One pass scores many tokens, since none has to be chosen first."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from helpers.axes import Float
from helpers.decoding.backend import Backend, KVCache
from helpers.decoding.sampler import BadLogitsError
from helpers.decoding.transfers import read_back, send

MAX_LOGITS = 256
"""The most positions whose logits exist at once. With 128,000 tokens in the vocabulary, they take 131 MB."""
MAX_GROUP_TOKENS = 8192
"""The most tokens that a group's sequences hold together, because a static batch copies the context for each one."""
MAIN_SEQUENCE = 0
PAD_ID = 0  # The logits at padding are never read, so any id will do.


class Forced(NamedTuple):
    logprob: float
    is_best: bool


class TeacherForcing:
    """Keeps the context in one sequence of a cache, so that every continuation can start from it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cache: KVCache = backend.new_cache()

    def score(self, context: list[int], continuations: list[list[int]]) -> list[list[Forced]]:
        """Score each token of each continuation, given `context` and the continuation's earlier tokens."""
        if len(continuations) == 1:
            return [self._score_alone(context, continuations[0])]

        # The context's last logits score the first token of every continuation. A label of one token needs no more.
        logits = self._feed(context, num_logits=1)
        first_tokens = [tokens[0] for tokens in continuations]
        results = [[first] for first in _read(logits, [0] * len(continuations), first_tokens)]

        for group in self._groups(len(context), [len(tokens) for tokens in continuations]):
            members = [continuations[index] for index in group]
            if len(members) == 1:
                rests = [self._score_alone(context + members[0][:1], members[0][1:])]
            else:
                rests = self._score_together(context, members)
            for index, rest in zip(group, rests, strict=True):
                results[index] += rest
        return results

    def close(self, keep_prefix: bool) -> None:
        self._cache.free(MAIN_SEQUENCE, keep_prefix)

    def _feed(self, tokens: list[int], num_logits: int) -> Float[Tensor, "position vocab"]:
        """Make the main sequence hold `tokens`, and return the logits of the last few."""
        reusable = tokens[: len(tokens) - num_logits + 1]  # `reuse_prefix` always leaves the last token to be fed.
        num_cached = self._cache.reuse_prefix(MAIN_SEQUENCE, reusable)
        return self._backend.forward(self._cache, {MAIN_SEQUENCE: tokens[num_cached:]}, last=num_logits)[0]

    def _score_alone(self, context: list[int], targets: list[int]) -> list[Forced]:
        tokens = context + targets
        results = []
        for start, end in cut_into_passes(len(context), len(tokens), self._backend.short_context):
            # The logits at a position score the token after it, so the chunk's own last token is not fed.
            logits = self._feed(tokens[: end - 1], num_logits=end - start)
            results += _read(logits, range(end - start), tokens[start:end])
        return results

    def _score_together(self, context: list[int], members: list[list[int]]) -> list[list[Forced]]:
        """Score all but the first token of each member in one pass. Padding on the right changes no earlier logit."""
        width = max(map(len, members)) - 1
        feeds = {}
        for sequence, tokens in enumerate(members, start=MAIN_SEQUENCE + 1):
            num_cached = self._cache.fork(MAIN_SEQUENCE, sequence)
            padding = [PAD_ID] * (width + 1 - len(tokens))
            feeds[sequence] = context[num_cached:] + tokens[:-1] + padding
        logits = self._backend.forward(self._cache, feeds, last=width)
        keep_prefix = not logits.isnan().any()
        for sequence in feeds:
            self._cache.free(sequence, keep_prefix)
        return [_read(row, range(len(ids) - 1), ids[1:]) for row, ids in zip(logits, members, strict=True)]

    def _groups(self, context_length: int, lengths: list[int]) -> list[list[int]]:
        """Choose which continuations share a pass, by index. Shortest first, so the last of a group sets its width."""
        groups: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            length = lengths[index]
            if length == 1:
                continue
            end = context_length + length
            capacity = min(MAX_LOGITS // length, MAX_GROUP_TOKENS // end)
            needs_one_pass = len(list(cut_into_passes(context_length + 1, end, self._backend.short_context))) == 1
            if groups and len(groups[-1]) < capacity and needs_one_pass:
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups


def cut_into_passes(start: int, end: int, short_context: int | None) -> Iterator[tuple[int, int]]:
    """Cut the targets from `start` to `end`. One cut is where LongRoPE changes its frequencies, as in decoding."""
    while start < end:
        chunk_end = min(start + MAX_LOGITS, end)
        if short_context and start <= short_context:
            chunk_end = min(chunk_end, short_context + 1)
        yield start, chunk_end
        start = chunk_end


def _read(logits: Float[Tensor, "position vocab"], positions: Sequence[int], targets: Sequence[int]) -> list[Forced]:
    """Score each target with the logits at its position."""
    rows, ids = (values.long() for values in send(positions, targets, device=logits.device))
    logprobs = logits.log_softmax(dim=-1)[rows, ids]
    is_best = logits.argmax(dim=-1)[rows] == ids
    results = [Forced(*result) for result in zip(*read_back(logprobs, is_best), strict=True)]
    if any(math.isnan(result.logprob) for result in results):
        raise BadLogitsError
    return results
