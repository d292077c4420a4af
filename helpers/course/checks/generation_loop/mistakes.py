"""Lesson 01's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from typing import Any

import torch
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
    """You kept a row of logits for each position. All but the last predict tokens that you have already,
    and decoding them all gives the word salad that opened this lesson."""
    return all_logits(model, ids)


@for_next_token_logits("first position")
def _first_position(model: Any, ids: list[int]) -> Tensor:
    """You took position 0, which has seen only the first token. Every chat prompt starts with the same token,
    so the model would give the same answer to every question."""
    return all_logits(model, ids)[0]


@for_next_token_logits("batch axis left in")
def _batch_axis(model: Any, ids: list[int]) -> Tensor:
    """The values are right, but the batch axis of size 1 is still there. Index it away: with it, `logits[token]`
    would look along the wrong axis."""
    return all_logits(model, ids)[None, -1]


@for_next_token_logits("only the last token fed")
def _last_token_fed(model: Any, ids: list[int]) -> Tensor:
    """You fed the model only the last token. It remembers nothing between calls, so it would predict from one
    token with no context."""
    return all_logits(model, ids[-1:])[-1]


@for_next_token_logits("probabilities for logits")
def _probabilities(model: Any, ids: list[int]) -> Tensor:
    """You applied softmax. The later steps work on logits and apply it themselves, and a second softmax makes every
    token about equally likely."""
    return all_logits(model, ids)[-1].softmax(-1)


# greedy_generate

for_greedy_generate = Mistakes()


@for_greedy_generate("prompt included")
def _prompt_included(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You returned the prompt along with the reply. A chat would open each answer by repeating the question."""
    return prompt + greedy_generate(model, prompt, max_new_tokens)


@for_greedy_generate("nothing fed back")
def _nothing_fed_back(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Every step saw the same prompt, because the new token never joined it. A real model would say its first word
    over and over."""
    return greedy_generate(model, prompt, 1) * max_new_tokens


@for_greedy_generate("only the newest token fed back")
def _context_lost(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """After the first step you fed the newest token alone. The model keeps nothing between calls, so it would
    forget the question after one word."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += greedy_generate(model, reply[-1:] or prompt, 1)
    return reply


@for_greedy_generate("prompt counted against the limit")
def _total_length(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You limited the total length, and the limit is on new tokens. A long prompt would get no reply at all."""
    return greedy_generate(model, prompt, max_new_tokens - len(prompt))


@for_greedy_generate("caller's prompt changed")
def _prompt_changed(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You appended to the caller's list. Asking the same question twice would continue the first answer.
    Work on a copy: `ids = list(prompt)`."""
    reply = greedy_generate(model, prompt, max_new_tokens)
    prompt.extend(reply)
    return reply


@for_greedy_generate("earlier tokens of the reply lost")
def _reply_lost(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You fed the prompt and the newest token, without the tokens between them. The model would never see what it
    has said so far, and would go round in circles."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += greedy_generate(model, prompt + reply[-1:], 1)
    return reply


@for_greedy_generate("sliced from the end")
def _minus_zero(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    """`ids[-0:]` is the whole list, so a caller who asks for no tokens gets the prompt back. Slice from
    `len(prompt)`."""
    return greedy_generate(model, prompt, max_new_tokens) or prompt


# to_probabilities

for_to_probabilities = Mistakes()


@for_to_probabilities("multiplied by the temperature")
def _multiplied(logits: Tensor, temperature: float) -> Tensor:
    """You multiplied where you should divide, so the dial runs backwards: a cautious 0.2 would give noise."""
    return to_probabilities(logits, temperature and 1 / temperature)


@for_to_probabilities("temperature after softmax")
def _after_softmax(logits: Tensor, temperature: float) -> Tensor:
    """You divided the probabilities and not the logits. Their proportions don't change, so sampling would ignore
    the temperature."""
    return logits.softmax(-1) / temperature if temperature else to_probabilities(logits, 0)


@for_to_probabilities("division by zero")
def _by_zero(logits: Tensor, temperature: float) -> Tensor:
    """At temperature 0 the division gives infinities, and softmax turns them into NaN. Zero is how callers ask for
    greedy decoding, so it needs a branch of its own."""
    return (logits / temperature).softmax(-1)


@for_to_probabilities("softmax down the batch")
def _wrong_axis(logits: Tensor, temperature: float) -> Tensor:
    """You normalised along the first axis. In a batch that makes prompts compete with each other, where tokens
    should. Use `dim=-1`."""
    return (logits / temperature).softmax(0) if temperature else to_probabilities(logits, 0)


@for_to_probabilities("exp overflows")
def _overflow(logits: Tensor, temperature: float) -> Tensor:
    """`exp` overflows fp32 above 88, which real logits pass at a low temperature, and infinity over infinity is NaN.
    `torch.softmax` subtracts the largest logit first."""
    weights = (logits / temperature).exp()
    return weights / weights.sum(-1, keepdim=True) if temperature else to_probabilities(logits, 0)


@for_to_probabilities("one best token for the whole batch")
def _best_of_all(logits: Tensor, temperature: float) -> Tensor:
    """At temperature 0 you took the maximum over all the rows. Every other prompt of the batch is left with no token
    to draw. Give the maximum `dim=-1`."""
    return to_probabilities(logits, temperature) if temperature else (logits == logits.max()).float()


@for_to_probabilities("rows share their best tokens")
def _best_shared(logits: Tensor, temperature: float) -> Tensor:
    """Indexing with `[..., best]` marks every row's best token in all the rows, so a prompt could be given its
    neighbour's word. Compare each row with its own maximum."""
    marked = torch.zeros_like(logits).index_fill(-1, logits.argmax(-1), 1.0)
    return to_probabilities(logits, temperature) if temperature else marked


@for_to_probabilities("one maximum subtracted from every row")
def _underflow(logits: Tensor, temperature: float) -> Tensor:
    """You subtracted the whole batch's largest logit. In a row that lies far below it every `exp` rounds to 0, and
    0 / 0 is NaN. Subtract each row's own."""
    return _overflow.function(logits - logits.max(), temperature)


# keep_top_k

for_keep_top_k = Mistakes()


@for_keep_top_k("zero for minus infinity")
def _zeroed(logits: Tensor, k: int) -> Tensor:
    """You set the losers to 0, and a logit of 0 is an ordinary score, better than any negative one. Only minus
    infinity becomes a probability of 0."""
    return keep_top_k(logits, k).nan_to_num(neginf=0.0)


@for_keep_top_k("k-th token dropped")
def _one_short(logits: Tensor, k: int) -> Tensor:
    """You dropped the k-th best token too: the comparison should be strict. With k = 1 nothing is left to draw."""
    kth_best = logits.topk(min(k, logits.shape[-1])).values[..., -1:]
    return logits.masked_fill(logits <= kth_best, -math.inf)


@for_keep_top_k("winners moved")
def _winners_only(logits: Tensor, k: int) -> Tensor:
    """You returned the k best scores alone. A token's id is its place in the row, so sampling would now give only
    ids 0 to k - 1."""
    return logits.topk(min(k, logits.shape[-1])).values


@for_keep_top_k("k past the vocabulary")
def _k_too_large(logits: Tensor, k: int) -> Tensor:
    """`topk` refuses a k that is larger than the row. Such a k should simply keep everything."""
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -math.inf)


@for_keep_top_k("k limited by the number of rows")
def _k_by_rows(logits: Tensor, k: int) -> Tensor:
    """`len(logits)` counts the rows of a batch, and the vocabulary is `logits.shape[-1]`. A batch of one prompt would
    keep one token, whatever k is."""
    return keep_top_k(logits, min(k, len(logits)))


@for_keep_top_k("one threshold for the whole batch")
def _shared_threshold(logits: Tensor, k: int) -> Tensor:
    """You compared every row with the lowest of the rows' k-th best scores. How many tokens a prompt keeps would
    depend on its neighbours. Each row needs a threshold of its own."""
    return logits.masked_fill(logits < logits.topk(min(k, logits.shape[-1])).values.min(), -math.inf)


@for_keep_top_k("worst tokens kept")
def _worst_kept(logits: Tensor, k: int) -> Tensor:
    """A sort starts from the smallest unless you pass `descending=True`. The model could say only its k least likely
    tokens."""
    return logits.masked_fill(logits.argsort().argsort() >= k, -math.inf)


@for_keep_top_k("order taken for rank")
def _order_for_rank(logits: Tensor, k: int) -> Tensor:
    """`argsort` says which token comes in each place, and not in which place each token comes. The k that survive
    would be as good as random. A second `argsort` turns the one into the other."""
    return logits.masked_fill(logits.argsort(descending=True) >= k, -math.inf)


@for_keep_top_k("rows share their best tokens")
def _winners_shared(logits: Tensor, k: int) -> Tensor:
    """Indexing with `[..., indices]` keeps every row's best tokens in all the rows, so a prompt could be given its
    neighbour's word. `scatter` goes row by row."""
    winners = logits.topk(min(k, logits.shape[-1])).indices
    return logits.masked_fill(~torch.isin(torch.arange(logits.shape[-1]), winners), -math.inf)


# keep_top_p

for_keep_top_p = Mistakes()


@for_keep_top_p("crossing token dropped")
def _crossing_dropped(logits: Tensor, p: float) -> Tensor:
    """You dropped the token that takes the total past p, so what is left adds up to less than p. When the model is
    sure of one token, nothing is left and sampling crashes. Test the total *before* each token."""
    probs, order = logits.softmax(-1).sort(descending=True)
    surplus = probs.cumsum(-1) > p
    return logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)


@for_keep_top_p("left in sorted order")
def _left_sorted(logits: Tensor, p: float) -> Tensor:
    """The right scores survive, in the wrong places. A token's id is its place in the row, so a real model would
    always say ids 0, 1 or 2. Undo the sort."""
    return keep_top_p(logits, p).sort(descending=True).values


@for_keep_top_p("summed without sorting")
def _unsorted(logits: Tensor, p: float) -> Tensor:
    """You added up the probabilities in the order of their ids. That keeps the tokens with low ids, however
    unlikely. Sort first."""
    probs = logits.softmax(-1)
    return logits.masked_fill(probs.cumsum(-1) - probs >= p, -math.inf)


@for_keep_top_p("sorted mask on unsorted logits")
def _mask_misplaced(logits: Tensor, p: float) -> Tensor:
    """You worked out what to drop in sorted order, and applied it to the original order. The right number of tokens
    survive, but they are simply the first ids."""
    return logits.masked_fill(keep_top_p(logits, p).sort(descending=True).values.isinf(), -math.inf)


@for_keep_top_p("sorted twice")
def _gathered(logits: Tensor, p: float) -> Tensor:
    """`gather`, or indexing with `order`, applies the sort again, and `scatter` undoes it. The right number of tokens
    survive, but the model's favourite may not be among them."""
    ranked, order = keep_top_p(logits, p).isinf().sort().values, logits.argsort(descending=True)
    return logits.masked_fill(ranked.gather(-1, order), -math.inf)


@for_keep_top_p("least likely first")
def _ascending(logits: Tensor, p: float) -> Tensor:
    """`sort` starts from the smallest unless you pass `descending=True`. You would keep the long tail of nonsense,
    and rule out only the best tokens."""
    probs, order = logits.softmax(-1).sort()
    surplus = probs.cumsum(-1) - probs >= p
    return logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)


@for_keep_top_p("total rolled round")
def _rolled(logits: Tensor, p: float) -> Tensor:
    """`roll` brings the last total, which is 1, round to the front, so the model's favourite is always ruled out.
    The total before the first token is 0."""
    probs, order = logits.softmax(-1).sort(descending=True)
    surplus = probs.cumsum(-1).roll(1, -1) >= p
    return logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)


@for_keep_top_p("probabilities for logits")
def _probabilities_kept(logits: Tensor, p: float) -> Tensor:
    """The right tokens survive, but you return their probabilities. Softmax comes next, and would make them all about
    equally likely. Mask the logits that you were given."""
    return logits.softmax(-1).masked_fill(keep_top_p(logits, p).isinf(), -math.inf)


# generate_until

for_generate_until = Mistakes()


@for_generate_until("end token kept")
def _end_kept(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """You kept the end token in the reply. Users would see `<|im_end|>` after every answer."""
    reply: list[int] = []
    while len(reply) < limit and stop_ids.isdisjoint(reply):
        reply.append(choose(next_token_logits(model, prompt + reply)))
    return reply, "length" if stop_ids.isdisjoint(reply) else "stop"


@for_generate_until("only one stop id")
def _one_stop_id(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """You stop on one of the ids only. Llama 3 has several, and would run past the end of its turn to write the
    user's next message too."""
    return generate_until(model, prompt, limit, set(list(stop_ids)[:1]), choose)


@for_generate_until("never stops")
def _never_stops(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """No stop id is ever noticed. If your token is a tensor, `token in stop_ids` is always False, because a set
    finds tensors by identity. Every reply would run to the limit."""
    return generate_until(model, prompt, limit, set(), choose)


@for_generate_until("cut afterwards")
def _cut_afterwards(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """The reply is right, but you ran to the limit and cut it afterwards. A one-word answer would take as long as
    an essay."""
    said, _ = generate_until(model, prompt, limit, set(), choose)
    return next(((said[:step], "stop") for step, token in enumerate(said) if token in stop_ids), (said, "length"))


@for_generate_until("choose ignored")
def _always_greedy(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """You took the argmax yourself and never called `choose`, so temperature, top-k and top-p would do nothing."""
    return generate_until(model, prompt, limit, stop_ids, best)


@for_generate_until("token chosen twice")
def _chosen_twice(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """When `choose` samples, each call draws afresh. You would test one token and append another, so end tokens
    would slip into the reply. Call it once, and keep the result."""
    return generate_until(model, prompt, limit, stop_ids, lambda z: t if (t := choose(z)) in stop_ids else choose(z))


@for_generate_until("prompt counted against the limit")
def _prompt_counted(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """You limited the total length, and the limit is on new tokens. A long prompt would get no reply at all."""
    return generate_until(model, prompt, limit - len(prompt), stop_ids, choose)


@for_generate_until("loop not left")
def _no_break(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> Any:
    """You notice the end token, and go on all the same. Every reply would run to the limit: `return` or `break`."""
    said, _ = generate_until(model, prompt, limit, set(), choose)
    return said, "length" if stop_ids.isdisjoint(said) else "stop"


@for_generate_until("nothing fed back")
def _prompt_alone(model: Any, prompt: list[int], *rest: Any) -> Any:
    """Every step saw the prompt alone, so a real model would say its first word over and over. Feed the reply too."""
    return generate_until(lambda ids: model(ids[:, : len(prompt)]), prompt, *rest)


# cut_at_stop

for_cut_at_stop = Mistakes()


@for_cut_at_stop("stop string kept")
def _stop_kept(text: str, stops: list[str]) -> tuple[str, bool]:
    """You cut after the stop string, and not before it. A chat that stops on "User:" would end each reply with it."""
    before, found = cut_at_stop(text, stops)
    return before + next((stop for stop in stops if text.startswith(stop, len(before))), ""), found


@for_cut_at_stop("first in the list, not first in the text")
def _list_order(text: str, stops: list[str]) -> tuple[str, bool]:
    """You cut at the first stop string of the list that occurs. Another occurs earlier in the text, and leaks out."""
    return cut_at_stop(text, [stop for stop in stops if stop in text][:1])


@for_cut_at_stop("only at the end")
def _only_at_end(text: str, stops: list[str]) -> tuple[str, bool]:
    """You look only at the end of the text. A stop string can end in the middle of a token, as "Fri" does in
    " Friday", and you would miss it."""
    return next(((text.removesuffix(stop), True) for stop in stops if text.endswith(stop)), (text, False))


@for_cut_at_stop("a stop at index 0 missed")
def _index_zero(text: str, stops: list[str]) -> tuple[str, bool]:
    """A stop string at the very start has index 0, which your test takes for "not found". `find` says that with -1."""
    return cut_at_stop(text, [stop for stop in stops if text.find(stop) > 0])


@for_cut_at_stop("cut once for each stop string")
def _cut_in_turn(text: str, stops: list[str]) -> tuple[str, bool]:
    """You search the text that is left after each cut. One cut can go through the middle of a stop string that starts
    earlier, whose first half then leaks out. Search the whole text for each."""
    before = text
    for stop in stops:
        before = before.partition(stop)[0]
    return before, before != text


@for_cut_at_stop("-1 taken for a place")
def _minus_one(text: str, stops: list[str]) -> tuple[str, bool]:
    """`find` gives -1 for a stop string that is absent, and that wins the `min`. The reply would lose its last
    character, and keep the stop string. Leave the absent ones out."""
    return (text[: min(map(text.find, stops))], True) if cut_at_stop(text, stops)[1] else (text, False)


# safe_to_show

for_safe_to_show = Mistakes()


@for_safe_to_show("nothing held back")
def _nothing_held(text: str, stops: list[str]) -> str:
    """You show everything. If the next token completes the stop string, its first half is on the screen already."""
    return text


@for_safe_to_show("always holds back")
def _always_held(text: str, stops: list[str]) -> str:
    """You hold back as many characters as a stop string could need, whether or not they could start one.
    Nothing leaks, but the reply would always lag behind the model."""
    return text[: max(0, len(text) - max(map(len, stops), default=1) + 1)]


@for_safe_to_show("shortest ending held")
def _shortest_held(text: str, stops: list[str]) -> str:
    """Several endings could start a stop string, and you held back the shortest. The longest is the one that could
    leak: try the earliest start first."""
    starts = [start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)]
    return text[: max(starts, default=len(text))]


@for_safe_to_show("only the first stop string that fits")
def _first_fit(text: str, stops: list[str]) -> str:
    """You returned at the first stop string that could be starting. A later one in the list needs more held back."""
    return next((shown for stop in stops if (shown := safe_to_show(text, [stop])) != text), text)


@for_safe_to_show("the middle of a stop string held")
def _anywhere_in_stop(text: str, stops: list[str]) -> str:
    """You hold back an ending that is anywhere in a stop string. Only its start can grow into it, so the reply would
    stall for nothing. Use `startswith`, and not `in`."""
    return safe_to_show(text, [stop[start:] for stop in stops for start in range(len(stop))])


@for_safe_to_show("the whole text never held")
def _first_shown(text: str, stops: list[str]) -> str:
    """Your loop ends one short: the whole text is an ending too. A reply that opens with a stop string would show its
    first characters."""
    return text[:1] + safe_to_show(text[1:], stops)


@for_safe_to_show("sliced to minus zero")
def _all_held(text: str, stops: list[str]) -> str:
    """`text[:-0]` is empty, so with nothing to hold back you show nothing. Slice to `len(text) - held`."""
    return text[: len(safe_to_show(text, stops)) - len(text)]
