"""Lesson 04's right answers."""

from collections.abc import Mapping
from typing import Any

import torch

from helpers.course.short_decoder import LayerCache, ShortDecoder, attend, cached_attention, causal_mask, rotate

__all__ = ["attend", "cache_bytes", "cached_attention", "causal_mask", "generate_cached", "rotate"]


def generate_cached(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(best_after(decoder, reply[-1:] or prompt, cache))
    return reply


def best_after(decoder: ShortDecoder, ids: list[int], cache: list[LayerCache]) -> int:
    return int(decoder(torch.tensor([ids]), cache).argmax())


Config = Mapping[str, Any]


def cache_bytes(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    heads = config["num_attention_heads"]
    kv_heads = 1 if config.get("multi_query") else config.get("num_key_value_heads", heads)
    head_dim = config["hidden_size"] // heads
    return 2 * config["num_hidden_layers"] * batch * kv_heads * tokens * head_dim * dtype.itemsize
