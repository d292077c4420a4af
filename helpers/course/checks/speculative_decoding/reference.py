"""Lesson 13's right answers."""

from collections.abc import Callable, Sequence

from jaxtyping import Float
from torch import Tensor

from helpers.course.cached_model import CachedModel
from helpers.decoding import speculative
from helpers.decoding.drafts import prompt_lookup
from helpers.decoding.speculative import leftover, verify_greedy

__all__ = [
    "acceptance_probability",
    "generate_with_drafts",
    "leftover",
    "prompt_lookup",
    "speculate",
    "verify_greedy",
    "verify_sampled",
]

Propose = Callable[[list[int]], list[int]]
Draw = Callable[[Tensor], int]


def speculate(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """Check `draft` in one pass, roll the cache back over what was wrong, and return the settled tokens."""
    settled = verified(model, tokens, draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


def verified(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    logits = model.feed(tokens[len(model.ids) :] + draft, last=len(draft) + 1)
    return verify_greedy(draft, logits.argmax(dim=-1).tolist())


def generate_with_drafts(
    model: CachedModel, prompt: list[int], max_new_tokens: int, stop_ids: set[int], propose: Propose
) -> list[int]:
    """Return the greedy reply, settling as many tokens a pass as the drafts allow."""
    return before_end(until_end(model, prompt, max_new_tokens, stop_ids, propose), stop_ids)[:max_new_tokens]


def until_end(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    reply: list[int] = []
    while len(reply) < limit and stop_ids.isdisjoint(reply):
        reply += speculate(model, prompt + reply, propose(prompt + reply))
    return reply


def before_end(reply: list[int], stop_ids: set[int]) -> list[int]:
    return next((reply[:index] for index, token in enumerate(reply) if token in stop_ids), reply)


def acceptance_probability(target: Float[Tensor, " vocab"], drafted: Float[Tensor, " vocab"], token: int) -> float:
    return float(speculative.acceptance_probability(target, drafted, token))


def verify_sampled(
    draft: list[int],
    drafted: Float[Tensor, "draft vocab"],
    target: Float[Tensor, "draft+1 vocab"],
    dice: Sequence[float],
    draw: Draw,
) -> list[int]:
    """The engine's rule, with its randomness passed in so that a check can load the dice."""
    for index, token in enumerate(draft):
        if dice[index] >= acceptance_probability(target[index], drafted[index], token):
            return [*draft[:index], draw(leftover(target[index], drafted[index]))]
    return [*draft, draw(target[-1])]
