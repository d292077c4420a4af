"""Lesson 13's exercises: what an answer is run on, and how it is observed."""

import random
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.backends.hf.backend import TransformersBackend
from helpers.course.cached_model import CachedModel
from helpers.course.checking import Case, Exercise, require, require_tensor, strictly, unwatched
from helpers.course.checks import props
from helpers.course.checks.speculative_decoding import mistakes
from helpers.course.checks.speculative_decoding.reference import (
    acceptance_probability,
    generate_with_drafts,
    leftover,
    prompt_lookup,
    speculate,
    verify_greedy,
    verify_sampled,
)

BACKEND = TransformersBackend(props.model("llama"))


# prompt_lookup

PROMPT_LOOKUP = Exercise(
    reference=prompt_lookup,
    examples=[
        ([9, 1, 2, 3, 4, 5, 1, 2], 2, 2),
        ([1, 2, 3, 1, 2, 4, 1, 2], 2, 1),
        ([1, 2, 3, 9, 2], 2, 3),
        ([1, 2, 3, 1, 2], 2, 5),
        ([7, 7, 7], 2, 3),
        ([1, 2], 3, 3),
    ],
    draw=lambda rng: (rng.choices([1, 2, 3], k=rng.randint(1, 14)), rng.randint(1, 3), rng.randint(1, 4)),
    draws=60,
    mistakes=mistakes.for_prompt_lookup,
)


# verify_greedy


def _spoiled(rng: random.Random, tokens: list[int]) -> list[int]:
    return [token if rng.random() < 0.7 else (token + 1) % props.VOCAB for token in tokens]


def _draw_verdict(rng: random.Random) -> Case:
    best = props.token_ids(rng, 1, 6)
    return _spoiled(rng, best[:-1]), best


VERIFY_GREEDY = Exercise(
    reference=verify_greedy,
    examples=[([5, 6], [5, 9, 7]), ([5, 6], [5, 6, 7]), ([5, 6], [9, 6, 7]), ([5, 6, 7], [5, 9, 7, 8]), ([], [5])],
    draw=_draw_verdict,
    draws=40,
    mistakes=mistakes.for_verify_greedy,
)


# speculate


def _continuation(tokens: list[int], count: int) -> list[int] | None:
    """The tiny model's greedy tokens, or None if a choice among them is close enough for rounding to change it."""
    model, said = CachedModel(BACKEND), list[int]()
    for _ in range(count):
        scores, leaders = model.feed(said[-1:] or tokens)[0].topk(2)
        if scores[0] - scores[1] < 1e-2:
            return None
        said.append(int(leaders[0]))
    return said


def _draw_text(rng: random.Random, count: int) -> tuple[list[int], list[int]]:
    while True:
        tokens = props.token_ids(rng, 1, 6)
        if said := _continuation(tokens, count):
            return tokens, said


def _draw_pass(rng: random.Random) -> Case:
    tokens, said = _draw_text(rng, rng.randint(1, 5))
    return rng.choice([0, len(tokens) - 1, rng.randrange(len(tokens))]), tokens, _spoiled(rng, said[:-1])


def _observe_pass(answer: Callable[..., Any], cached: int, tokens: list[int], draft: list[int]) -> dict[str, Any]:
    model = CachedModel(BACKEND)
    if cached:
        with unwatched():
            model.feed(tokens[:cached])
    model.fed.clear()
    with props.recording(BACKEND.model, most=25):
        result = answer(model, tokens, draft)
    return {"result": result, "ids fed in each pass": model.fed, "model.ids afterwards": model.ids}


_PROMPT = [3, 7]
_SAID = _continuation(_PROMPT, 10) or []


def _wrong_at(tokens: list[int], *places: int) -> list[int]:
    return [(token + (place in places)) % props.VOCAB for place, token in enumerate(tokens)]


SPECULATE = Exercise(
    reference=speculate,
    examples=[
        (1, _PROMPT, _wrong_at(_SAID[:2], 1)),
        (1, _PROMPT, _SAID[:2]),
        (1, _PROMPT, _wrong_at(_SAID[:3], 0)),
        (0, _PROMPT, _wrong_at(_SAID[:3], 1)),
        (1, _PROMPT, []),
    ],
    draw=_draw_pass,
    run=_observe_pass,
    shown=lambda cached, tokens, draft: {"model.ids at first": tokens[:cached], "tokens": tokens, "draft": draft},
    mistakes=mistakes.for_speculate,
    uses=["verify_greedy"],
)


# generate_with_drafts


class _Script:
    """A drafter that has a guess ready for each token of the reply, and offers the next three."""

    def __init__(self, prompt: list[int], guesses: list[int]) -> None:
        self.prompt, self.guesses = list(prompt), guesses

    def __call__(self, tokens: list[int]) -> list[int]:
        start = len(self.prompt)
        require(list(tokens[:start]) == self.prompt, f"`propose` needs the prompt plus the reply, and got {tokens}.")
        return self.guesses[len(tokens) - start :][:3]


def _observe_reply(
    answer: Callable[..., Any], prompt: list[int], limit: int, stop_ids: set[int], guesses: list[int]
) -> dict[str, Any]:
    model = CachedModel(BACKEND)
    with props.recording(BACKEND.model, most=25):
        result = answer(model, prompt, limit, stop_ids, _Script(prompt, guesses))
    return {"result": result, "forward passes": len(model.fed)}


def _show_reply(prompt: list[int], limit: int, stop_ids: set[int], guesses: list[int]) -> dict[str, Any]:
    texts = {"(the model would say)": _continuation(prompt, len(guesses)), "(propose guesses, 3 at a time)": guesses}
    return {"prompt": prompt, "max_new_tokens": limit, "stop_ids": stop_ids, **texts}


def _draw_reply(rng: random.Random) -> Case:
    limit = rng.randint(1, 6)
    prompt, said = _draw_text(rng, limit + 3)
    return prompt, limit, set(rng.sample(said, rng.choice([0, 0, 1, 2]))), _spoiled(rng, said)


GENERATE_WITH_DRAFTS = Exercise(
    reference=generate_with_drafts,
    examples=[
        (_PROMPT, 4, set(), _SAID[:6]),
        (_PROMPT, 2, set(), _SAID[:5]),
        (_PROMPT, 6, {_SAID[1]}, _SAID[:6]),
        (_PROMPT, 6, set(), _wrong_at(_SAID, 1)),
        (_PROMPT, 2, {_SAID[3]}, _SAID[:5]),
        (_PROMPT, 3, {_PROMPT[-1], _SAID[2]}, _wrong_at(_SAID[:6], 0, 1, 2)),
    ],
    draw=_draw_reply,
    draws=12,
    run=_observe_reply,
    shown=_show_reply,
    mistakes=mistakes.for_generate_with_drafts,
    uses=["speculate"],
)


# acceptance_probability


def _distribution(rng: random.Random, vocab: int) -> Float[Tensor, " vocab"]:
    """In twentieths, so that two probabilities are either equal or far apart. Some are 0."""
    return torch.bincount(torch.tensor(rng.choices(range(vocab), k=20)), minlength=vocab) / 20


def _draw_pair(rng: random.Random) -> tuple[Tensor, Tensor]:
    vocab = rng.randint(2, 7)
    return _distribution(rng, vocab), _distribution(rng, vocab)


def _drafted_token(rng: random.Random, drafted: Tensor) -> int:
    return rng.choices(range(len(drafted)), weights=drafted.tolist())[0]


def _draw_acceptance(rng: random.Random) -> Case:
    target, drafted = _draw_pair(rng)
    return target, drafted, _drafted_token(rng, drafted)


_TARGET, _DRAFTED = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
_CERTAIN = torch.tensor([0.0, 1.0, 0.0])

ACCEPTANCE_PROBABILITY = Exercise(
    reference=acceptance_probability,
    examples=[(_TARGET, _DRAFTED, 2), (_TARGET, _DRAFTED, 0), (_TARGET, _CERTAIN, 1), (_CERTAIN, _DRAFTED, 0)],
    draw=_draw_acceptance,
    draws=40,
    mistakes=mistakes.for_acceptance_probability,
)


# leftover


def _draw_leftover(rng: random.Random) -> Case:
    target, drafted = _draw_pair(rng)
    return target, target if rng.random() < 0.15 else drafted


_EVEN = torch.full([32], 1 / 32)
_NEARLY_EVEN = _EVEN + torch.tensor([1, -1] * 16) / 1024

LEFTOVER = Exercise(
    reference=leftover,
    examples=[(_TARGET, _DRAFTED), (_TARGET, _CERTAIN), (_DRAFTED, _TARGET), (_TARGET, _TARGET), (_EVEN, _NEARLY_EVEN)],
    draw=_draw_leftover,
    draws=40,
    mistakes=mistakes.for_leftover,
)


# verify_sampled


def _observe_sampling(
    answer: Callable[..., Any], draft: list[int], drafted: Tensor, target: Tensor, dice: list[float]
) -> dict[str, Any]:
    given: list[Tensor] = []

    def draw(probs: Tensor) -> int:
        given.append(require_tensor(probs, target.shape[1:], "The argument of `draw`"))
        return int((probs >= probs.max() - 1e-3).nonzero()[0])

    result = answer(draft, drafted, target, dice, draw)
    require(given, "Your function never called `draw`. The last settled token of every pass must be drawn.")
    return {"result": result, "arguments of draw": torch.stack(given)}


def _draw_sampling(rng: random.Random) -> Case:
    length, vocab = rng.randint(0, 4), rng.randint(2, 5)
    target, drafted = (torch.stack([_distribution(rng, vocab) for _ in range(length + 1)]) for _ in range(2))
    draft = [_drafted_token(rng, row) for row in drafted[:length]]
    chances = map(acceptance_probability, target, drafted, draft)
    dice = [rng.choice([n / 100 for n in range(100) if abs(n / 100 - chance) > 1e-3]) for chance in chances]
    return draft, drafted[:length], target, dice


_TWO_DRAFTED = torch.stack([_DRAFTED, _DRAFTED.flip(0)])
_THREE_TARGETS = torch.tensor([[0.5, 0.3, 0.2], [0.3, 0.1, 0.6], [0.1, 0.8, 0.1]])

VERIFY_SAMPLED = Exercise(
    reference=verify_sampled,
    examples=[
        *(([2, 0], _TWO_DRAFTED, _THREE_TARGETS, dice) for dice in ([0.1, 0.4], [0.1, 0.9], [0.4, 0.1])),
        ([0], _DRAFTED[None], torch.stack([_CERTAIN, _TARGET]), [0.0]),
        ([], _TWO_DRAFTED[:0], _TARGET[None], []),
    ],
    draw=_draw_sampling,
    draws=40,
    run=_observe_sampling,
    note="In this check, `draw` always returns the likeliest token.",
    mistakes=mistakes.for_verify_sampled,
    uses=["acceptance_probability", "leftover"],
)

EXERCISES = strictly(
    PROMPT_LOOKUP,
    VERIFY_GREEDY,
    SPECULATE,
    GENERATE_WITH_DRAFTS,
    ACCEPTANCE_PROBABILITY,
    LEFTOVER,
    VERIFY_SAMPLED,
)
