"""Lesson 01's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from typing import Any

from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.generation_loop.reference import (
    Choose,
    all_logits,
    best,
    cut_at_stop,
    generate_until,
    greedy_generate,
    keep_top_k,
    keep_top_p,
    next_token_logits,
    safe_to_show,
    to_probabilities,
)

# next_token_logits

for_next_token_logits = Mistakes()


@for_next_token_logits("every position")
def _every_position(model: Any, ids: list[int]) -> Tensor:
    """Your result has a row of logits for each position. Only the last row predicts a new token. The other rows predict
    tokens of the prompt, and decoding them gives the nonsense that opened this lesson."""
    return all_logits(model, ids)


@for_next_token_logits("first position")
def _first_position(model: Any, ids: list[int]) -> Tensor:
    """You returned row 0 of the logits, and that row has seen only the first token. Every chat prompt starts with the
    same token, so the model would give the same answer to every question."""
    return all_logits(model, ids)[0]


@for_next_token_logits("probabilities for logits")
def _probabilities(model: Any, ids: list[int]) -> Tensor:
    """Your result is the softmax of the logits. Sampling applies softmax itself, and a second softmax makes every token
    about equally likely."""
    return all_logits(model, ids)[-1].softmax(-1)


# greedy_generate

for_greedy_generate = Mistakes()


@for_greedy_generate("prompt included")
def _prompt_included(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Your result holds the prompt as well as the reply. A chat would open each answer by repeating the question."""
    return prompt + greedy_generate(model, prompt, max_new_tokens)


@for_greedy_generate("nothing fed back")
def _nothing_fed_back(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Every step chooses the token that follows the prompt, as if the reply so far were empty. A real model would say
    its first word over and over."""
    return greedy_generate(model, prompt, 1) * max_new_tokens


@for_greedy_generate("only the newest token fed back")
def _context_lost(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """After the first step, the model sees only the newest token. The model keeps nothing between calls, so it would
    forget the question after one word."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += greedy_generate(model, reply[-1:] or prompt, 1)
    return reply


@for_greedy_generate("prompt counted against the limit")
def _total_length(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Your limit counts the prompt and the reply together. It should count only the reply. Otherwise a long prompt
    would get no reply."""
    return greedy_generate(model, prompt, max_new_tokens - len(prompt))


# to_probabilities

for_to_probabilities = Mistakes()


@for_to_probabilities("temperature after softmax")
def _after_softmax(logits: Tensor, temperature: float) -> Tensor:
    """You divide the probabilities by the temperature. That leaves their proportions as they were, so sampling would
    ignore the temperature. Divide the logits, and then take softmax."""
    return logits.softmax(-1) / temperature if temperature else to_probabilities(logits, 0)


@for_to_probabilities("division by zero")
def _by_zero(logits: Tensor, temperature: float) -> Tensor:
    """At temperature 0 you divide the logits by 0, and softmax turns the result into NaN (not a number). Temperature 0
    means greedy decoding, so that case needs a branch of its own."""
    return (logits / temperature).softmax(-1)


@for_to_probabilities("exp overflows")
def _overflow(logits: Tensor, temperature: float) -> Tensor:
    """Your result is NaN (not a number) when the logits are large. `exp` overflows to infinity above about 88, and real
    logits exceed 88 at a low temperature. Subtract each row's largest logit first, as `torch.softmax` does."""
    weights = (logits / temperature).exp()
    return weights / weights.sum(-1, keepdim=True) if temperature else to_probabilities(logits, 0)


# keep_top_k

for_keep_top_k = Mistakes()


@for_keep_top_k("zero for minus infinity")
def _zeroed(logits: Tensor, k: int) -> Tensor:
    """The tokens that you rule out get a logit of 0. But 0 is an ordinary logit, higher than any negative one, so those
    tokens could still be drawn. Only minus infinity becomes a probability of 0."""
    return keep_top_k(logits, k).nan_to_num(neginf=0.0)


@for_keep_top_k("winners moved")
def _winners_only(logits: Tensor, k: int) -> Tensor:
    """Your result holds only the k best scores. A token's id is its place in the row, so sampling would give only the
    ids 0 to k - 1."""
    return logits.topk(min(k, logits.shape[-1])).values


@for_keep_top_k("order taken for rank")
def _order_for_rank(logits: Tensor, k: int) -> Tensor:
    """You keep k tokens, but they are not the best k. The result of `argsort` is used as if it held each token's rank,
    but it holds the token ids, in sorted order. A second `argsort`, applied to that result, gives each token's rank."""
    return logits.masked_fill(logits.argsort(descending=True) >= k, -math.inf)


# keep_top_p

for_keep_top_p = Mistakes()


@for_keep_top_p("crossing token dropped")
def _crossing_dropped(logits: Tensor, p: float) -> Tensor:
    """You rule out the token that takes the total past p, so the kept tokens add up to less than p. If the best token
    alone exceeds p, no token is left and sampling crashes. Test the total before each token."""
    probs, order = logits.softmax(-1).sort(descending=True)
    surplus = probs.cumsum(-1) > p
    return logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)


@for_keep_top_p("crossing token dropped, unless it is the best")
def _crossing_dropped_but_best(logits: Tensor, p: float) -> Tensor:
    """You always keep the best token, but you rule out any other token that takes the total past p. The kept tokens
    then add up to less than p, so replies vary less than the caller asked. Test the total before each token."""
    return _crossing_dropped.function(logits, p).maximum(keep_top_k(logits, 1))


@for_keep_top_p("left in sorted order")
def _left_sorted(logits: Tensor, p: float) -> Tensor:
    """You keep the right logits, but you return them in sorted order. A token's id is its place in the row, so only the
    first few ids could ever be drawn. Undo the sort."""
    return keep_top_p(logits, p).sort(descending=True).values


@for_keep_top_p("sorted mask on unsorted logits")
def _mask_misplaced(logits: Tensor, p: float) -> Tensor:
    """You keep the right number of tokens, but they are simply the first ids. Your decisions about which tokens to keep
    are in sorted order, and the logits are in their original order. `scatter` can put the decisions back in the
    original order."""
    return logits.masked_fill(keep_top_p(logits, p).sort(descending=True).values.isinf(), -math.inf)


@for_keep_top_p("sorted twice")
def _gathered(logits: Tensor, p: float) -> Tensor:
    """You keep the right number of tokens, but the wrong ones. Your decisions about which tokens to keep are reordered
    by the sort a second time, when the sort should be undone. `gather` and indexing apply an order, and `scatter`
    undoes it."""
    ranked, order = keep_top_p(logits, p).isinf().sort().values, logits.argsort(descending=True)
    return logits.masked_fill(ranked.gather(-1, order), -math.inf)


# generate_until

for_generate_until = Mistakes()


@for_generate_until("end token kept")
def _end_kept(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """The end token is in your reply. Users would see `<|im_end|>` after every answer."""
    reply: list[int] = []
    while len(reply) < limit and stop_ids.isdisjoint(reply):
        reply.append(choose(next_token_logits(model, prompt + reply)))
    return reply, "length" if stop_ids.isdisjoint(reply) else "stop"


@for_generate_until("cut afterwards")
def _cut_afterwards(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """The reply is right, but your loop goes on running the model after the end token, up to the limit. A one-word
    answer would take as long as an essay."""
    said, _ = generate_until(model, prompt, limit, set(), choose)
    return next(((said[:step], "stop") for step, token in enumerate(said) if token in stop_ids), (said, "length"))


@for_generate_until("one token past the limit")
def _past_the_limit(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """Your loop chooses one more token after it has reached the limit. That wastes a forward pass. If the extra token
    is an end token, you also return "stop" when the reason should be "length". Test the limit before you run the
    model."""
    reply, reason = generate_until(model, prompt, limit + 1, stop_ids, choose)
    return reply[:limit], reason


@for_generate_until("choose ignored")
def _always_greedy(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """Your reply has the best token at every step, whatever `choose` would pick. Temperature, top-k and top-p would do
    nothing."""
    return generate_until(model, prompt, limit, stop_ids, best)


# cut_at_stop

for_cut_at_stop = Mistakes()


@for_cut_at_stop("stop string kept")
def _stop_kept(text: str, stops: list[str]) -> tuple[str, bool]:
    """Your text ends after the stop string, and should end before it. A chat that stops on "User:" would show that
    label at the end of each reply."""
    before, found = cut_at_stop(text, stops)
    return before + next((stop for stop in stops if text.startswith(stop, len(before))), ""), found


@for_cut_at_stop("first in the list, not first in the text")
def _list_order(text: str, stops: list[str]) -> tuple[str, bool]:
    """You go through the list, and cut at the first stop string that occurs. Another stop string can occur earlier in
    the text, and the user would then see it. Cut at the stop string that starts earliest in the text."""
    return cut_at_stop(text, [stop for stop in stops if stop in text][:1])


@for_cut_at_stop("cut once for each stop string")
def _cut_in_turn(text: str, stops: list[str]) -> tuple[str, bool]:
    """You search for each stop string in the text that the previous cut left. That cut can go through the middle of a
    stop string that starts earlier, and the user then sees its first half. Search the whole text for every stop
    string."""
    before = text
    for stop in stops:
        before = before.partition(stop)[0]
    return before, before != text


# safe_to_show

for_safe_to_show = Mistakes()


@for_safe_to_show("always holds back")
def _always_held(text: str, stops: list[str]) -> str:
    """You hold back as many characters as a stop string could need, even if they can't start one. The stream would
    always lag behind the model."""
    return text[: max(0, len(text) - max(map(len, stops), default=1) + 1)]


@for_safe_to_show("shortest ending held")
def _shortest_held(text: str, stops: list[str]) -> str:
    """Several endings could start a stop string, and you hold back the shortest. If a longer ending grows into a stop
    string, its start is on the screen already. Try the longest ending first."""
    starts = [start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)]
    return text[: max(starts, default=len(text))]


@for_safe_to_show("only the first stop string that fits")
def _first_fit(text: str, stops: list[str]) -> str:
    """You stop searching at the first stop string whose start matches an ending of the text. A later stop string in the
    list can match a longer ending, and part of that ending would reach the screen."""
    return next((shown for stop in stops if (shown := safe_to_show(text, [stop])) != text), text)
