"""Lesson 13's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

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
    prompt_lookup,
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
    """You never find a draft, so the model would be back to one token a pass. Does your search start at the ending
    itself, which always matches and has nothing after it? Or is its `range` empty, for lack of a step of -1?"""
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


@for_prompt_lookup("only the last token compared")
def _one_token(tokens: list[int], match_length: int, most: int) -> list[int]:
    """You match on the last token alone. Every "the" would bring a draft from wherever "the" last stood, and wrong
    drafts are not free."""
    return prompt_lookup(tokens, 1, most)


@for_prompt_lookup("a match at the start missed")
def _not_at_zero(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your search stops before index 0: `range` leaves out its end. A reply that quotes the prompt's opening words
    would get no draft for them."""
    return prompt_lookup(tokens[1:], match_length, most)


@for_prompt_lookup("most taken for an index")
def _most_as_stop(tokens: list[int], match_length: int, most: int) -> list[int]:
    """Your slice stops at index `most`, and should stop `most` tokens after it starts. Past a prompt's first few
    words, every draft would be empty."""
    return next((tokens[end:most] for end in reversed(_match_ends(tokens, match_length))), [])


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


@for_verify_greedy("wrong token kept")
def _wrong_kept(draft: list[int], best: list[int]) -> list[int]:
    """At the first disagreement you keep the draft's token, and it is the model's that counts. Asked to mend a typo,
    the model would copy it from the prompt."""
    return (draft + best[-1:])[: len(verify_greedy(draft, best))]


@for_verify_greedy("replacement from the end of best")
def _last_of_best(draft: list[int], best: list[int]) -> list[int]:
    """After a rejection you take the last entry of `best`, which follows the whole draft. The reply would skip words.
    Take the entry at the place of the disagreement."""
    return verify_greedy(draft, best)[:-1] + best[-1:]


# speculate

for_speculate = Mistakes()


@for_speculate("no rollback")
def _no_rollback(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The rejected tokens are still in the cache. The model would go on from words that it never said, and the reply
    would drift into nonsense with no error."""
    return verified(model, tokens, draft)


@for_speculate("one rejected token kept")
def _one_too_many(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You keep as many tokens as were settled. But the last of those was never fed: its place in the cache holds the
    draft's wrong token. The user would read one word, and the model remember another."""
    settled = verified(model, tokens, draft)
    model.crop(len(tokens) + len(settled))
    return settled


@for_speculate("accepted tokens rolled back too")
def _all_rolled_back(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You crop the whole draft, though the accepted tokens' keys and values are good. The reply would be right, but
    each of them would be computed twice."""
    settled = verified(model, tokens, draft)
    model.crop(len(tokens))
    return settled


@for_speculate("cached tokens fed again")
def _fed_again(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You feed all of `tokens`, on top of those that the cache holds. The model would read the text twice over."""
    logits = model.feed(tokens + draft, last=len(draft) + 1)
    settled = verify_greedy(draft, logits.argmax(dim=-1).tolist())
    model.crop(len(tokens) + len(settled) - 1)
    return settled


@for_speculate("a pass for each token")
def _one_by_one(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """The tokens are right, but you check them a pass at a time. That is plain decoding, and no faster for the draft:
    feed all of it at once."""
    settled = speculate(model, tokens, [])
    while settled == draft[: len(settled)]:
        settled += speculate(model, tokens + settled, [])
    return settled


@for_speculate("only the newest token fed")
def _newest_only(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """You take it that the cache lacks just one token. At the first pass it lacks them all, so the model would never
    read the prompt. Feed `tokens[len(model.ids) :]`."""
    settled = verified(model, model.ids + tokens[-1:], draft)
    model.crop(len(tokens) + len(settled) - 1)
    return settled


@for_speculate("crop given the number to remove")
def _crop_by_count(model: CachedModel, tokens: list[int], draft: list[int]) -> list[int]:
    """`crop` takes the number of tokens to keep, and you gave it the number that were rejected. Nearly the whole text
    would be computed again at every pass."""
    settled = verified(model, tokens, draft)
    model.crop(len(draft) + 1 - len(settled))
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


@for_generate_with_drafts("passes counted, not tokens")
def _counts_passes(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> Any:
    """You run `max_new_tokens` passes, and cut the reply afterwards. It is right, but no quicker than with no draft."""
    reply: list[int] = []
    while len(model.fed) < limit and stop_ids.isdisjoint(reply):
        reply += speculate(model, prompt + reply, propose(prompt + reply))
    return before_end(reply, stop_ids)[:limit]


@for_generate_with_drafts("drafts from the prompt alone")
def _stale_draft(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """`propose` never sees the reply, so it offers the same draft each time. The reply would be right, but after the
    first pass nearly every draft would be rejected."""
    return generate_with_drafts(model, prompt, limit, stop_ids, lambda _: propose(prompt))


@for_generate_with_drafts("limit missed at an end token")
def _late_end(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """When a pass holds an end token, you return all before it, even past `max_new_tokens`. Now and then a reply would
    be longer than was asked for. Test the limit at each token."""
    reply = until_end(model, prompt, limit, stop_ids, propose)
    return reply[:limit] if stop_ids.isdisjoint(reply) else before_end(reply, stop_ids)


@for_generate_with_drafts("only the inner loop ended")
def _inner_break(model: CachedModel, prompt: list[int], limit: int, stop_ids: set[int], propose: Propose) -> list[int]:
    """At an end token you leave the loop over tokens, and the loop over passes goes on. No reply could end before its
    limit. Use `return`, not `break`."""
    reply: list[int] = []
    while len(reply) < limit:
        reply += before_end(speculate(model, prompt + reply, propose(prompt + reply)), stop_ids)
    return reply[:limit]


# acceptance_probability

for_acceptance_probability = Mistakes()


@for_acceptance_probability("ratio upside down")
def _upside_down(target: Tensor, drafted: Tensor, token: int) -> float:
    """You divided the draft's probability by the model's. A token that the model would never say would always be
    kept."""
    return acceptance_probability(drafted, target, token)


@for_acceptance_probability("above 1")
def _uncapped(target: Tensor, drafted: Tensor, token: int) -> float:
    """A probability can't pass 1. A comparison with a die would forgive this, but `torch.bernoulli` would raise, and
    an average of these would overstate how good the drafts are."""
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
    """You made 1 the least value and not the greatest, as `max` and `clamp(1)` do. Every drafted token would be kept,
    and the reply would be the draft's. Use `min`, or `clamp(max=1)`."""
    return max(1.0, float(target[token] / drafted[token]))


# leftover

for_leftover = Mistakes()


@for_leftover("drawn from the model again")
def _target_again(target: Tensor, drafted: Tensor) -> Tensor:
    """After a rejection you draw from the model's own distribution. Tokens that the draft overrates have had their
    full share already, and would get more: the replies would lean towards the draft's."""
    return target


@for_leftover("not normalised")
def _unnormalised(target: Tensor, drafted: Tensor) -> Tensor:
    """These add up to the chance of a rejection, and not to 1. A sampler that walks along the running total would
    often fall off the end."""
    return target if torch.equal(target, drafted) else (target - drafted).clamp(min=0)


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


@for_leftover("summed before clamping")
def _summed_first(target: Tensor, drafted: Tensor) -> Tensor:
    """Both add up to 1, so their differences add up to 0, but for rounding. You would either find nothing owed, or
    divide by next to nothing. Clamp first, and then sum."""
    total = (target - drafted).sum()
    return (target - drafted).clamp(min=0) / total if total else target


@for_leftover("equal sums taken for equal")
def _equal_sums(target: Tensor, drafted: Tensor) -> Tensor:
    """You test the sum of the differences, which is 0 for any two distributions, but for rounding. Many replacements
    would be drawn from `target`, and lean towards the draft. Clamp first, and then look at the sum."""
    return leftover(target, drafted) if (target - drafted).sum() else target


@for_leftover("close taken for equal")
def _close_enough(target: Tensor, drafted: Tensor) -> Tensor:
    """You return `target` though something is owed. Over a real vocabulary most probabilities are tiny, and many small
    differences add up to a real chance of rejection. Ask whether the sum of what is owed is 0."""
    return target if torch.allclose(target, drafted, atol=1e-3) else leftover(target, drafted)


# verify_sampled

for_verify_sampled = Mistakes()


def _accepted(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float]) -> int:
    return len(verify_sampled(draft, drafted, target, dice, lambda _: 0)) - 1


@for_verify_sampled("replacement drawn from the model")
def _no_leftover(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a rejection you draw from `target`, and not from the leftover. The text would read well, but lean towards
    the draft's taste, and only statistics would show it."""
    count = _accepted(draft, drafted, target, dice)
    return [*draft[:count], draw(target[count])]


@for_verify_sampled("goes on after a rejection")
def _goes_on(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You replace a rejected token and carry on. The later rows were computed after the token that you threw out, so
    the rest would continue a sentence that is no longer there."""
    settled = []
    for token, q, p, die in zip(draft, drafted, target, dice, strict=False):
        settled.append(token if die < acceptance_probability(p, q, token) else draw(leftover(p, q)))
    return [*settled, draw(target[-1])]


@for_verify_sampled("comparison backwards")
def _backwards(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You keep a token when its die is *above* its probability. The better a draft was, the more often it would be
    rejected, and tokens that the model rules out would always get through."""
    for index, token in enumerate(draft):
        if dice[index] < acceptance_probability(target[index], drafted[index], token):
            return [*draft[:index], draw(leftover(target[index], drafted[index]))]
    return [*draft, draw(target[-1])]


@for_verify_sampled("a die of 0 keeps anything")
def _not_strict(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """The die must be strictly below the probability. `torch.rand` can give exactly 0, and a token that top-k had
    ruled out would then get through."""
    return verify_sampled(draft, drafted, target, [die - 1e-6 for die in dice], draw)


@for_verify_sampled("rejected token kept")
def _rejected_kept(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """You keep the rejected token, and put its replacement after it. The reply would have two words where one belongs,
    the first of them one that the model had turned down."""
    *accepted, drawn = verify_sampled(draft, drafted, target, dice, draw)
    return [*draft[: len(accepted) + 1], drawn]


@for_verify_sampled("last token drawn a row early")
def _row_early(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """After a perfect draft you draw from the row of its last token, and `target` has one more row than that. The
    model would choose twice for one place, and often say a word twice."""
    return verify_sampled(draft, drafted, torch.cat([target[:-1], target[len(draft) - 1][None]]), dice, draw)


@for_verify_sampled("target and draft swapped")
def _swapped(draft: list[int], drafted: Tensor, target: Tensor, dice: list[float], draw: Draw) -> list[int]:
    """`acceptance_probability` takes `target` first, though this function takes it after `drafted`. Tokens that the
    model rules out would always be kept."""
    count = _accepted(draft, target, torch.cat([drafted, target[-1:]]), dice)
    return [*draft[:count], draw(leftover(target[count], drafted[count]) if count < len(draft) else target[-1])]
