"""Lesson 05's right answers."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.course.short_decoder import LayerCache, ShortDecoder, crop_cache
from helpers.decoding.prefix import reusable_prefix
from helpers.text.window import first_kept_turn

__all__ = ["catch_up", "chat_reply", "crop_cache", "first_kept_turn", "reusable_prefix"]

Cache = list[LayerCache]


def catch_up(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Float[Tensor, " vocab"]:
    shared = reusable_prefix(cached_ids, ids)
    del cached_ids[shared:]
    crop_cache(cache, shared)
    logits = feed(decoder, cache, ids[shared:])
    cached_ids.extend(ids[shared:])
    return logits


def feed(decoder: ShortDecoder, cache: Cache, ids: list[int]) -> Float[Tensor, " vocab"]:
    return decoder(torch.tensor([ids]), cache)[0]


def chat_reply(
    decoder: ShortDecoder,
    tokenizer: Any,
    cache: Cache,
    cached_ids: list[int],
    prompt: str,
    max_new_tokens: int,
    stop: str,
) -> str:
    reply = continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), max_new_tokens, stop)
    return reply.partition(stop)[0]


def continue_reply(
    decoder: ShortDecoder,
    tokenizer: Any,
    cache: Cache,
    cached_ids: list[int],
    ids: list[int],
    limit: int,
    stop: str,
    finds: Callable[[str, str], bool] = str.__contains__,
) -> str:
    """The greedy reply to `ids`, up to the token that completes `stop`."""
    reply: list[int] = []
    while len(reply) < limit and not finds(tokenizer.decode(reply), stop):
        token = int(catch_up(decoder, cache, cached_ids, ids + reply).argmax())
        if token == tokenizer.eos_token_id:
            break
        reply.append(token)
    return tokenizer.decode(reply)
