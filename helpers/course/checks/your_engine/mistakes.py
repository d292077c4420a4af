"""Lesson 14's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from types import SimpleNamespace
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
    step,
    stream_pieces,
    stream_text,
    take,
    window,
)
from helpers.course.engine import Request, cached_attention, reusable_prefix, safe_to_show
from helpers.course.packed_decoder import Rows
from helpers.course.short_decoder import LayerCache, ShortDecoder

# packed_attention

for_packed_attention = Mistakes()


@for_packed_attention("rows not separated")
def _one_text(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You treated the whole pack as one text. Each request would attend to the tokens of the requests before it, so one
    user's question would leak into another user's answer."""
    return cached_attention(queries, keys, values, rows[0][0], frequencies)


@for_packed_attention("every row starts at 0")
def _no_offset(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You gave every request the first tokens of the pack. A request's tokens start where the previous request's tokens
    end. Only the first request would get a sensible reply."""
    parts = [(queries[:, :, :n], keys[:, :, :n], values[:, :, :n], cache) for cache, n in rows]
    return torch.cat([cached_attention(*part, frequencies) for part in parts], dim=2)


@for_packed_attention("equal pieces")
def _equal_pieces(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You cut the pack into equal pieces. That works while every request feeds one token, and fails as soon as a prompt
    is packed beside them. Use the counts in `rows`."""
    sizes = [piece.shape[2] for piece in queries.chunk(len(rows), dim=2)]
    resized = [(cache, size) for (cache, _), size in zip(rows, sizes, strict=False)]
    return packed_attention(queries, keys, values, resized, frequencies)


# packed_logits

for_packed_logits = Mistakes()


def _reading_after(places: Callable[[list[int]], Iterable[int]], decoder: ShortDecoder, requests: list[Request]) -> Any:
    logits = feed(decoder, requests, list(places([len(request.unfed) for request in requests])))
    for request in requests:
        request.cached_ids = request.tokens
    return logits


@for_packed_logits("right, but saves nothing")
def _pass_each(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The logits are right, but you made a forward pass for each request. Every pass reads all the weights, so a batch
    saves time only when its requests share one pass."""
    return torch.cat([packed_logits(decoder, [request]) for request in requests])


@for_packed_logits("places counted within each request")
def _not_accumulated(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """Your `after` counts from the start of each request, but the decoder counts from the start of the pack. Later
    requests would get the logits of an earlier request's text."""
    return _reading_after(lambda counts: [count - 1 for count in counts], decoder, requests)


@for_packed_logits("first token read, not last")
def _at_starts(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You read the logits after each request's first new token, but you need those after its last. In decode, the two
    are the same token. After a prefill, the reply would open with a guess at a word of the prompt."""
    return _reading_after(lambda counts: accumulate(counts[:-1], initial=0), decoder, requests)


@for_packed_logits("ids recorded too soon")
def _recorded_early(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """After a Ctrl-C, `cached_ids` lists tokens that the decoder never computed, and a later request would borrow keys
    that were never made. Record the ids after the decoder has returned."""
    copies = [Request(r.tokens, 1, cache=r.cache, cached_ids=r.cached_ids) for r in requests]
    for request in requests:
        request.cached_ids = request.tokens
    return packed_logits(decoder, copies)


# borrow_cache

for_borrow_cache = Mistakes()


@for_borrow_cache("cache taken, not borrowed")
def _same_layers(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """The two requests hold the same `LayerCache` objects, and a new list of those objects is not enough. Cropping the
    borrower's cache crops the lender's too, and both requests would then add tokens to one cache. Make a new
    `LayerCache` for each layer."""
    lender, shared = best_lender(decoder, request, kept)
    take(request, list(lender.cache), shared)


@for_borrow_cache("never cropped")
def _uncropped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You took all of the lender's cache, including the tokens after the common prefix. The model would read another
    user's question before this user's question."""
    lender, shared = best_lender(decoder, request, kept)
    request.cache = [LayerCache(layer.keys, layer.values) for layer in lender.cache]
    request.cached_ids = request.prompt[:shared]


@for_borrow_cache("first lender, not the best")
def _first_offer(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You borrow from the first request that shares anything. All chats share their first few tokens, so a long chat
    would get its system message back, and compute its whole history again."""
    borrow_cache(decoder, request, [r for r in kept if reusable_prefix(r.cached_ids, request.prompt)][:1])


@for_borrow_cache("tokens compared, not cached_ids")
def _by_tokens(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You compared the prompt with all of the lender's tokens. The lender's last token was chosen but never fed, so it
    is not in the cache. A chat's next turn would skip that token, and the model would read a reply with its last word
    missing."""
    borrow_cache(decoder, request, [Request([], 0, cache=other.cache, cached_ids=other.tokens) for other in kept])


# serve

for_serve = Mistakes()


def _serve_with(
    *arguments: Any, fill: bool = False, static: bool = False, keep_late: bool = False
) -> Iterator[tuple[Request, int]]:
    """`serve`, with other rules for admitting and keeping requests."""
    decoder, requests, kept, batch_size, stop_ids = arguments
    waiting, running = list(requests), list[Request]()
    while waiting or running:
        room = 0 if static and running else batch_size - len(running)
        for request in waiting[: room if fill else min(room, 1)]:
            borrow_cache(decoder, request, kept)
            running.append(waiting.pop(0))
            if not keep_late:
                kept.append(request)
        batch = list(running)
        yield from step(decoder, running, stop_ids)
        if keep_late:
            kept.extend(request for request in batch if request not in running)


@for_serve("static batches")
def _static(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit no request until the whole batch has finished. The replies are right, but a short reply leaves its
    place empty until the longest reply has ended."""
    return _serve_with(*arguments, fill=True, static=True)


@for_serve("several admitted in a step")
def _flood(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit several requests in one step. A request has no cache to lend until after its first step, so each of
    those requests would compute the shared system message for itself."""
    return _serve_with(*arguments, fill=True)


@for_serve("kept only when finished")
def _kept_late(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You add a request to `kept` only when it finishes, so no request can borrow from it while it runs. Also, a reply
    that is cut short by a stop string never finishes, so its chat would lose its cache."""
    return _serve_with(*arguments, keep_late=True)


@for_serve("end token yielded")
def _end_token_yielded(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You yield the end token like any other token, so users would see `<|im_end|>` after every answer. A token in
    `stop_ids` retires its request, and is neither recorded nor yielded."""
    decoder, requests, kept, batch_size, _ = arguments
    return serve(decoder, requests, kept, batch_size, set())


@for_serve("nothing yielded until the end")
def _all_at_once(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You run all the steps before you yield anything. No user would see a word until the whole queue was done, and a
    stop string could not end a reply early."""
    yield from list(serve(*arguments))


# stream_text

for_stream_text = Mistakes()


@for_stream_text("nothing held back")
def _hasty(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You show text that may yet become a stop string. A stream can't take text back, so replies would end with the
    first part of a stop string."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: text.rstrip(HALF))


@for_stream_text("half a character shown")
def _halves(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You showed a character before its last token had arrived. Japanese, emoji and some accented letters would appear
    as replacement characters."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops))


@for_stream_text("held text never shown")
def _no_flush(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """When the tokens run out, the text that you held back can no longer become a stop string, so you must yield it.
    Otherwise replies would lose their last few letters."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text.rstrip(HALF), stops), flush=False)


@for_stream_text("tokens read to the end")
def _drained(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You take all the tokens before you yield any text. Each token costs a forward pass, so the user would wait for
    the whole reply, and even for the tokens after the stop string."""
    yield from stream_text(tokenizer, list(tokens), stops)


@for_stream_text("tokens decoded one by one")
def _one_by_one(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You decode each token alone, so the two halves of a character never join. Japanese, emoji and some accented
    letters would appear as replacement characters. Decode the whole reply each time."""
    piecemeal = SimpleNamespace(decode=lambda ids: "".join(tokenizer.decode([token]) for token in ids))
    return stream_text(piecemeal, tokens, stops)


@for_stream_text("stripped after holding back")
def _stripped_late(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You show the start of a stop string when half a character follows it, and a stream can't take that text back.
    Strip the replacement character first, and then call `safe_to_show`."""
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops).rstrip(HALF))


# send

for_send = Mistakes()


def _sent_with(view: Callable[[Messages], Messages], messages: Messages, text: str, *rest: Any) -> str:
    """`send`, with `view` choosing what the model sees."""
    encode, complete, _ = rest
    prompt = encode(view([*messages, {"role": "user", "content": text}]))
    return send(messages, text, encode, lambda _: complete(prompt), 0)


@for_send("system message dropped")
def _no_system(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The prompt has lost its system message. The bot would forget its instructions."""
    return _sent_with(lambda chat: window(chat, encode, budget)[1:], messages, text, encode, complete, budget)


@for_send("turn taken for a message")
def _half_turns(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """`first_kept_turn` counts turns, but you used its result to count messages. A turn has two messages, so you drop
    only half as much as you should, and the window may open with a reply that has no question."""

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
    """After a Ctrl-C the question is still in `messages`, with no reply, so every later turn would pair a reply with
    the wrong question. Add the question only when there is a reply: `except Exception` does not catch Ctrl-C."""
    messages.append({"role": "user", "content": text})
    reply = complete(encode(window(messages, encode, budget)))
    messages.append({"role": "assistant", "content": reply})
    return reply


@for_send("caller's messages unchanged")
def _forgetful(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The caller's list has not grown, so the bot would remember nothing. Change that list with `append` or `+=`:
    `messages = ...` would only rebind your own name."""
    return send(list(messages), text, encode, complete, budget)


@for_send("history thrown away")
def _trimmed(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You removed the old turns from `messages`. They should leave only the prompt: the user would lose the start
    of their chat."""
    kept = window([*messages, {"role": "user", "content": text}], encode, budget)[:-1]
    reply = send(messages, text, encode, complete, budget)
    messages[:-2] = kept
    return reply
