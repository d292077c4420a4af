"""From a batch of logits to one token for each request.

On a GPU, the sampler's ops queue up behind the forward pass, and the host waits only once, for the results.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from helpers.axes import Bool, Float, Int
from helpers.decoding.logprobs import Sample, logprob_columns, with_logprobs
from helpers.decoding.request import Request
from helpers.decoding.sampling_batch import SamplingBatch
from helpers.decoding.transfers import read_back, to_device
from helpers.errors import UsageError


class BadLogitsError(UsageError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The model's logits hold NaN or infinity; load it in bfloat16 or float32, "
            "or run `decodelab doctor MODEL` to find the layer at fault."
        )


class Sampler:
    """Each request has a random generator of its own, so that its samples don't depend on its neighbours."""

    def __init__(self) -> None:
        self._generators: WeakKeyDictionary[Request, torch.Generator] = WeakKeyDictionary()
        self._batches: dict[torch.device, SamplingBatch] = {}  # A draft model may be on another device.

    def sample(self, logits: Float[Tensor, "row vocab"], requests: Sequence[Request | None]) -> list[Sample | None]:
        """Choose each request's next token, which the caller then appends. Logits that are not finite give None.

        A row with no request is only checked, and gives None if it holds NaN.
        """
        batch = self._batch(requests, logits)
        scores = batch.process(_apply_masks(logits, requests))
        scores = self._add_noise(scores, batch)
        best_scores, tokens = scores.max(dim=-1)
        self._batches[logits.device] = batch.after(tokens)

        rows = zip(requests, *read_back(best_scores, tokens, *_logprobs(logits, tokens, requests)), strict=True)
        return [_as_sample(*row) for row in rows]

    def process_ahead(
        self, logits: Float[Tensor, "position vocab"], request: Request, guesses: Sequence[int]
    ) -> Float[Tensor, "position vocab"]:
        """Process one request's logits as if it had generated `guesses`. The last row follows the last guess."""
        batch = self._batch([request], logits)
        if request.token_mask:
            lengths = range(len(guesses) + 1)[-len(logits) :]
            allowed = [request.token_mask([*request.reply, *guesses[:length]]) for length in lengths]
            logits = _keep_allowed(logits, allowed)
        return batch.process_ahead(logits, guesses)

    def generator(self, request: Request, device: torch.device) -> torch.Generator:
        """The request's generator, which lives on the device that first asked for it."""
        if request not in self._generators:
            self._generators[request] = torch.Generator(device).manual_seed(request.seed)
        return self._generators[request]

    def forget(self, request: Request) -> None:
        self._generators.pop(request, None)

    def forget_batches(self) -> None:
        self._batches.clear()

    def _batch(self, requests: Sequence[Request | None], logits: Tensor) -> SamplingBatch:
        batch = self._batches.get(logits.device)
        if batch is None or not batch.is_current(requests):
            batch = self._batches[logits.device] = SamplingBatch.build(requests, logits, previous=batch)
        return batch

    def _add_noise(self, scores: Float[Tensor, "row vocab"], batch: SamplingBatch) -> Float[Tensor, "row vocab"]:
        sampled = [request for request in batch.requests if request and not request.sampling.greedy]
        if not sampled:
            return scores
        generators = [self.generator(request, scores.device) for request in sampled]
        noise = gumbel_noise(generators, scores.shape[1])
        return scores.index_add(0, batch.sampled_rows, noise.to(scores))


def gumbel_noise(generators: Sequence[torch.Generator], vocab_size: int) -> Float[Tensor, "generator vocab"]:
    """Make noise such that the argmax of logits plus noise is a sample from the softmax of the logits.

    Rounding in the logits then matters only when the two best scores nearly tie. Walking the cumulative
    distribution is far more fragile, since every token before the chosen one adds its error.
    """
    uniforms = torch.stack([torch.rand(vocab_size, generator=each, device=each.device) for each in generators])
    exponentials = -uniforms.clamp(min=1e-20).log()
    return -exponentials.log()


def _apply_masks(logits: Float[Tensor, "row vocab"], requests: Sequence[Request | None]) -> Float[Tensor, "row vocab"]:
    """A mask that fails leaves its error with its request, and allows no token, so that the row gives no sample."""
    if not any(request and request.token_mask for request in requests):
        return logits
    everything = torch.ones(logits.shape[1], dtype=torch.bool, device="cpu")
    allowed = [everything] * len(requests)
    for row, request in enumerate(requests):
        if request and request.token_mask:
            try:
                allowed[row] = request.token_mask(request.reply)
            except Exception as error:
                request.error, allowed[row] = error, ~everything
    return _keep_allowed(logits, allowed)


def _keep_allowed(
    logits: Float[Tensor, "row vocab"], allowed: list[Bool[Tensor, " vocab"]]
) -> Float[Tensor, "row vocab"]:
    return torch.where(to_device(torch.stack(allowed), logits.device), logits, -math.inf)


def _logprobs(
    logits: Float[Tensor, "row vocab"], tokens: Int[Tensor, " row"], requests: Sequence[Request | None]
) -> list[Tensor]:
    """If any request asks for them: the chosen tokens' logprobs, and the best tokens' ids and logprobs."""
    counts = [request.num_logprobs for request in requests if request and request.num_logprobs is not None]
    return logprob_columns(logits, tokens, max(counts)) if counts else []


def _as_sample(request: Request | None, score: float, token: int, *logprobs: Any) -> Sample | None:
    if math.isnan(score) or (request and math.isinf(score)):
        return None
    if request is None or request.num_logprobs is None:
        return Sample(token)
    return with_logprobs(request.num_logprobs, token, *logprobs)
