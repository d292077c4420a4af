"""Lesson 13's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import torch
from torch import Tensor

from helpers.course.cached_model import CachedModel
from helpers.course.checking import Mistakes
from helpers.course.checks.speculative_decoding.reference import (
    Draw,
    Propose,
    acceptance_probability,
    before_end,
    generate_with_drafts,
    leftover,
    speculate,
    until_end,
    verified,
    verify_greedy,
    verify_sampled,
)

# prompt_lookup

for_prompt_lookup = Mistakes()


def _match_ends(tokens: list[int], match_length: int) -> list[int]:
    return [
        end for end in range(match_length, len(tokens)) if tokens[end - match_length : end] == tokens[-match_length:]
    ]


@for_prompt_lookup("no draft ever found")
def _itself(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your draft is always empty, so the model would be back to one token a pass. See where your search starts: the
    ending always matches itself, and has nothing after it."""
    return []


@for_prompt_lookup("earliest match")
def _earliest(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You took the earliest match, and the exercise asks for the latest. In a chat that revises a text again and
    again, you would keep guessing from the oldest version."""
    return next((tokens[end : end + most] for end in _match_ends(tokens, match_length)), [])


@for_prompt_lookup("match included")
def _from_the_match(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your draft starts with the match, and should start after it. It would guess that the model repeats its last
    words, and nearly every draft would be rejected."""
    return next((tokens[end - match_length :][:most] for end in reversed(_match_ends(tokens, match_length))), [])


@for_prompt_lookup("overlapping match missed")
def _no_overlap(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You miss a match that overlaps the ending. In a run that repeats quickly, such as a row of dashes, the draft
    would come late or not at all, though that text is the easiest to guess."""
    ends = [end for end in _match_ends(tokens, match_length) if end <= len(tokens) - match_length]
    return tokens[ends[-1] :][:most] if ends else []


# verify_greedy

for_verify_greedy = Mistakes()


@for_verify_greedy("the model's own token dropped")
def _accepted_only(draft: list[int], best: list[int]) -> list[int]:
    """You return only the accepted part of the draft. When its first token is wrong, the pass settles nothing, and
    the loop would try the same draft for ever."""
    return verify_greedy(draft, best)[:-1]


@for_verify_greedy("no token after a perfect draft")
def _no_bonus(draft: list[int], best: list[int]) -> list[int]:
    """When the whole draft is right, the last entry of `best` is good too. Without it you waste a token at every such
    pass, and an empty draft would settle nothing."""
    return verify_greedy(draft, best)[: len(draft)]


@for_verify_greedy("matches counted past a rejection")
def _all_matches(draft: list[int], best: list[int]) -> list[int]:
    """You counted every place where the two agree. After a wrong token, `best` continues a text that the model would
    never have written, so the reply would change."""
    return best[: sum(guess == token for guess, token in zip(draft, best, strict=False)) + 1]


# speculate

for_speculate = Mistakes()


@for_speculate("no rollback")
def _no_rollback(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The rejected tokens are still in the cache. The model would go on from words that it never said, and the reply
    would drift into nonsense with no error."""
    return verified(model, tokens, draft)


@for_speculate("one rejected token kept")
def _one_too_many(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The cache keeps one token too many. The last settled token was never fed: its place in the cache holds the
    draft's wrong token. The user would read one word, and the model remember another."""
    settled = verified(model, tokens, draft)
    model.crop(len(tokens) + len(settled))
    return settled


@for_speculate("cached tokens fed again")
def _fed_again(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You feed all of `tokens`, on top of those that the cache holds. The model would read the text twice over."""
    logits = model.feed(tokens + draft, last=len(draft) + 1)
    settled = verify_greedy(draft, logits.argmax(dim=-1).tolist())
    model.crop(len(tokens) + len(settled) - 1)
    return settled


@for_speculate("only the newest token fed")
def _newest_only(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You take it that the cache lacks just one token. At the first pass it lacks them all, so the model would never
    read the prompt. Feed `tokens[len(model.ids) :]`."""
    settled = verified(model, model.ids + tokens[-1:], draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


# generate_with_drafts

for_generate_with_drafts = Mistakes()


@for_generate_with_drafts("past the limit")
def _overshoots(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """A pass settles several tokens, and you kept those past `max_new_tokens`. The length of a reply would depend on
    how lucky its last draft was."""
    return before_end(until_end(model, prompt, limit, stop_ids, propose), stop_ids)


@for_generate_with_drafts("end token missed inside a draft")
def _last_only(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """You test only the last token of each pass. In a chat, lookup finds the end of an earlier turn and what followed
    it, so the model would run on and write the user's next message."""
    reply: list[int] = []
    while len(reply) < limit:
        reply += speculate(model, prompt + reply, propose(prompt + reply))
        if reply[-1] in stop_ids:
            return reply[:-1][:limit]
    return reply[:limit]


@for_generate_with_drafts("drafts from the prompt alone")
def _stale_draft(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """`propose` never sees the reply, so it offers the same draft each time. The reply would be right, but after the
    first pass nearly every draft would be rejected."""
    return generate_with_drafts(model, prompt, limit, stop_ids, lambda _: propose(prompt))


@for_generate_with_drafts("a pass after the limit")
def _spare_pass(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """The reply is right, but when a pass fills it exactly to `max_new_tokens`, you make one more pass and throw its
    tokens away. That pass reads all the weights for nothing. Test the limit as soon as a token is added."""
    return generate_with_drafts(model, prompt, limit + 1, stop_ids, propose)[:limit]


# acceptance_probability

for_acceptance_probability = Mistakes()


@for_acceptance_probability("above 1")
def _uncapped(target: Tensor, drafted: Tensor, token: int) -> float:
    """You return the ratio even when it is above 1, and a probability can't be. A comparison with a die would forgive
    this, but `torch.bernoulli` would raise, and an average of these would overstate how good the drafts are."""
    return float(target[token] / drafted[token])


@for_acceptance_probability("draft's probability ignored")
def _target_only(target: Tensor, drafted: Tensor, token: int) -> float:
    """You keep a token with the model's probability, but it has already had to be drawn from the draft. Even a
    perfect draft would be rejected most of the time."""
    return float(target[token])


@for_acceptance_probability("all or nothing")
def _threshold(target: Tensor, drafted: Tensor, token: int) -> float:
    """You always reject a token that the draft likes more than the model does. The model wants it some of the time,
    and would now never say it."""
    return float(target[token] >= drafted[token])


@for_acceptance_probability("softmax of probabilities")
def _as_logits(target: Tensor, drafted: Tensor, token: int) -> float:
    """These are probabilities already, and another softmax makes them nearly equal. A token that the model rules out
    would often be kept."""
    return acceptance_probability(target.softmax(dim=-1), drafted.softmax(dim=-1), token)


@for_acceptance_probability("at least 1")
def _floored(target: Tensor, drafted: Tensor, token: int) -> float:
    """You made 1 the least value and not the greatest, as `max` and `clamp(min=1)` do. Every drafted token would be
    kept, and the reply would be the draft's. Use `min`, or `clamp(max=1)`."""
    return max(1.0, float(target[token] / drafted[token]))


# leftover

for_leftover = Mistakes()


@for_leftover("drawn from the model again")
def _target_again(target: Tensor, drafted: Tensor) -> Tensor:
    """You return `target` even when some tokens are owed more than others. Tokens that the draft overrates have had
    their full share already, and would get more: the replies would lean towards the draft's."""
    return target


@for_leftover("absolute difference")
def _absolute(target: Tensor, drafted: Tensor) -> Tensor:
    """Where the draft gives a token too much, nothing is owed: clamp to 0. With `abs`, the token that was just
    rejected would be among the likeliest to replace itself."""
    return leftover((target - drafted).abs(), 0 * drafted) if (target != drafted).any() else target


@for_leftover("zero over zero")
def _nan(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two agree, nothing is left over, and dividing by that gives NaN. A good draft would crash the sampler,
    once in a long while."""
    owed = (target - drafted).clamp(min=0)
    return owed / owed.sum()


@for_leftover("softmax to normalise")
def _softmaxed(target: Tensor, drafted: Tensor) -> Tensor:
    """Softmax is for logits, and gives a share even to a token that is owed 0. The replacement would be drawn almost
    evenly from the whole vocabulary. Divide by the sum."""
    return target if torch.equal(target, drafted) else (target - drafted).clamp(min=0).softmax(dim=-1)


@for_leftover("all zeros")
def _zeros(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two agree you return zeros, from which nothing can be drawn. A good draft would crash the sampler, once
    in a long while. Return `target` then."""
    return leftover(target, drafted) * (target != drafted).any()


# verify_sampled

for_verify_sampled = Mistakes()


@for_verify_sampled("replacement drawn from the model")
def _no_leftover(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw from `target`, and not from the leftover. The text would read well, but lean towards
    the draft's taste, and only statistics would show it."""
    count = len(verify_sampled(draft, drafted, target, dice, lambda _: 0)) - 1
    return [*draft[:count], draw(target[count])]


@for_verify_sampled("goes on after a rejection")
def _goes_on(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You replace a rejected token and carry on. The later rows were computed after the token that you threw out, so
    the rest would continue a sentence that is no longer there."""
    settled = []
    for token, q, p, die in zip(draft, drafted, target, dice, strict=False):
        settled.append(token if die < acceptance_probability(p, q, token) else draw(leftover(p, q)))
    return [*settled, draw(target[-1])]


@for_verify_sampled("an extra token after a rejection")
def _always_bonus(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw a replacement, and then one more token from the last row of `target`. That row follows
    the whole draft, so the extra token would continue a sentence that is no longer there."""
    settled = verify_sampled(draft, drafted, target, dice, draw)
    return settled if len(settled) > len(draft) else [*settled, draw(target[-1])]
