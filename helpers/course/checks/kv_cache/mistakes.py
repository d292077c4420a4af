"""Lesson 04's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.kv_cache.reference import (
    Config,
    attend,
    best_after,
    cache_bytes,
    cached_attention,
    generate_cached,
    rotate,
)
from helpers.course.short_decoder import LayerCache, ShortDecoder

# causal_mask

for_causal_mask = Mistakes()


@for_causal_mask("diagonal not shifted")
def _top_left(cached: int, new: int) -> Tensor:
    """Your triangle starts in the top left corner, as if nothing were cached. But row 0 belongs to the first new token,
    which may see every cached token. The model would read the prompt correctly, and then each token of the reply would
    see only the first token of the prompt."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril()


@for_causal_mask("a token can't see itself")
def _no_diagonal(cached: int, new: int) -> Tensor:
    """Each row stops one column too soon, so a token can't see its own key. The first token would see no key at all.
    Softmax then gives NaN (not a number), and the NaN spreads to every later token."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(cached - 1)


@for_causal_mask("the future is visible")
def _sees_ahead(cached: int, new: int) -> Tensor:
    """Every token may see every other token. That is right when there is only one new token. But the tokens of a prompt
    would see later tokens, which never happened in training, and the cache would fill with wrong keys and values."""
    return torch.ones(new, cached + new, dtype=torch.bool)


# attend

for_attend = Mistakes()


def _attend_with(weigh: Callable[[Tensor], Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention, with `weigh` in place of masking and softmax."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    return weigh(queries @ keys.mT / math.sqrt(queries.shape[-1])) @ values


@for_attend("scores not scaled")
def _unscaled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The scores are not divided by the square root of head_dim. Llama-3.1-8B's scores would be 11 times too large, and
    softmax would give nearly all the weight to one token."""
    return attend(queries * math.sqrt(queries.shape[-1]), keys, values, mask)


@for_attend("heads dealt out in turn")
def _tiled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Your heads use the kv heads in the order 0 1 0 1, which is what `repeat` gives. Neighbouring heads must share a
    kv head, in the order 0 0 1 1, which is what `repeat_interleave` gives. A model with one kv head would work, but
    Llama would write nonsense."""
    group = queries.shape[1] // keys.shape[1]
    return attend(queries, keys.repeat(1, group, 1, 1), values.repeat(1, group, 1, 1), mask)


@for_attend("zero for minus infinity")
def _zero_scores(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The hidden scores are set to 0. A score of 0 still gets some weight from softmax, so each token still sees later
    tokens. Set the hidden scores to minus infinity, which gets a weight of 0."""
    return _attend_with(lambda scores: (scores * mask).softmax(-1), queries, keys, values)


@for_attend("masked after softmax")
def _masked_late(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The hidden weights are set to 0 after softmax, so the other weights add up to less than 1. The results for a
    prompt's early tokens would be far too small. Mask the scores first, and then take softmax."""
    return _attend_with(lambda scores: scores.softmax(-1) * mask, queries, keys, values)


# rotate

for_rotate = Mistakes()


@for_rotate("positions counted from 0")
def _from_zero(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Each token is rotated by its index in `x`, and not by its entry in `positions`. `x` can be a piece from the
    middle of a text, and its tokens would then be rotated by the wrong angles."""
    return rotate(x, torch.arange(x.shape[2]), frequencies)


@for_rotate("neighbours paired")
def _interleaved(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Your pairs are neighbours: index 0 with index 1, and 2 with 3. The RoPE paper forms pairs in that way, but
    transformers' Llama weights pair the first half of a vector with the second half. The model would run, and write
    nonsense."""
    turned = rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1), positions, frequencies)
    return torch.stack(turned.chunk(2, dim=-1), dim=-1).flatten(-2)


@for_rotate("first half overwritten too soon")
def _overwritten(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The second half is computed from the first half's new numbers, but the formula needs the old numbers. The result
    is not a rotation, so a score would no longer depend only on the distance between two tokens."""
    angles = positions[:, None] * frequencies
    first, second = x.chunk(2, dim=-1)
    first = first * angles.cos() - second * angles.sin()
    return torch.cat([first, first * angles.sin() + second * angles.cos()], dim=-1)


@for_rotate("halves interleaved")
def _stacked(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The numbers are right, but the two numbers of each pair end up side by side. Your vectors would not line up with
    keys that transformers has rotated. Put each number back in the half that it came from."""
    return torch.stack(rotate(x, positions, frequencies).chunk(2, dim=-1), dim=-1).flatten(-2)


# cached_attention

for_cached_attention = Mistakes()


def _extend_and_attend(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache) -> Tensor:
    """`cached_attention`, with the rotation left to the caller."""
    return cached_attention(queries, keys, values, cache, torch.zeros(queries.shape[3] // 2))


@for_cached_attention("positions restart at 0")
def _restarted(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The new tokens get positions that start at 0, but their positions must follow those of the cached tokens. A
    reply's first token would be right, because the cache is empty during prefill. Every later token would be computed
    at position 0."""
    queries, keys = (rotate(x, torch.arange(x.shape[2]), frequencies) for x in (queries, keys))
    return _extend_and_attend(queries, keys, values, cache)


@for_cached_attention("cache not updated")
def _not_stored(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The result is right, but the cache is unchanged, so the model would forget the prompt after one token. Assign the
    longer tensors to `cache.keys` and `cache.values`."""
    return cached_attention(queries, keys, values, LayerCache(cache.keys, cache.values), frequencies)


@for_cached_attention("cached keys rotated again")
def _rotated_twice(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The cached keys are rotated along with the new keys. But the cached keys were already rotated when they were
    stored. They would rotate further at every step, and the model would lose the order of the words."""
    cache.keys = rotate(cache.keys, torch.arange(cache.keys.shape[2]), frequencies)
    return cached_attention(queries, keys, values, cache, frequencies)


@for_cached_attention("keys cached before they are rotated")
def _stored_raw(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The result is right, but the cache holds the new keys without their rotation. At later steps those keys would act
    as if they stood at position 0. Store the rotated keys."""
    unrotated = torch.cat([cache.keys, keys], dim=2)
    result = cached_attention(queries, keys, values, cache, frequencies)
    cache.keys = unrotated
    return result


@for_cached_attention("queries not rotated")
def _keys_only(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The keys are rotated, but the queries are not. A score depends on the distance between two tokens only if both
    vectors are rotated. Every query would act as if it stood at position 0."""
    positions = cache.keys.shape[2] + torch.arange(keys.shape[2])
    return _extend_and_attend(queries, rotate(keys, positions, frequencies), values, cache)


# generate_cached

for_generate_cached = Mistakes()


@for_generate_cached("right, but saves nothing")
def _saves_nothing(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but each step feeds the whole sequence to an empty cache. That is as slow as lesson 01's
    loop. Make the cache once, and feed only the tokens that it doesn't hold yet."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += generate_cached(decoder, prompt + reply, 1)
    return reply


@for_generate_cached("cached tokens fed again")
def _fed_again(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Each step feeds the whole sequence to a cache that already holds most of those tokens. The decoder appends every
    token that it is fed, so the model would read the prompt again at every step. After prefill, feed only the newest
    token."""
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(best_after(decoder, prompt + reply, cache))
    return reply


@for_generate_cached("one call too many")
def _extra_call(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but its last token is fed too, and the logits from that call are never used. Every reply
    would take one more call to the decoder than it needs."""
    return generate_cached(decoder, prompt, max_new_tokens + 1)[:-1]


@for_generate_cached("prompt's last token fed twice")
def _last_fed_twice(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Prefill feeds the prompt's last token, and your first decode step feeds that token again, so the model reads it
    twice. Choose the reply's first token from the logits that prefill returns."""
    cache = decoder.new_cache()
    best_after(decoder, prompt, cache)
    tokens = prompt[-1:]
    for _ in range(max_new_tokens):
        tokens.append(best_after(decoder, tokens[-1:], cache))
    return tokens[1:]


# cache_bytes

for_cache_bytes = Mistakes()


@for_cache_bytes("keys only")
def _half(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """Your result is half of the right size. Each layer holds two tensors: keys and values. A server that was planned
    with your result would run out of memory with only half of its users."""
    return cache_bytes(config, tokens, batch, dtype) // 2


@for_cache_bytes("query heads counted")
def _query_heads(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """Your result counts every head, but the cache holds keys and values only for the kv heads. The result is 4 times
    too large for Llama-3.1-8B, and 71 times too large for Falcon-7B."""
    unshared = {"multi_query": False, "num_key_value_heads": config["num_attention_heads"]}
    return cache_bytes({**config, **unshared}, tokens, batch, dtype)


@for_cache_bytes("multi_query overlooked")
def _no_multi_query(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """Your result is the same whether or not `multi_query` is true. Falcon-7B uses that field to say that it has one kv
    head, so you would reserve 71 times the memory that its cache needs."""
    return cache_bytes({**config, "multi_query": False}, tokens, batch, dtype)


@for_cache_bytes("one kv head by default")
def _one_by_default(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """When a config doesn't mention kv heads, every head has its own kv head. Your result counts only one kv head in
    that case. Llama-2-7B's cache would be 32 times as large as your result."""
    return cache_bytes({"num_key_value_heads": 1, **config}, tokens, batch, dtype)
