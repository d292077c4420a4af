"""From a batch of logits to one token for each request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from helpers.axes import Bool, Float
from helpers.decoding.request import Request
from helpers.decoding.sampling import process_logits
from helpers.errors import UsageError


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    """From the model's own distribution, before penalties, temperature and masks. None unless the request asked."""
    top: dict[int, float] | None = None
    """The logprobs of the best tokens, by id."""


class BadLogitsError(UsageError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The model's logits hold NaN or infinity; load it in bfloat16 or float32, "
            "or run `decodelab doctor MODEL` to find the layer at fault."
        )


@dataclass
class _History:
    """Which tokens a request has used. It is updated as the request grows, so a step costs the same at any length."""

    seen: Bool[Tensor, " vocab"]
    num_tokens: int = 0


class Sampler:
    """Each request has a random generator of its own, so that its samples don't depend on its neighbours."""

    def __init__(self) -> None:
        self._generators: WeakKeyDictionary[Request, torch.Generator] = WeakKeyDictionary()
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def sample(self, logits: Float[Tensor, "request vocab"], requests: Sequence[Request]) -> list[Sample | None]:
        """Choose each request's next token. A request whose logits are not finite gets None."""
        scores = _apply_masks(logits, requests)
        seen = None
        if any(request.sampling.repetition_penalty for request in requests):
            seen = torch.stack([self._seen(request, logits) for request in requests])
        scores = process_logits(scores, [request.sampling for request in requests], seen)
        scores = self._add_noise(scores, requests)
        return _with_logprobs(best_tokens(scores), logits, requests)

    def process_ahead(
        self, logits: Float[Tensor, "position vocab"], request: Request, guesses: Sequence[int]
    ) -> Float[Tensor, "position vocab"]:
        """Process one request's logits as if it had generated `guesses`. The last row follows the last guess."""
        seen = None
        if request.sampling.repetition_penalty:
            seen = self._seen(request, logits).repeat(len(guesses) + 1, 1)
            for index, token in enumerate(guesses):
                seen[index + 1 :, token] = True
            seen = seen[-len(logits) :]
        return process_logits(logits, [request.sampling] * len(logits), seen)

    def generator(self, request: Request, device: torch.device) -> torch.Generator:
        """The request's generator, which lives on the device that first asked for it."""
        if request not in self._generators:
            self._generators[request] = torch.Generator(device).manual_seed(request.seed)
        return self._generators[request]

    def forget(self, request: Request) -> None:
        self._generators.pop(request, None)
        self._histories.pop(request, None)

    def _seen(self, request: Request, logits: Tensor) -> Bool[Tensor, " vocab"]:
        if request not in self._histories:
            self._histories[request] = _History(logits.new_zeros(logits.shape[-1], dtype=torch.bool))
        history = self._histories[request]
        history.seen[request.tokens[history.num_tokens :]] = True
        history.num_tokens = len(request.tokens)
        return history.seen.to(logits.device)  # A draft model may be on another device.

    def _add_noise(self, scores: Float[Tensor, "request vocab"], requests: Sequence[Request]) -> Tensor:
        rows = [row for row, request in enumerate(requests) if not request.sampling.greedy]
        if not rows:
            return scores
        generators = [self.generator(requests[row], scores.device) for row in rows]
        noise = gumbel_noise(generators, scores.shape[1])
        return scores.index_add(0, torch.tensor(rows, device=scores.device), noise.to(scores))


def gumbel_noise(generators: Sequence[torch.Generator], vocab_size: int) -> Float[Tensor, "generator vocab"]:
    """Make noise such that the argmax of logits plus noise is a sample from the softmax of the logits.

    Rounding in the logits then matters only when the two best scores nearly tie. Walking the cumulative
    distribution is far more fragile, since every token before the chosen one adds its error.
    """
    uniforms = torch.stack([torch.rand(vocab_size, generator=each, device=each.device) for each in generators])
    exponentials = -uniforms.clamp(min=1e-20).log()
    return -exponentials.log()


def best_tokens(scores: Float[Tensor, "batch vocab"]) -> list[int | None]:
    """Take each row's argmax, or None where the best score is not finite. This waits for the device only once."""
    best, tokens = scores.max(dim=-1)
    return [None if token < 0 else token for token in tokens.where(best.isfinite(), -1).tolist()]


def _apply_masks(logits: Float[Tensor, "request vocab"], requests: Sequence[Request]) -> Tensor:
    if not any(request.token_mask for request in requests):
        return logits
    everything = torch.ones(logits.shape[1], dtype=torch.bool)
    allowed = torch.stack([request.token_mask() if request.token_mask else everything for request in requests])
    return logits.masked_fill(~allowed.to(logits.device), -math.inf)


def _with_logprobs(
    tokens: Sequence[int | None], logits: Float[Tensor, "request vocab"], requests: Sequence[Request]
) -> list[Sample | None]:
    samples = [None if token is None else Sample(token) for token in tokens]
    counts = [request.num_logprobs for request in requests if request.num_logprobs is not None]
    if not counts:
        return samples

    logprobs = logits.log_softmax(dim=-1)
    chosen_ids = torch.tensor([[token or 0] for token in tokens], device=logits.device)
    chosen = logprobs.gather(1, chosen_ids)[:, 0].tolist()
    best = logprobs.topk(min(max(counts), logits.shape[1]), dim=-1)
    best_ids, best_logprobs = best.indices.tolist(), best.values.tolist()
    for row, (token, request) in enumerate(zip(tokens, requests, strict=True)):
        if token is not None and request.num_logprobs is not None:
            top = zip(best_ids[row][: request.num_logprobs], best_logprobs[row], strict=False)
            samples[row] = Sample(token, chosen[row], dict(top))
    return samples
