"""Checking a guess at several tokens in one forward pass, which costs little more than a pass for one token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.decoding.backend import Backend, Cache
from helpers.decoding.request import Request
from helpers.decoding.sampler import BadLogitsError, Sampler, best_tokens, gumbel_noise

FIRST_DRAFT_LENGTH = 3
MAX_DRAFT_LENGTH = 15


class Draft(NamedTuple):
    """A guess at the next few tokens."""

    tokens: list[int]
    probs: Float[Tensor, "draft vocab"] | None = None
    """The distributions that the tokens were drawn from. None if they were chosen without sampling."""


class Drafter(Protocol):
    def propose(self, request: Request, max_length: int, sampler: Sampler) -> Draft: ...


class Speculator:
    """Speculative decoding for one request. The draft grows while it is right, and shrinks when it is wrong."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.draft_length = FIRST_DRAFT_LENGTH

    def step(self, backend: Backend[Cache], cache: Cache, request: Request, sampler: Sampler) -> list[int]:
        """Feed the request's uncached tokens and a draft, and return the tokens that this one pass has settled."""
        draft = self.drafter.propose(request, self._max_length(backend, request), sampler)
        feed = request.tokens[request.num_cached :] + draft.tokens
        logits = backend.forward(cache, {request.sequence: feed}, last=len(draft.tokens) + 1)[0]
        logits = sampler.process_ahead(logits, request, draft.tokens)

        if request.sampling.greedy:
            settled = verify_greedy(draft.tokens, choose_greedily(logits))
        else:
            generator = sampler.generator(request, logits.device)
            settled = verify_sampled(draft, logits.softmax(dim=-1).to(generator.device), generator)

        num_accepted = len(settled) - 1
        request.num_cached = cache.crop(request.sequence, len(request.tokens) + num_accepted)
        if num_accepted < len(draft.tokens):
            self.draft_length = num_accepted + 1
        elif draft.tokens:
            self.draft_length = min(2 * self.draft_length + 1, MAX_DRAFT_LENGTH)
        return settled

    def _max_length(self, backend: Backend, request: Request) -> int:
        room = request.max_new_tokens - request.num_generated - 1  # The pass adds one token of its own.
        if backend.short_context and len(request.tokens) <= backend.short_context:
            room = min(room, backend.short_context - len(request.tokens))  # One pass has one set of frequencies.
        return min(self.draft_length, room)


def verify_greedy(draft: Sequence[int], best: Sequence[int]) -> list[int]:
    """Return the tokens that one pass has settled: the draft for as long as it is right, and the model's next one.

    `best[i]` is the model's choice after the first `i` tokens of the draft, so there is one more than the draft has.
    """
    agreed = next((index for index, token in enumerate(draft) if token != best[index]), len(draft))
    return list(best[: agreed + 1])


def acceptance_probability(target: Float[Tensor, " vocab"], drafted: Float[Tensor, " vocab"], token: int) -> float:
    """Keep a drafted token always if the model likes it at least as much as the draft did, and else in proportion."""
    return min(1.0, float(target[token] / drafted[token]))


def leftover(target: Float[Tensor, " vocab"], drafted: Float[Tensor, " vocab"]) -> Float[Tensor, " vocab"]:
    """The distribution to draw from after a rejection: the probability that accepted drafts leave unserved."""
    unserved = (target - drafted).clamp(min=0)
    return unserved / unserved.sum() if unserved.any() else target  # Equal distributions differ only by rounding.


def verify_sampled(draft: Draft, targets: Float[Tensor, "draft+1 vocab"], generator: torch.Generator) -> list[int]:
    """Like `verify_greedy`, such that every token is a true sample of `targets`, whatever the draft."""
    if targets.isnan().any():
        raise BadLogitsError
    uniforms = torch.rand(len(draft.tokens), generator=generator, device=targets.device).tolist()
    for index, token in enumerate(draft.tokens):
        drafted = _one_hot(token, targets[index]) if draft.probs is None else draft.probs[index]
        if uniforms[index] >= acceptance_probability(targets[index], drafted, token):
            replacement = draw(leftover(targets[index], drafted), generator)
            return [*draft.tokens[:index], replacement]
    return [*draft.tokens, draw(targets[-1], generator)]


def draw(probs: Float[Tensor, " vocab"], generator: torch.Generator) -> int:
    scores = probs.log() + gumbel_noise([generator], len(probs))
    return choose_greedily(scores)[0]


def choose_greedily(scores: Float[Tensor, "position vocab"]) -> list[int]:
    tokens = [token for token in best_tokens(scores) if token is not None]
    if len(tokens) < len(scores):
        raise BadLogitsError
    return tokens


def _one_hot(token: int, like: Float[Tensor, " vocab"]) -> Float[Tensor, " vocab"]:
    return (torch.arange(len(like), device=like.device) == token).float()
