"""Teacher forcing inside the engine: a request's prompt is scored while it is prefilled."""

import math

from helpers.decoding.backend import Backend, Cache
from helpers.decoding.logprobs import describe
from helpers.decoding.request import Request
from helpers.decoding.sampler import BadLogitsError
from helpers.decoding.teacher_forcing import cut_into_passes


def score_prompt(backend: Backend[Cache], cache: Cache, request: Request, budget: int) -> int:
    """Feed up to `budget` tokens of the prompt, extend `prompt_logprobs`, and return the unused budget.

    These passes are the request's own, because the engine's pass has logits for only one position of each sequence.
    The last token of the prompt is left for the engine's pass, since its logits choose the first token of the reply.
    """
    prompt = request.prompt
    while budget and request.is_scoring:
        start, end = next(cut_into_passes(1 + len(request.prompt_logprobs), len(prompt), backend.short_context))
        feed = prompt[request.num_cached : min(end - 1, request.num_cached + budget)]
        request.num_cached += len(feed)
        budget -= len(feed)

        # After a preemption, a feed may hold only tokens that have been scored. It then has no targets.
        targets = prompt[start : request.num_cached + 1]
        logits = backend.forward(cache, {request.sequence: feed}, last=max(len(targets), 1))[0]
        samples = describe(logits, targets, request.num_prompt_logprobs)
        if any(math.isnan(sample.logprob or 0) for sample in samples):
            request.error = BadLogitsError()
            return 0
        request.prompt_logprobs += samples

        if request.num_cached == backend.short_context:  # With one more token, LongRoPE makes the cached keys stale.
            request.num_cached = cache.reuse_prefix(request.sequence, prompt[: request.num_cached + 1])
    return budget
