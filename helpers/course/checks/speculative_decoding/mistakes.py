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
    """Your draft is always empty, so each pass would settle only one token. Check where your search starts: the ending
    always matches itself, and no tokens follow that match."""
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
    """You return only the accepted part of the draft, without the model's own token. If the first drafted token is
    wrong, the pass settles nothing, and the loop would try the same draft for ever."""
    return verify_greedy(draft, best)[:-1]


@for_verify_greedy("no token after a perfect draft")
def _no_bonus(draft: list[int], best: list[int]) -> list[int]:
    """When the whole draft is accepted, the last entry of `best` is a valid next token too. Without that entry you
    waste a token on every such pass, and an empty draft would settle nothing."""
    return verify_greedy(draft, best)[: len(draft)]


@for_verify_greedy("matches counted past a rejection")
def _all_matches(draft: list[int], best: list[int]) -> list[int]:
    """You count every position where `draft` and `best` agree, even after a rejection. After a wrong token, `best`
    continues a text that the model would never have written, so the reply would change."""
    return best[: sum(guess == token for guess, token in zip(draft, best, strict=False)) + 1]


# speculate

for_speculate = Mistakes()


@for_speculate("no rollback")
def _no_rollback(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The rejected tokens are still in the cache. The model would continue from tokens that are not in the reply, so
    the reply would turn into nonsense with no error."""
    return verified(model, tokens, draft)


@for_speculate("one rejected token kept")
def _one_too_many(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The cache keeps one token too many. The last settled token was never fed, so its position in the cache holds the
    draft's rejected token. The reply would show one token, and the model would continue from a different one."""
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
    """You assume that the cache lacks only one token. Before the first pass the cache is empty, so the model would
    never read the prompt. Feed all the tokens that `model.ids` lacks."""
    settled = verified(model, model.ids + tokens[-1:], draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


# generate_with_drafts

for_generate_with_drafts = Mistakes()


@for_generate_with_drafts("past the limit")
def _overshoots(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """A pass can settle several tokens, and you keep those beyond `max_new_tokens`. The length of a reply would depend
    on how much of its last draft was accepted."""
    return before_end(until_end(model, prompt, limit, stop_ids, propose), stop_ids)


@for_generate_with_drafts("end token missed inside a draft")
def _last_only(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """You test only the last token of each pass against `stop_ids`. In a chat, lookup can draft an earlier turn's end
    token and the tokens after it. The reply would then run past its end, into the user's next message."""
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
    """You return the ratio even when it is above 1, and a probability can't be above 1. A comparison with a random
    number would still work, but `torch.bernoulli` would raise an error, and an average of these values would overstate
    the acceptance rate."""
    return float(target[token] / drafted[token])


@for_acceptance_probability("draft's probability ignored")
def _target_only(target: Tensor, drafted: Tensor, token: int) -> float:
    """You accept a token with the target's probability p, and ignore q. The token was already drawn from the draft, so
    this applies a probability twice. Even a perfect draft would often be rejected."""
    return float(target[token])


@for_acceptance_probability("all or nothing")
def _threshold(target: Tensor, drafted: Tensor, token: int) -> float:
    """You always reject a token whose probability is higher in the draft than in the target. The target still wants
    that token some of the time, and the token would now never come out."""
    return float(target[token] >= drafted[token])


@for_acceptance_probability("softmax of probabilities")
def _as_logits(target: Tensor, drafted: Tensor, token: int) -> float:
    """`target` and `drafted` are probabilities already, and another softmax makes their values nearly equal. A token to
    which the target gives no probability would often be accepted."""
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
    """You return `target` even when the two distributions differ. A token that the draft offers too often already has
    its full share, and replacements would give it more. The draft's favourite tokens would come out too often."""
    return target


@for_leftover("absolute difference")
def _absolute(target: Tensor, drafted: Tensor) -> Tensor:
    """A token that the draft offers too often is owed nothing, so clamp its difference to 0. With `abs`, the token that
    was just rejected would be among the likeliest replacements."""
    return leftover((target - drafted).abs(), 0 * drafted) if (target != drafted).any() else target


@for_leftover("zero over zero")
def _nan(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two distributions are equal, the total owed is 0, and dividing by 0 gives NaN. On rare occasions, a very
    good draft would crash the sampler. Return `target` in that case."""
    owed = (target - drafted).clamp(min=0)
    return owed / owed.sum()


@for_leftover("softmax to normalise")
def _softmaxed(target: Tensor, drafted: Tensor) -> Tensor:
    """Softmax is for logits, and gives a share even to a token that is owed 0. The replacement would be drawn almost
    evenly from the whole vocabulary. Divide by the sum."""
    return target if torch.equal(target, drafted) else (target - drafted).clamp(min=0).softmax(dim=-1)


@for_leftover("all zeros")
def _zeros(target: Tensor, drafted: Tensor) -> Tensor:
    """When the two distributions are equal you return zeros, and no token can be drawn from zeros. On rare occasions, a
    very good draft would crash the sampler. Return `target` in that case."""
    return leftover(target, drafted) * (target != drafted).any()


# verify_sampled

for_verify_sampled = Mistakes()


@for_verify_sampled("replacement drawn from the model")
def _no_leftover(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw from `target`, and not from the leftover. The text would read well, but the draft's
    favourite tokens would come out too often. Only counting many samples would show the fault."""
    count = len(verify_sampled(draft, drafted, target, dice, lambda _: 0)) - 1
    return [*draft[:count], draw(target[count])]


@for_verify_sampled("goes on after a rejection")
def _goes_on(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You replace a rejected token, and then continue with the draft. The later rows of `target` were computed after
    the rejected token, so they continue a text that is not the reply. Stop at the first rejection."""
    settled = []
    for token, q, p, die in zip(draft, drafted, target, dice, strict=False):
        settled.append(token if die < acceptance_probability(p, q, token) else draw(leftover(p, q)))
    return [*settled, draw(target[-1])]


@for_verify_sampled("an extra token after a rejection")
def _always_bonus(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw a replacement, and then one more token from the last row of `target`. That row was
    computed after the whole draft, so it continues a text that is not the reply. Draw only the replacement."""
    settled = verify_sampled(draft, drafted, target, dice, draw)
    return settled if len(settled) > len(draft) else [*settled, draw(target[-1])]
