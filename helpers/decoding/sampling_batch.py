"""What the sampler keeps on the device for as long as the same requests run together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Bool, Float, Int
from helpers.decoding.request import Request
from helpers.decoding.sampling import process_logits
from helpers.decoding.settings import Sampling
from helpers.decoding.transfers import send

GREEDY = Sampling()
BLANK_ROW = 0
Entries = list[float]
"""Values for some cells of a table, in one flat list: row, token, value, row, token, value, and so on."""


@dataclass(frozen=True)
class SamplingBatch:
    requests: list[Request | None]
    """The request of each row of logits. A row with no request is treated as greedy."""
    samplings: list[Sampling]
    settings: Float[Tensor, "batch setting"]
    sampled_rows: Int[Tensor, " sampled"]
    """The rows that are not greedy."""
    seen: Bool[Tensor, "batch vocab"] | None
    """The tokens of each row's prompt and reply. It is None if no row has a repetition penalty."""
    counts: Float[Tensor, "batch vocab"] | None
    """How often each token occurs in each row's reply. It is None if no row has a frequency or presence penalty."""
    bias: Float[Tensor, "batch vocab"] | None
    """It is None if no row has a logit bias."""
    num_seen: list[int]
    """For each row, how many of its request's tokens have been entered in `seen` and `counts`."""

    @classmethod
    def build(cls, requests: Sequence[Request | None], logits: Tensor, previous: Self | None) -> Self:
        """Make one copy to the device of `logits`. The tokens that `previous` has seen are not sent again."""
        shape = len(requests), logits.shape[-1]
        samplings = [request.sampling if request else GREEDY for request in requests]
        numbers = [number for sampling in samplings for number in sampling.as_numbers(shape[1])]
        sampled = [row for row, sampling in enumerate(samplings) if not sampling.greedy]
        old_rows, new_tokens = _changes(requests, previous)
        settings, sampled_rows, sources, history, biases = send(
            numbers, sampled, old_rows, new_tokens, _biases(samplings), device=logits.device
        )

        def carry_over(old: Tensor | None, dtype: torch.dtype) -> Tensor:
            if old is None:
                return logits.new_zeros(shape, dtype=dtype)
            return F.pad(old, (0, 0, 1, 0)).index_select(0, sources.long())  # The padding is BLANK_ROW.

        seen = counts = bias = None
        if any(sampling.repetition_penalty for sampling in samplings):
            seen = carry_over(previous.seen if previous else None, torch.bool)
            # `seen[rows, tokens] = True` would copy the value True to the device, and wait.
            seen.view(-1).index_fill_(0, _cells(history, shape[1]), True)
        if any(sampling.counts_tokens for sampling in samplings):
            counts = _add(carry_over(previous.counts if previous else None, torch.float32), history)
        if len(biases):
            bias = _add(logits.new_zeros(shape, dtype=torch.float32), biases)
        num_seen = [_num_penalized(request) for request in requests]
        settings = settings.view(len(requests), -1)
        return cls(list(requests), samplings, settings, sampled_rows.long(), seen, counts, bias, num_seen)

    def is_current(self, requests: Sequence[Request | None]) -> bool:
        return self.requests == list(requests) and self.num_seen == [_num_penalized(each) for each in requests]

    def process(self, logits: Float[Tensor, "batch vocab"]) -> Float[Tensor, "batch vocab"]:
        return process_logits(logits, self.samplings, self.seen, self.settings, self.counts, self.bias)

    def process_ahead(
        self, logits: Float[Tensor, "position vocab"], guesses: Sequence[int]
    ) -> Float[Tensor, "position vocab"]:
        """For a batch of one request: process logits whose last row follows the last of `guesses`."""
        seen, counts = (_with_guesses(table, guesses, len(logits)) for table in (self.seen, self.counts))
        settings = self.settings.expand(len(logits), -1)
        return process_logits(logits, self.samplings * len(logits), seen, settings, counts, self.bias)

    def after(self, tokens: Int[Tensor, " batch"]) -> Self:
        """The batch once each request has appended its new token. The tokens never have to leave the device."""
        if not any(self.num_seen):
            return self
        seen, counts, columns = self.seen, self.counts, tokens[:, None]
        if seen is not None:
            seen = seen.scatter(1, columns, True)
        if counts is not None:
            counts = counts.scatter_add(1, columns, counts.new_ones(columns.shape))
        num_seen = [count + 1 if count else 0 for count in self.num_seen]
        return replace(self, seen=seen, counts=counts, num_seen=num_seen)


def _num_penalized(request: Request | None) -> int:
    is_penalized = request and (request.sampling.repetition_penalty or request.sampling.counts_tokens)
    return len(request.tokens) if request and is_penalized else 0


def _changes(requests: Sequence[Request | None], previous: SamplingBatch | None) -> tuple[list[int], Entries]:
    """The old row that each row starts from, and the tokens still to enter. A token of the prompt counts as 0."""
    known = {}
    if previous:
        for source, (request, count) in enumerate(zip(previous.requests, previous.num_seen, strict=True), start=1):
            if 0 < count <= _num_penalized(request):  # After Ctrl-C, a row may hold a token that was never appended.
                known[request] = source, count

    sources, entries = [], []
    for row, request in enumerate(requests):
        source, count = known.get(request, (BLANK_ROW, 0))
        sources.append(source)
        if request and _num_penalized(request):
            for position, token in enumerate(request.tokens[count:], start=count):
                entries += [row, token, float(position >= len(request.prompt))]
    return sources, entries


def _biases(samplings: Sequence[Sampling]) -> Entries:
    entries = []
    for row, sampling in enumerate(samplings):
        for token, bias in (sampling.logit_bias or {}).items():
            entries += [row, token, bias]
    return entries


def _cells(entries: Tensor, vocab_size: int) -> Int[Tensor, " entry"]:
    """Find each entry's place in a flattened table."""
    rows, tokens, _ = entries.view(-1, 3).long().unbind(dim=1)
    return rows * vocab_size + tokens


def _add(table: Float[Tensor, "batch vocab"], entries: Tensor) -> Float[Tensor, "batch vocab"]:
    values = entries.view(-1, 3)[:, 2]
    return table.view(-1).index_add_(0, _cells(entries, table.shape[1]), values).view_as(table)


def _with_guesses(table: Tensor | None, guesses: Sequence[int], num_rows: int) -> Tensor | None:
    """Repeat a table's one row, with one more guess entered in each copy. Return the last `num_rows` copies."""
    if table is None:
        return None
    rows = table.repeat(len(guesses) + 1, 1)
    for index, token in enumerate(guesses):
        rows[index + 1 :, token].add_(True)  # This marks a token in `seen`, and adds 1 in `counts`.
    return rows[-num_rows:]
