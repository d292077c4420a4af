"""A token with its logprob, and with the logprobs of the best tokens in its place."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from helpers.axes import Float, Int
from helpers.decoding.transfers import read_back, send


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    """From the model's own distribution, before biases, penalties, temperature and masks. None unless asked for."""
    top: dict[int, float] | None = None
    """The logprobs of the best tokens, by id."""


def describe(logits: Float[Tensor, "position vocab"], tokens: Sequence[int], num_best: int | None) -> list[Sample]:
    """Make samples of known tokens, each from the logits at its position. A `num_best` of None gives no logprobs."""
    if num_best is None:
        return [Sample(token) for token in tokens]
    (ids,) = send(tokens, device=logits.device)
    columns = read_back(*logprob_columns(logits[: len(tokens)], ids.long(), num_best))
    return [with_logprobs(num_best, *row) for row in zip(tokens, *columns, strict=True)]


def logprob_columns(logits: Float[Tensor, "row vocab"], tokens: Int[Tensor, " row"], num_best: int) -> list[Tensor]:
    """The logprobs of `tokens`, the ids of the best tokens, and the logprobs of the best tokens."""
    logprobs = logits.log_softmax(dim=-1)
    top = logprobs.topk(min(num_best, logits.shape[1]), dim=-1)
    return [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]


def with_logprobs(
    num_best: int, token: int, logprob: float, top_ids: Sequence[int], top_logprobs: Sequence[float]
) -> Sample:
    """A batch may have listed more of the best tokens than one of its requests asked for."""
    return Sample(token, logprob, dict(zip(top_ids[:num_best], top_logprobs, strict=False)))
