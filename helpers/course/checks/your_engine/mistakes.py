"""Lesson 14's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.your_engine.reference import (
    HALF,
    Complete,
    Encode,
    Messages,
    best_lender,
    borrow_cache,
    feed,
    packed_attention,
    packed_logits,
    send,
    serve,
    stream_pieces,
    stream_text,
    take,
    window,
)
from helpers.course.engine import Request, cached_attention, crop_cache, cut_at_stop, reusable_prefix, safe_to_show
from helpers.course.packed_decoder import Rows
from helpers.course.short_decoder import LayerCache, ShortDecoder

# packed_attention

for_packed_attention = Mistakes()


def _attend_to(places: Iterable[slice], queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, turn: Tensor) -> Any:
    return [
        cached_attention(queries[:, :, place], keys[:, :, place], values[:, :, place], cache, turn)
        for place, (cache, _) in zip(places, rows, strict=True)
    ]


@for_packed_attention("rows not separated")
def _one_text(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You treated the whole pack as one text. Each request would read the tokens of those packed before it, so one
    user's question would leak into another's answer."""
    return cached_attention(queries, keys, values, rows[0][0], frequencies)


@for_packed_attention("every row starts at 0")
def _no_offset(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You gave every row the first tokens of the pack. A row starts where the one before it ends. Only the first
    request would get a sensible reply."""
    return torch.cat(_attend_to([slice(count) for _, count in rows], queries, keys, values, rows, frequencies), dim=2)


@for_packed_attention("starts not added up")
def _last_count_only(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You start each row at the count of the row before, and not at the total of all before. Two requests would
    work, and a third would be handed its neighbour's tokens."""
    counts = [count for _, count in rows]
    places = [slice(start, start + count) for start, count in zip([0, *counts], counts, strict=False)]
    return torch.cat(_attend_to(places, queries, keys, values, rows, frequencies), dim=2)


@for_packed_attention("equal pieces")
def _equal_pieces(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You cut the pack into equal pieces. That holds while every request decodes, and fails at the first step in
    which a prompt is packed beside them."""
    sizes = [piece.shape[2] for piece in queries.chunk(len(rows), dim=2)]
    resized = [(cache, size) for (cache, _), size in zip(rows, sizes, strict=False)]
    return packed_attention(queries, keys, values, resized, frequencies)


@for_packed_attention("joined on the wrong axis")
def _joined_as_batch(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You joined the results along the batch's axis or the heads'. The rest of the model expects the pack as it came,
    one text long: join along axis 2."""
    counts = [count for _, count in rows]
    return torch.cat(packed_attention(queries, keys, values, rows, frequencies).split(counts, dim=2))


@for_packed_attention("cut on the wrong axis")
def _cut_by_head(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You sliced axis 1, which counts heads. Tokens lie along axis 2: `queries[:, :, start:end]`."""
    ends = accumulate(count for _, count in rows)
    pieces = [
        ([x[:, end - n : end] for x in (queries, keys, values)], c) for (c, n), end in zip(rows, ends, strict=True)
    ]
    return torch.cat([cached_attention(q, k, v, cache, frequencies) for (q, k, v), cache in pieces], dim=2)


@for_packed_attention("only the queries cut")
def _whole_keys(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You gave each row the keys and values of the whole pack. Its cache would take in other requests' tokens: cut
    all three alike."""
    pieces = zip(queries.split([count for _, count in rows], dim=2), rows, strict=True)
    return torch.cat([cached_attention(q, keys, values, cache, frequencies) for q, (cache, _) in pieces], dim=2)


@for_packed_attention("count taken for an end")
def _count_as_end(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """A row's number is how many tokens it has, and not where they end. Its part is `start : start + count`."""
    counts = [count for _, count in rows]
    return torch.cat(
        _attend_to(map(slice, accumulate([0, *counts]), counts), queries, keys, values, rows, frequencies), dim=2
    )


# packed_logits

for_packed_logits = Mistakes()


def _reading_after(places: Callable[[list[int]], Iterable[int]], decoder: ShortDecoder, requests: list[Request]) -> Any:
    logits = feed(decoder, requests, list(places([len(request.unfed) for request in requests])))
    for request in requests:
        request.cached_ids = request.tokens
    return logits


@for_packed_logits("right, but saves nothing")
def _pass_each(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The logits are right, but you made a pass for each request. Every pass reads all the weights, and sharing that
    reading is the whole gain of a batch."""
    return torch.cat([packed_logits(decoder, [request]) for request in requests])


@for_packed_logits("places counted within each request")
def _not_accumulated(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """Your `after` counts from the start of each request, and the decoder counts from the start of the pack. Every
    request would go on with the first one's text."""
    return _reading_after(lambda counts: [count - 1 for count in counts], decoder, requests)


@for_packed_logits("first token read, not last")
def _at_starts(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You read the logits after each request's first new token. In decode that is the last too, but after a prompt
    the reply would open with a guess at the prompt's second word."""
    return _reading_after(lambda counts: accumulate(counts[:-1], initial=0), decoder, requests)


@for_packed_logits("one place too far")
def _past_the_end(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """A running total of the counts is where the next request starts. The last token is one place before that."""
    return _reading_after(accumulate, decoder, requests)


@for_packed_logits("cached_ids not updated")
def _unrecorded(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The caches have grown, and `cached_ids` doesn't say so. The next step would feed the same tokens again, and the
    model would read its prompt twice."""
    return packed_logits(decoder, [Request(r.tokens, 1, cache=r.cache, cached_ids=r.cached_ids) for r in requests])


@for_packed_logits("ids recorded too soon")
def _recorded_early(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You recorded the ids before the decoder had computed them. After a Ctrl-C, a later request would borrow keys
    that were never made."""
    copies = [Request(r.tokens, 1, cache=r.cache, cached_ids=r.cached_ids) for r in requests]
    for request in requests:
        request.cached_ids = request.tokens
    return packed_logits(decoder, copies)


def _recording(ids: list[list[int]], decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    logits = packed_logits(decoder, requests)
    for request, recorded in zip(requests, ids, strict=True):
        request.cached_ids = list(recorded)
    return logits


@for_packed_logits("only the new ids recorded")
def _new_ids_only(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You replaced `cached_ids` with the tokens just fed. The cache still holds the earlier ones too, and the next
    step would feed them again."""
    return _recording([request.unfed for request in requests], decoder, requests)


@for_packed_logits("only the prompt recorded")
def _prompt_only(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The cache holds the reply so far as well as the prompt, and your `cached_ids` doesn't. Every step would feed
    the whole reply again."""
    return _recording([request.prompt for request in requests], decoder, requests)


# borrow_cache

for_borrow_cache = Mistakes()


@for_borrow_cache("cache taken, not borrowed")
def _same_layers(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """The two requests hold the same `LayerCache` objects; a new list is not enough. Cropping yours crops the
    lender's, and from then on both would write into one cache. Make a new `LayerCache` for each layer."""
    lender, shared = best_lender(decoder, request, kept)
    take(request, list(lender.cache), shared)


@for_borrow_cache("never cropped")
def _uncropped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You took all of the lender's cache, with the part that differs. The model would read somebody else's question
    before this one."""
    lender, shared = best_lender(decoder, request, kept)
    request.cache = [LayerCache(layer.keys, layer.values) for layer in lender.cache]
    request.cached_ids = request.prompt[:shared]


@for_borrow_cache("cached_ids not set")
def _not_listed(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """The cache is right, but `cached_ids` is still empty. The whole prompt would be fed on top of its own start."""
    borrow_cache(decoder, request, kept)
    request.cached_ids = []


@for_borrow_cache("first lender, not the best")
def _first_offer(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You borrow from the first request that shares anything. All chats share their first few tokens, so a long chat
    would get its system message back, and compute its whole history again."""
    borrow_cache(decoder, request, [r for r in kept if reusable_prefix(r.cached_ids, request.prompt)][:1])


@for_borrow_cache("newest lender, not the best")
def _last_offer(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You borrow from the last request that shares anything. With two users taking turns, each would be offered the
    other's cache, and compute their own history again."""
    borrow_cache(decoder, request, [r for r in kept if reusable_prefix(r.cached_ids, request.prompt)][-1:])


@for_borrow_cache("tokens compared, not cached_ids")
def _by_tokens(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You compared with all of the lender's tokens. Its last was chosen and never fed, so the cache lacks it. A
    chat's next turn would skip that token, and read a reply with its last word missing."""
    borrow_cache(decoder, request, [Request([], 0, cache=other.cache, cached_ids=other.tokens) for other in kept])


@for_borrow_cache("prompts compared, not cached_ids")
def _by_prompts(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You compared with the lender's prompt. Its cache holds its reply too, which the next turn of a chat repeats,
    so every reply would be computed twice."""
    borrow_cache(decoder, request, [Request([], 0, cache=other.cache, cached_ids=other.prompt) for other in kept])


@for_borrow_cache("arguments swapped")
def _swapped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """`reusable_prefix` takes the cached ids first, and the prompt second. It leaves out the last token of the
    second, so a prompt that was all cached would have nothing left to feed."""
    offers = [(reusable_prefix(request.prompt, other.cached_ids), other.cache) for other in kept if other.cached_ids]
    shared, cache = max([(0, decoder.new_cache()), *offers], key=lambda offer: offer[0])
    take(request, [LayerCache(layer.keys, layer.values) for layer in cache], shared)


@for_borrow_cache("cached_ids not cropped")
def _all_ids(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You cropped the cache, and took all of the lender's ids. `unfed` would skip tokens that the cache lacks."""
    borrow_cache(decoder, request, kept)
    request.cached_ids = list(best_lender(decoder, request, kept)[0].cached_ids)


@for_borrow_cache("lender cropped")
def _lender_cropped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You cropped the lender's cache, which may still be running and would lose its latest tokens. Make the new
    `LayerCache` objects first, and crop those."""
    lender, shared = best_lender(decoder, request, kept)
    crop_cache(lender.cache, shared)
    borrow_cache(decoder, request, [lender])


# serve

for_serve = Mistakes()


def _slipping(
    slip: str,
    decoder: ShortDecoder,
    requests: list[Request],
    kept: MutableSequence[Request],
    batch_size: int,
    stop_ids: set[int],
) -> Iterator[tuple[Request, int]]:
    """`serve`, with one thing wrong."""
    waiting: list[Request] = list(requests[::-1] if slip == "backwards" else requests)
    running: list[Request] = []
    while waiting or (running and slip != "abandoned"):
        room = 0 if slip == "static" and running else batch_size + (slip == "crowded") - len(running)
        for request in waiting[: room if slip in ("static", "flood") else min(room, 1)]:
            running.append(waiting.pop(0))
            kept.extend([request] if slip == "kept early" else [])
            borrow_cache(decoder, request, kept)
            kept.extend([] if slip in ("unkept", "kept late", "kept early") else [request])
        rows = running if slip == "skipping" else list(running)
        for request, logits in zip(rows, packed_logits(decoder, running), strict=False):
            token = int(logits.argmax()) if slip == "greedy" else request.choose(logits)
            if token not in stop_ids or slip == "end token":
                request.reply.append(token)
                yield request, token
            length = len(request.tokens if slip == "prompt counted" else request.reply)
            if (token in stop_ids and slip != "unretired") or length >= request.max_new_tokens + (slip == "long"):
                running.remove(request)
                kept.extend([request] if slip == "kept late" else [])
            if token in stop_ids and slip == "break":
                break


@for_serve("static batches")
def _static(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit nobody until the whole batch has finished. The replies are right, but a short one leaves its place
    empty for as long as the longest takes."""
    return _slipping("static", *arguments)


@for_serve("several admitted in a step")
def _flood(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You fill the batch at once. A request that has not had its first step has nothing to lend, so each of them
    would compute the shared system message for itself."""
    return _slipping("flood", *arguments)


@for_serve("nothing kept")
def _unkept(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You add nothing to the caller's `kept`, so there is never a cache to borrow. Each turn of a chat would compute
    its whole history."""
    return _slipping("unkept", *arguments)


@for_serve("kept only when finished")
def _kept_late(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You add a request to `kept` when it finishes. Until then nobody can borrow from it, and a reply that its reader
    cuts short never finishes, so its chat would lose its cache."""
    return _slipping("kept late", *arguments)


@for_serve("removed while looping")
def _skipping(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You remove from the list that you are looping over. Python then skips the next request, which gets no token
    and has nothing to feed at the next step. Loop over a copy."""
    return _slipping("skipping", *arguments)


@for_serve("end token in the reply")
def _end_token_said(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You record or yield the end token. Users would see `<|im_end|>` after every answer."""
    return _slipping("end token", *arguments)


@for_serve("one token too many")
def _too_long(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """A request goes on for a step after it has `max_new_tokens` tokens."""
    return _slipping("long", *arguments)


@for_serve("always greedy")
def _always_greedy(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You take the best token yourself. Call `request.choose`, or a request that asked for sampling would never get
    it."""
    return _slipping("greedy", *arguments)


@for_serve("nothing yielded until the end")
def _all_at_once(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You run every step, and then yield. Nobody would see a word until the whole queue was done, and a stop string
    could stop nothing."""
    yield from list(serve(*arguments))


@for_serve("ends when nobody waits")
def _abandoned(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """Your loop ends once the last request is admitted. Those still running would be cut off in mid-sentence."""
    return _slipping("abandoned", *arguments)


@for_serve("prompt counted in the limit")
def _prompt_counted(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """`max_new_tokens` limits the reply alone. A long prompt would get a reply of one token."""
    return _slipping("prompt counted", *arguments)


@for_serve("batch one too large")
def _crowded(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit a request when `batch_size` are already running."""
    return _slipping("crowded", *arguments)


@for_serve("last come, first served")
def _backwards(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit from the end of `requests`. Whoever asked first would wait longest."""
    return _slipping("backwards", *arguments)


@for_serve("not retired at its end token")
def _unretired(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """A request that says an end token stays in your batch, with nothing to feed at the next step."""
    return _slipping("unretired", *arguments)


@for_serve("step cut short by an end token")
def _broken_off(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """At an end token you leave the loop over the requests. Those after it get no token, and have nothing to feed at
    the next step. Use `continue`, and not `break`."""
    return _slipping("break", *arguments)


@for_serve("kept before it borrows")
def _kept_early(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You append to `kept` before borrowing. When it is full, that pushes out a cache that this request could have
    used."""
    return _slipping("kept early", *arguments)


# stream_text

for_stream_text = Mistakes()


@for_stream_text("whole text each time")
def _repeating(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You yield all of the text so far, and not only what is new. The screen would read "The The capital The
    capital of"."""
    yield from accumulate(stream_text(tokenizer, tokens, stops))


@for_stream_text("nothing held back")
def _hasty(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You show text that may yet become a stop string. A stream can't take it back, so replies would end in half of
    one."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: text.rstrip(HALF))


@for_stream_text("half a character shown")
def _halves(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You showed a character before its last token had arrived. Japanese, emoji and accents would turn into rows of
    question marks."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops))


@for_stream_text("held text never shown")
def _no_flush(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """When the tokens run out, what you held back is no stop string after all, and is owed to the reader. Replies
    would lose their last few letters."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text.rstrip(HALF), stops), flush=False)


@for_stream_text("tokens read to the end")
def _drained(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You take all the tokens before you yield. Each costs a forward pass, so the reader would wait for the whole
    reply, and for all that follows the stop string too."""
    yield from stream_text(tokenizer, list(tokens), stops)


@for_stream_text("last piece lost")
def _lost_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You end at the stop string without showing the text before it that came in the same token."""
    reply: list[int] = []

    def noted(token: int) -> int:
        reply.append(token)
        return token

    for piece in stream_text(tokenizer, map(noted, tokens), stops):
        if not cut_at_stop(tokenizer.decode(reply), stops)[1]:
            yield piece


def _slipping_stream(slip: str, tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """`stream_text`, with one thing wrong."""
    reply, text, shown = [], "", 0
    for token in tokens:
        reply.append(token)
        text = text + tokenizer.decode([token]) if slip == "alone" else tokenizer.decode(reply)
        cut, stopped = cut_at_stop(text, stops)
        if stopped:
            yield cut[0 if slip == "again at stop" else shown :]
            if slip == "break":
                break
            return
        safe = safe_to_show(text.rstrip(HALF), stops)
        yield safe[0 if slip == "again" else shown :]
        shown = len(text if slip == "held" else safe) + (shown if slip == "summed" else 0)
    yield (text.rstrip(HALF) if slip == "stripped" else text)[shown:]


@for_stream_text("tokens decoded one by one")
def _one_by_one(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You decode each token alone. Two halves of a character then never join: decode the whole reply each time."""
    return _slipping_stream("alone", tokenizer, tokens, stops)


@for_stream_text("stop string shown after all")
def _flushed_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """After a stop string you go on to yield what was held back, which is the stop string itself. Use `return`, and
    not `break`."""
    return _slipping_stream("break", tokenizer, tokens, stops)


@for_stream_text("safe text shown again")
def _safe_again(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """`safe_to_show` returns all of the safe text. Yield only the part that is not yet on the screen."""
    return _slipping_stream("again", tokenizer, tokens, stops)


@for_stream_text("text shown again at the stop")
def _again_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """At the stop string you yield all that comes before it. Most of that is on the screen already."""
    return _slipping_stream("again at stop", tokenizer, tokens, stops)


@for_stream_text("held text counted as shown")
def _held_as_shown(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You count all of the text as shown, with the part that you held back. Those letters would never appear."""
    return _slipping_stream("held", tokenizer, tokens, stops)


@for_stream_text("shown text counted twice")
def _summed(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You add the length of all the safe text to your count, and it includes what you had counted. Replies would
    lose more letters at every token."""
    return _slipping_stream("summed", tokenizer, tokens, stops)


@for_stream_text("last half character lost")
def _stripped_at_end(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """When the tokens run out, yield all that you held back, with any replacement character that you stripped."""
    return _slipping_stream("stripped", tokenizer, tokens, stops)


@for_stream_text("stripped after holding back")
def _stripped_late(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """Strip the replacement character first. While it is there, it hides the start of a stop string before it."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops).rstrip(HALF))


@for_stream_text("stripped from the middle too")
def _stripped_everywhere(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """Strip replacement characters only from the end. One with text after it will never be mended, and is part of
    the reply."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text.replace(HALF, ""), stops))


@for_stream_text("only one half character stripped")
def _stripped_once(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """The text can end in several replacement characters. `rstrip` takes them all."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text.removesuffix(HALF), stops))


# send

for_send = Mistakes()


def _sent_with(view: Callable[[Messages], Messages], messages: Messages, text: str, *rest: Any) -> str:
    """`send`, with `view` choosing what the model sees."""
    encode, complete, _ = rest
    prompt = encode(view([*messages, {"role": "user", "content": text}]))
    return send(messages, text, encode, lambda _: complete(prompt), 0)


@for_send("no window")
def _everything(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You send every turn, however many. One day the chat outgrows the context, and can never be used again."""
    return send(messages, text, encode, complete, 10**6)


@for_send("system message dropped")
def _no_system(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The prompt has lost its system message. The bot would forget its instructions."""
    return _sent_with(lambda chat: window(chat, encode, budget)[1:], messages, text, encode, complete, budget)


@for_send("turn taken for a message")
def _half_turns(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """`first_kept_turn` counts turns, and you used its result to count messages. Half as much is dropped as should
    be, and the window may open with an answer to nothing."""

    def view(chat: Messages) -> Messages:
        return chat[:1] + chat[1 + (len(chat) - len(window(chat, encode, budget))) // 2 :]

    return _sent_with(view, messages, text, encode, complete, budget)


@for_send("new message not counted")
def _uncounted(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You chose the window before adding the user's message, which is a turn too. A long question would overflow
    the context."""
    return _sent_with(lambda chat: window(chat[:-1], encode, budget) + chat[-1:], messages, text, encode, complete, 0)


@for_send("question recorded too soon")
def _orphan(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You add the question before there is a reply. After a Ctrl-C the chat has two user messages in a row, and
    every later turn pairs a reply with the wrong question."""
    messages.append({"role": "user", "content": text})
    reply = complete(encode(window(messages, encode, budget)))
    messages.append({"role": "assistant", "content": reply})
    return reply


@for_send("caller's messages unchanged")
def _forgetful(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The caller's list has not grown. `messages = ...` only rebinds your own name: use `append` or `+=`. The bot
    would remember nothing."""
    return send(list(messages), text, encode, complete, budget)


@for_send("history thrown away")
def _trimmed(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You removed the old turns from `messages`. They should leave only the prompt: the user would lose the start
    of their chat."""
    kept = window([*messages, {"role": "user", "content": text}], encode, budget)[:-1]
    reply = send(messages, text, encode, complete, budget)
    messages[:-2] = kept
    return reply


@for_send("messages counted, not tokens")
def _by_messages(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You measure a turn by its number of messages. The budget is in tokens: use `len(encode(turn))`."""
    return _sent_with(lambda chat: window(chat, lambda t: [0] * len(t), budget), messages, text, encode, complete, 0)


@for_send("system message counted")
def _system_counted(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You charge the system message to the budget. Here `budget` is for the turns alone, so you drop them too soon."""
    return send(messages, text, encode, complete, budget - len(encode(messages[:1])))
