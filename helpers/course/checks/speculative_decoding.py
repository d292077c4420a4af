"""Lesson 13: speculative decoding."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.backends.hf import TransformersBackend
from helpers.course.cached_model import CachedModel
from helpers.course.checking import Case, Exercise, mistake, require, require_tensor, unwatched
from helpers.course.checks import props
from helpers.decoding.drafts import prompt_lookup
from helpers.decoding.speculative import acceptance_probability, leftover, verify_greedy

BACKEND = TransformersBackend(props.model("llama"))
Propose = Callable[[list[int]], list[int]]
Draw = Callable[[Tensor], int]


# prompt_lookup


def _match_ends(tokens: list[int], match_length: int) -> list[int]:
    return [
        end for end in range(match_length, len(tokens)) if tokens[end - match_length : end] == tokens[-match_length:]
    ]


@mistake("no draft ever found")
def _itself(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You never find a draft, so the model would be back to one token a pass. Does your search start at the ending
    itself, which always matches and has nothing after it? Or is its `range` empty, for lack of a step of -1?"""
    return []


@mistake("earliest match")
def _earliest(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You took the earliest match, and the exercise asks for the latest. In a chat that revises a text again and
    again, you would keep guessing from the oldest version."""
    return next((tokens[end : end + most] for end in _match_ends(tokens, match_length)), [])


@mistake("match included")
def _from_the_match(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your draft starts with the match, and should start after it. It would guess that the model repeats its last
    words, and nearly every draft would be rejected."""
    return next((tokens[end - match_length :][:most] for end in reversed(_match_ends(tokens, match_length))), [])


@mistake("only the last token compared")
def _one_token(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You match on the last token alone. Every "the" would bring a draft from wherever "the" last stood, and wrong
    drafts are not free."""
    return prompt_lookup(tokens, 1, most)


@mistake("a match at the start missed")
def _not_at_zero(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your search stops before index 0: `range` leaves out its end. A reply that quotes the prompt's opening words
    would get no draft for them."""
    return prompt_lookup(tokens[1:], match_length, most)


@mistake("most taken for an index")
def _most_as_stop(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your slice stops at index `most`, and should stop `most` tokens after it starts. Past a prompt's first few
    words, every draft would be empty."""
    return next((tokens[end:most] for end in reversed(_match_ends(tokens, match_length))), [])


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
    mistakes=[_itself, _earliest, _from_the_match, _one_token, _not_at_zero, _most_as_stop],
)


# verify_greedy


def _spoiled(rng: random.Random, tokens: list[int]) -> list[int]:
    return [token if rng.random() < 0.7 else (token + 1) % props.VOCAB for token in tokens]


def _draw_verdict(rng: random.Random) -> Case:
    best = props.token_ids(rng, 1, 6)
    return _spoiled(rng, best[:-1]), best


@mistake("the model's own token dropped")
def _accepted_only(draft: list[int], best: list[int]) -> list[int]:
    """You return only the accepted part of the draft. When its first token is wrong, the pass settles nothing, and
    the loop would try the same draft for ever."""
    return verify_greedy(draft, best)[:-1]


@mistake("no token after a perfect draft")
def _no_bonus(draft: list[int], best: list[int]) -> list[int]:
    """When the whole draft is right, the last entry of `best` is good too. Without it you waste a token at every such
    pass, and an empty draft would settle nothing."""
    return verify_greedy(draft, best)[: len(draft)]


@mistake("matches counted past a rejection")
def _all_matches(draft: list[int], best: list[int]) -> list[int]:
    """You counted every place where the two agree. After a wrong token, `best` continues a text that the model would
    never have written, so the reply would change."""
    return best[: sum(guess == token for guess, token in zip(draft, best, strict=False)) + 1]


@mistake("wrong token kept")
def _wrong_kept(draft: list[int], best: list[int]) -> list[int]:
    """At the first disagreement you keep the draft's token, and it is the model's that counts. Asked to mend a typo,
    the model would copy it from the prompt."""
    return (draft + best[-1:])[: len(verify_greedy(draft, best))]


@mistake("replacement from the end of best")
def _last_of_best(draft: list[int], best: list[int]) -> list[int]:
    """After a rejection you take the last entry of `best`, which follows the whole draft. The reply would skip words.
    Take the entry at the place of the disagreement."""
    return verify_greedy(draft, best)[:-1] + best[-1:]


VERIFY_GREEDY = Exercise(
    reference=verify_greedy,
    examples=[([5, 6], [5, 9, 7]), ([5, 6], [5, 6, 7]), ([5, 6], [9, 6, 7]), ([5, 6, 7], [5, 9, 7, 8]), ([], [5])],
    draw=_draw_verdict,
    draws=40,
    mistakes=[_accepted_only, _no_bonus, _all_matches, _wrong_kept, _last_of_best],
)


# speculate


def speculate(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """Check `draft` in one pass, roll the cache back over what was wrong, and return the settled tokens."""
    settled = _verified(model, tokens, draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


def _verified(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    logits = model.feed(tokens[len(model.ids) :] + draft, last=len(draft) + 1)
    return verify_greedy(draft, logits.argmax(dim=-1).tolist())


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


@mistake("no rollback")
def _no_rollback(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The rejected tokens are still in the cache. The model would go on from words that it never said, and the reply
    would drift into nonsense with no error."""
    return _verified(model, tokens, draft)


@mistake("one rejected token kept")
def _one_too_many(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You keep as many tokens as were settled. But the last of those was never fed: its place in the cache holds the
    draft's wrong token. The user would read one word, and the model remember another."""
    settled = _verified(model, tokens, draft)
    model.crop(len(tokens) + len(settled))
    return settled


@mistake("accepted tokens rolled back too")
def _all_rolled_back(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You crop the whole draft, though the accepted tokens' keys and values are good. The reply would be right, but
    each of them would be computed twice."""
    settled = _verified(model, tokens, draft)
    model.crop(len(tokens))
    return settled


@mistake("cached tokens fed again")
def _fed_again(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You feed all of `tokens`, on top of those that the cache holds. The model would read the text twice over."""
    logits = model.feed(tokens + draft, last=len(draft) + 1)
    settled = verify_greedy(draft, logits.argmax(dim=-1).tolist())
    model.crop(len(tokens) + len(settled) - 1)
    return settled


@mistake("a pass for each token")
def _one_by_one(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The tokens are right, but you check them a pass at a time. That is plain decoding, and no faster for the draft:
    feed all of it at once."""
    settled = speculate(model, tokens, [])
    while settled == draft[: len(settled)]:
        settled += speculate(model, tokens + settled, [])
    return settled


@mistake("only the newest token fed")
def _newest_only(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You take it that the cache lacks just one token. At the first pass it lacks them all, so the model would never
    read the prompt. Feed `tokens[len(model.ids) :]`."""
    settled = _verified(model, model.ids + tokens[-1:], draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


@mistake("crop given the number to remove")
def _crop_by_count(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """`crop` takes the number of tokens to keep, and you gave it the number that were rejected. Nearly the whole text
    would be computed again at every pass."""
    settled = _verified(model, tokens, draft)
    model.crop(len(draft) + 1 - len(settled))
    return settled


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
    mistakes=[_no_rollback, _one_too_many, _all_rolled_back, _fed_again, _one_by_one, _newest_only, _crop_by_count],
    uses=["verify_greedy"],
)


# generate_with_drafts


def generate_with_drafts(
    model: CachedModel, prompt: list[int], max_new_tokens: int, stop_ids: set[int], propose: Propose
) -> list[int]:
    """Return the greedy reply, settling as many tokens a pass as the drafts allow."""
    return _before_end(_until_end(model, prompt, max_new_tokens, stop_ids, propose), stop_ids)[:max_new_tokens]


def _until_end(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    reply: list[int] = []
    while len(reply) < limit and stop_ids.isdisjoint(reply):
        reply += speculate(model, prompt + reply, propose(prompt + reply))
    return reply


def _before_end(reply: list[int], stop_ids: set[int]) -> list[int]:
    return next((reply[:index] for index, token in enumerate(reply) if token in stop_ids), reply)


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
    return {"result": result, "forward passes": len(model.fed), "prompt afterwards": prompt}


def _show_reply(prompt: list[int], limit: int, stop_ids: set[int], guesses: list[int]) -> dict[str, Any]:
    texts = {"(the model would say)": _continuation(prompt, len(guesses)), "(propose guesses, 3 at a time)": guesses}
    return {"prompt": prompt, "max_new_tokens": limit, "stop_ids": stop_ids, **texts}


def _draw_reply(rng: random.Random) -> Case:
    limit = rng.randint(1, 6)
    prompt, said = _draw_text(rng, limit + 3)
    return prompt, limit, set(rng.sample(said, rng.choice([0, 0, 1, 2]))), _spoiled(rng, said)


@mistake("past the limit")
def _overshoots(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """A pass settles several tokens, and you kept those past `max_new_tokens`. The length of a reply would depend on
    how lucky its last draft was."""
    return _before_end(_until_end(model, prompt, limit, stop_ids, propose), stop_ids)


@mistake("end token missed inside a draft")
def _last_only(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """You test only the last token of each pass. In a chat, lookup finds the end of an earlier turn and what followed
    it, so the model would run on and write the user's next message."""
    reply: list[int] = []
    while len(reply) < limit:
        reply += speculate(model, prompt + reply, propose(prompt + reply))
        if reply[-1] in stop_ids:
            return reply[:-1][:limit]
    return reply[:limit]


@mistake("passes counted, not tokens")
def _counts_passes(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> Any:
    """You run `max_new_tokens` passes, and cut the reply afterwards. It is right, but no quicker than with no draft."""
    reply: list[int] = []
    while len(model.fed) < limit and stop_ids.isdisjoint(reply):
        reply += speculate(model, prompt + reply, propose(prompt + reply))
    return _before_end(reply, stop_ids)[:limit]


@mistake("drafts from the prompt alone")
def _stale_draft(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """`propose` never sees the reply, so it offers the same draft each time. The reply would be right, but after the
    first pass nearly every draft would be rejected."""
    return generate_with_drafts(model, prompt, limit, stop_ids, lambda _: propose(prompt))


@mistake("limit missed at an end token")
def _late_end(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """When a pass holds an end token, you return all before it, even past `max_new_tokens`. Now and then a reply would
    be longer than was asked for. Test the limit at each token."""
    reply = _until_end(model, prompt, limit, stop_ids, propose)
    return reply[:limit] if stop_ids.isdisjoint(reply) else _before_end(reply, stop_ids)


@mistake("only the inner loop ended")
def _inner_break(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """At an end token you leave the loop over tokens, and the loop over passes goes on. No reply could end before its
    limit. Use `return`, not `break`."""
    reply: list[int] = []
    while len(reply) < limit:
        reply += _before_end(speculate(model, prompt + reply, propose(prompt + reply)), stop_ids)
    return reply[:limit]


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
    mistakes=[_overshoots, _last_only, _counts_passes, _stale_draft, _late_end, _inner_break],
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


@mistake("ratio upside down")
def _upside_down(target: Tensor, drafted: Tensor, token: int) -> float:
    """You divided the draft's probability by the model's. A token that the model would never say would always be
    kept."""
    return acceptance_probability(drafted, target, token)


@mistake("above 1")
def _uncapped(target: Tensor, drafted: Tensor, token: int) -> float:
    """A probability can't pass 1. A comparison with a die would forgive this, but `torch.bernoulli` would raise, and
    an average of these would overstate how good the drafts are."""
    return float(target[token] / drafted[token])


@mistake("draft's probability ignored")
def _target_only(target: Tensor, drafted: Tensor, token: int) -> float:
    """You keep a token with the model's probability, but it has already had to be drawn from the draft. Even a
    perfect draft would be rejected most of the time."""
    return float(target[token])


@mistake("all or nothing")
def _threshold(target: Tensor, drafted: Tensor, token: int) -> float:
    """You always reject a token that the draft likes more than the model does. The model wants it some of the time,
    and would now never say it."""
    return float(target[token] >= drafted[token])


@mistake("softmax of probabilities")
def _as_logits(target: Tensor, drafted: Tensor, token: int) -> float:
    """These are probabilities already, and another softmax makes them nearly equal. A token that the model rules out
    would often be kept."""
    return acceptance_probability(target.softmax(dim=-1), drafted.softmax(dim=-1), token)


@mistake("at least 1")
def _floored(target: Tensor, drafted: Tensor, token: int) -> float:
    """You made 1 the least value and not the greatest, as `max` and `clamp(1)` do. Every drafted token would be kept,
    and the reply would be the draft's. Use `min`, or `clamp(max=1)`."""
    return max(1.0, float(target[token] / drafted[token]))


_TARGET, _DRAFTED = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
_CERTAIN = torch.tensor([0.0, 1.0, 0.0])

ACCEPTANCE_PROBABILITY = Exercise(
    reference=acceptance_probability,
    examples=[(_TARGET, _DRAFTED, 2), (_TARGET, _DRAFTED, 0), (_TARGET, _CERTAIN, 1), (_CERTAIN, _DRAFTED, 0)],
    draw=_draw_acceptance,
    draws=40,
    mistakes=[_upside_down, _uncapped, _target_only, _threshold, _as_logits, _floored],
)


# leftover


@mistake("drawn from the model again")
def _target_again(target: Tensor, drafted: Tensor) -> Tensor:
    """After a rejection you draw from the model's own distribution. Tokens that the draft overrates have had their
    full share already, and would get more: the replies would lean towards the draft's."""
    return target


@mistake("not normalised")
def _unnormalised(target: Tensor, drafted: Tensor) -> Tensor:
    """These add up to the chance of a rejection, and not to 1. A sampler that walks along the running total would
    often fall off the end."""
    return target if torch.equal(target, drafted) else (target - drafted).clamp(min=0)


@mistake("absolute difference")
def _absolute(target: Tensor, drafted: Tensor) -> Tensor:
    """Where the draft gives a token too much, nothing is owed: clamp to 0. With `abs`, the token that was just
    rejected would be among the likeliest to replace itself."""
    return leftover((target - drafted).abs(), 0 * drafted) if (target != drafted).any() else target


@mistake("zero over zero")
def _nan(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two agree, nothing is left over, and dividing by that gives NaN. A good draft would crash the sampler,
    once in a long while."""
    owed = (target - drafted).clamp(min=0)
    return owed / owed.sum()


@mistake("softmax to normalise")
def _softmaxed(target: Tensor, drafted: Tensor) -> Tensor:
    """Softmax is for logits, and gives a share even to a token that is owed 0. The replacement would be drawn almost
    evenly from the whole vocabulary. Divide by the sum."""
    return target if torch.equal(target, drafted) else (target - drafted).clamp(min=0).softmax(dim=-1)


@mistake("all zeros")
def _zeros(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two agree you return zeros, from which nothing can be drawn. A good draft would crash the sampler, once
    in a long while. Return `target` then."""
    return leftover(target, drafted) * (target != drafted).any()


@mistake("summed before clamping")
def _summed_first(target: Tensor, drafted: Tensor) -> Tensor:
    """Both add up to 1, so their differences add up to 0, but for rounding. You would either find nothing owed, or
    divide by next to nothing. Clamp first, and then sum."""
    total = (target - drafted).sum()
    return (target - drafted).clamp(min=0) / total if total else target


@mistake("equal sums taken for equal")
def _equal_sums(target: Tensor, drafted: Tensor) -> Tensor:
    """You test the sum of the differences, which is 0 for any two distributions, but for rounding. Many replacements
    would be drawn from `target`, and lean towards the draft. Clamp first, and then look at the sum."""
    return leftover(target, drafted) if (target - drafted).sum() else target


@mistake("close taken for equal")
def _close_enough(target: Tensor, drafted: Tensor) -> Tensor:
    """You return `target` though something is owed. Over a real vocabulary most probabilities are tiny, and many small
    differences add up to a real chance of rejection. Ask whether the sum of what is owed is 0."""
    return target if torch.allclose(target, drafted, atol=1e-3) else leftover(target, drafted)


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
    mistakes=[
        _target_again,
        _unnormalised,
        _absolute,
        _nan,
        _softmaxed,
        _zeros,
        _summed_first,
        _equal_sums,
        _close_enough,
    ],
)


# verify_sampled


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


def _observe_sampling(
    answer: Callable[..., Any], draft: list[int], drafted: Tensor, target: Tensor, dice: list[float]
) -> dict[str, Any]:
    given: list[Tensor] = []

    def draw(probs: Tensor) -> int:
        given.append(require_tensor(probs, target.shape[1:], "The argument of `draw`"))
        return int((probs >= probs.max() - 1e-3).nonzero()[0])

    result = answer(draft, drafted, target, dice, draw)
    require(given, "It never called `draw`. Every pass ends with one token that is drawn, and not drafted.")
    return {"result": result, "arguments of draw": torch.stack(given)}


def _draw_sampling(rng: random.Random) -> Case:
    length, vocab = rng.randint(0, 4), rng.randint(2, 5)
    target, drafted = (torch.stack([_distribution(rng, vocab) for _ in range(length + 1)]) for _ in range(2))
    draft = [_drafted_token(rng, row) for row in drafted[:length]]
    chances = map(acceptance_probability, target, drafted, draft)
    dice = [rng.choice([n / 100 for n in range(100) if abs(n / 100 - chance) > 1e-3]) for chance in chances]
    return draft, drafted[:length], target, dice


def _accepted(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float]) -> int:
    return len(verify_sampled(draft, drafted, target, dice, lambda _: 0)) - 1


@mistake("replacement drawn from the model")
def _no_leftover(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw from `target`, and not from the leftover. The text would read well, but lean towards
    the draft's taste, and only statistics would show it."""
    count = _accepted(draft, drafted, target, dice)
    return [*draft[:count], draw(target[count])]


@mistake("goes on after a rejection")
def _goes_on(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You replace a rejected token and carry on. The later rows were computed after the token that you threw out, so
    the rest would continue a sentence that is no longer there."""
    settled = []
    for token, q, p, die in zip(draft, drafted, target, dice, strict=False):
        settled.append(token if die < acceptance_probability(p, q, token) else draw(leftover(p, q)))
    return [*settled, draw(target[-1])]


@mistake("comparison backwards")
def _backwards(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You keep a token when its die is *above* its probability. The better a draft was, the more often it would be
    rejected, and tokens that the model rules out would always get through."""
    for index, token in enumerate(draft):
        if dice[index] < acceptance_probability(target[index], drafted[index], token):
            return [*draft[:index], draw(leftover(target[index], drafted[index]))]
    return [*draft, draw(target[-1])]


@mistake("a die of 0 keeps anything")
def _not_strict(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """The die must be strictly below the probability. `torch.rand` can give exactly 0, and a token that top-k had
    ruled out would then get through."""
    return verify_sampled(draft, drafted, target, [die - 1e-6 for die in dice], draw)


@mistake("rejected token kept")
def _rejected_kept(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You keep the rejected token, and put its replacement after it. The reply would have two words where one belongs,
    the first of them one that the model had turned down."""
    *accepted, drawn = verify_sampled(draft, drafted, target, dice, draw)
    return [*draft[: len(accepted) + 1], drawn]


@mistake("last token drawn a row early")
def _row_early(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a perfect draft you draw from the row of its last token, and `target` has one more row than that. The
    model would choose twice for one place, and often say a word twice."""
    return verify_sampled(draft, drafted, torch.cat([target[:-1], target[len(draft) - 1][None]]), dice, draw)


@mistake("target and draft swapped")
def _swapped(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """`acceptance_probability` takes `target` first, though this function takes it after `drafted`. Tokens that the
    model rules out would always be kept."""
    count = _accepted(draft, target, torch.cat([drafted, target[-1:]]), dice)
    return [*draft[:count], draw(leftover(target[count], drafted[count]) if count < len(draft) else target[-1])]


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
    note="Here `draw` returns the likeliest token.",
    mistakes=[_no_leftover, _goes_on, _backwards, _not_strict, _rejected_kept, _row_early, _swapped],
    uses=["acceptance_probability", "leftover"],
)

EXERCISES = [
    PROMPT_LOOKUP,
    VERIFY_GREEDY,
    SPECULATE,
    GENERATE_WITH_DRAFTS,
    ACCEPTANCE_PROBABILITY,
    LEFTOVER,
    VERIFY_SAMPLED,
]
