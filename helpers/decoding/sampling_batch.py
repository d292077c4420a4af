"""What the sampler keeps on the device for as long as the same requests run together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Bool, Float, Int
from helpers.decoding.request import Request
from helpers.decoding.sampling import Sampling
from helpers.decoding.transfers import send

GREEDY = Sampling()
BLANK_ROW = 0


@dataclass(frozen=True)
class SamplingBatch:
    requests: list[Request | None]
    """The request of each row of logits. A row with no request is treated as greedy."""
    samplings: list[Sampling]
    settings: Float[Tensor, "batch setting"]
    sampled_rows: Int[Tensor, " sampled"]
    """The rows that are not greedy."""
    seen: Bool[Tensor, "batch vocab"] | None
    """The tokens that each row has used. It is None if no row has a repetition penalty."""
    num_seen: list[int]
    """For each row, how many of its request's tokens are marked in `seen`."""

    @classmethod
    def build(cls, requests: Sequence[Request | None], logits: Tensor, previous: Self | None) -> Self:
        """Make one copy to the device of `logits`. The tokens that `previous` has seen are not sent again."""
        vocab_size = logits.shape[-1]
        samplings = [request.sampling if request else GREEDY for request in requests]
        numbers = [number for sampling in samplings for number in sampling.as_numbers(vocab_size)]
        sampled = [row for row, sampling in enumerate(samplings) if not sampling.greedy]
        settings, sampled_rows, *changes = send(numbers, sampled, *_changes(requests, previous), device=logits.device)

        num_seen = [_num_penalized(request) for request in requests]
        seen = None
        if any(num_seen):
            sources, rows, tokens = (each.long() for each in changes)
            if previous and previous.seen is not None:
                seen = F.pad(previous.seen, (0, 0, 1, 0)).index_select(0, sources)  # The padding is BLANK_ROW.
            else:
                seen = logits.new_zeros(len(requests), vocab_size, dtype=torch.bool)
            # `seen[rows, tokens] = True` would copy the value True to the device, and wait.
            seen.view(-1).index_fill_(0, rows * vocab_size + tokens, True)
        return cls(list(requests), samplings, settings.view(len(requests), -1), sampled_rows.long(), seen, num_seen)

    def is_current(self, requests: Sequence[Request | None]) -> bool:
        return self.requests == list(requests) and self.num_seen == [_num_penalized(each) for each in requests]

    def after(self, tokens: Int[Tensor, " batch"]) -> Self:
        """The batch once each request has appended its new token. The tokens never have to leave the device."""
        if self.seen is None:
            return self
        num_seen = [count + 1 if count else 0 for count in self.num_seen]
        return replace(self, seen=self.seen.scatter(1, tokens[:, None], True), num_seen=num_seen)


def _num_penalized(request: Request | None) -> int:
    return len(request.tokens) if request and request.sampling.repetition_penalty else 0


def _changes(
    requests: Sequence[Request | None], previous: SamplingBatch | None
) -> tuple[list[int], list[int], list[int]]:
    """How to make the new `seen`: the old row that each row starts from, and the rows and tokens still to mark."""
    known = {}
    if previous:
        for source, (request, count) in enumerate(zip(previous.requests, previous.num_seen, strict=True), start=1):
            if 0 < count <= _num_penalized(request):  # After Ctrl-C, a row may hold a token that was never appended.
                known[request] = source, count

    sources, rows, tokens = [], [], []
    for row, request in enumerate(requests):
        source, count = known.get(request, (BLANK_ROW, 0))
        sources.append(source)
        if request and request.sampling.repetition_penalty:
            unmarked = request.tokens[count:]
            rows += [row] * len(unmarked)
            tokens += unmarked
    return sources, rows, tokens
