"""Lesson 14's right answers."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.course.engine import Request, crop_cache, cut_at_stop, first_kept_turn, reusable_prefix, safe_to_show
from helpers.course.packed_decoder import packed_attention
from helpers.course.short_decoder import LayerCache, ShortDecoder

__all__ = ["borrow_cache", "packed_attention", "packed_logits", "send", "serve", "stream_text"]

Messages = list[dict[str, str]]


def packed_logits(decoder: ShortDecoder, requests: list[Request]) -> Float[Tensor, "request vocab"]:
    ends = accumulate(len(request.unfed) for request in requests)
    logits = feed(decoder, requests, [end - 1 for end in ends])
    for request in requests:
        request.cached_ids = request.tokens
    return logits


def feed(decoder: ShortDecoder, requests: list[Request], after: list[int]) -> Float[Tensor, "request vocab"]:
    ids, counts = [token for request in requests for token in request.unfed], [len(r.unfed) for r in requests]
    layers = [list(zip(caches, counts, strict=True)) for caches in zip(*(r.cache for r in requests), strict=True)]
    return decoder(torch.tensor([ids]), layers, after)[0]


def borrow_cache(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    lender, shared = best_lender(decoder, request, kept)
    take(request, [LayerCache(layer.keys, layer.values) for layer in lender.cache], shared)


def best_lender(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> tuple[Request, int]:
    nobody = Request([], 0, cache=decoder.new_cache())
    offers = [(other, reusable_prefix(other.cached_ids, request.prompt)) for other in (nobody, *kept)]
    return max(offers, key=lambda offer: offer[1])


def take(request: Request, cache: list[LayerCache], shared: int) -> None:
    crop_cache(cache, shared)
    request.cache, request.cached_ids = cache, request.prompt[:shared]


def serve(
    decoder: ShortDecoder, requests: list[Request], kept: MutableSequence[Request], batch_size: int, stop_ids: set[int]
) -> Iterator[tuple[Request, int]]:
    waiting: list[Request] = list(requests)
    running: list[Request] = []
    while waiting or running:
        if waiting and len(running) < batch_size:
            running.append(waiting.pop(0))
            borrow_cache(decoder, running[-1], kept)
            kept.append(running[-1])
        yield from step(decoder, running, stop_ids)


def step(decoder: ShortDecoder, running: list[Request], stop_ids: set[int]) -> Iterator[tuple[Request, int]]:
    for request, logits in zip(list(running), packed_logits(decoder, running), strict=True):
        token = request.choose(logits)
        if token not in stop_ids:
            request.reply.append(token)
            yield request, token
        if token in stop_ids or len(request.reply) == request.max_new_tokens:
            running.remove(request)


HALF = "\ufffd"


def stream_text(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    return stream_pieces(tokenizer, tokens, stops, lambda text: safe_to_show(text.rstrip(HALF), stops))


def stream_pieces(
    tokenizer: Any, tokens: Iterable[int], stops: list[str], safe_part: Callable[[str], str], flush: bool = True
) -> Iterator[str]:
    reply, text, shown = [], "", ""
    for token in tokens:
        reply.append(token)
        text, stopped = cut_at_stop(tokenizer.decode(reply), stops)
        if stopped:
            flush = True
            break
        piece = safe_part(text)[len(shown) :]
        shown += piece
        yield piece
    if flush:
        yield text[len(shown) :]


Encode = Callable[[Messages], list[int]]
Complete = Callable[[list[int]], str]


def send(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    question = {"role": "user", "content": text}
    reply = complete(encode(window([*messages, question], encode, budget)))
    messages += [question, {"role": "assistant", "content": reply}]
    return reply


def window(messages: Messages, encode: Encode, budget: int) -> Messages:
    turns = [messages[start : start + 2] for start in range(1, len(messages), 2)]
    first = first_kept_turn([len(encode(turn)) for turn in turns], budget)
    return messages[:1] + messages[1 + 2 * first :]
