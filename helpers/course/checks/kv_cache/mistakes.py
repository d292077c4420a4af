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
    causal_mask,
    generate_cached,
    rotate,
)
from helpers.course.short_decoder import LayerCache, ShortDecoder

# rotate

for_rotate = Mistakes()


@for_rotate("positions counted from 0")
def _from_zero(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You numbered the tokens yourself and ignored `positions`. With a cache, tokens arrive one at a time, so every
    token of a reply would claim to be the first of the text."""
    return rotate(x, torch.arange(x.shape[2]), frequencies)


@for_rotate("neighbours paired")
def _interleaved(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You paired number 0 with 1, and 2 with 3. That is how the RoPE paper does it, but transformers' Llama weights
    pair each number of the first half with its twin in the second. The model would run, and write nonsense."""
    turned = rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1), positions, frequencies)
    return torch.stack(turned.chunk(2, dim=-1), dim=-1).flatten(-2)


@for_rotate("turned backwards")
def _backwards(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The signs of your two sines are swapped, so each pair turns the other way. A token three places back would
    look to the model like one three places ahead, which it has never seen."""
    return rotate(x, -positions, frequencies)


@for_rotate("first half overwritten too soon")
def _overwritten(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You worked out the second half from the first half's new value. Both need the old one. The result is no
    longer a rotation, so attention scores would drift as the text grows."""
    angles = positions[:, None] * frequencies
    first, second = x.chunk(2, dim=-1)
    first = first * angles.cos() - second * angles.sin()
    return torch.cat([first, first * angles.sin() + second * angles.cos()], dim=-1)


@for_rotate("halves interleaved")
def _stacked(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The numbers are right, but you put each pair side by side. They would not line up with keys that transformers
    has rotated. Each goes back to the half that it came from: use `cat`, and not `stack`."""
    return torch.stack(rotate(x, positions, frequencies).chunk(2, dim=-1), dim=-1).flatten(-2)


# causal_mask

for_causal_mask = Mistakes()


@for_causal_mask("diagonal not shifted")
def _top_left(cached: int, new: int) -> Tensor:
    """Your triangle starts in the top left corner, as if nothing were cached. Row 0 is the token at position
    `cached`. The prompt would be read correctly, and then each token of the reply would see only the prompt's first."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril()


@for_causal_mask("a token can't see itself")
def _no_diagonal(cached: int, new: int) -> Tensor:
    """You stopped one column short. The very first token would see nothing at all, and softmax over nothing is NaN,
    which then spreads to every token."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(cached - 1)


@for_causal_mask("the future is visible")
def _sees_ahead(cached: int, new: int) -> Tensor:
    """You let every token see every other. That is right for one new token, but a prompt's tokens would look ahead,
    which they never could in training, and the cache would fill with wrong keys."""
    return torch.ones(new, cached + new, dtype=torch.bool)


@for_causal_mask("True and False swapped")
def _inverted(cached: int, new: int) -> Tensor:
    """You marked what is hidden. Here, as in torch's `scaled_dot_product_attention`, True means "may see".
    Each token would see only its future, and the last would see nothing and give NaN."""
    return ~causal_mask(cached, new)


@for_causal_mask("floats for booleans")
def _float_mask(cached: int, new: int) -> Tensor:
    """The pattern is right, but it is made of floats. torch's attention adds a float mask to the scores, so 0.0
    would hide nothing, and with no error. Use `dtype=torch.bool`."""
    return causal_mask(cached, new).float()


@for_causal_mask("one token ahead is visible")
def _one_ahead(cached: int, new: int) -> Tensor:
    """You went one column too far. Each token of a prompt would see the very token that it is to predict, and the
    cache would fill with wrong keys."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(cached + 1)


@for_causal_mask("diagonal shifted by the new tokens")
def _shifted_by_new(cached: int, new: int) -> Tensor:
    """Row 0 is the token at position `cached`, so that is the shift, and not `new`. A prompt would see its own future,
    and each token of the reply only the prompt's first two."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(new)


# attend

for_attend = Mistakes()


def _attend_with(weigh: Callable[[Tensor], Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention, with `weigh` in place of masking and softmax."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    return weigh(queries @ keys.mT / math.sqrt(queries.shape[-1])) @ values


@for_attend("scores not scaled")
def _unscaled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You left out the division by the square root of head_dim. Llama-3.1-8B's scores would be 11 times too large,
    and each head would attend to one token alone."""
    return attend(queries * math.sqrt(queries.shape[-1]), keys, values, mask)


@for_attend("heads dealt out in turn")
def _tiled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You repeated the kv heads as 0 1 0 1, which is what `repeat` does. Neighbouring heads share: 0 0 1 1, which is
    `repeat_interleave`. Falcon-7B, with one kv head, would work, and Llama would write nonsense."""
    group = queries.shape[1] // keys.shape[1]
    return attend(queries, keys.repeat(1, group, 1, 1), values.repeat(1, group, 1, 1), mask)


@for_attend("groups not handled")
def _ungrouped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You multiplied queries by keys as they came. That works with one kv head, or with one for each head, but
    Llama-3.1-8B has 32 heads and 8 kv heads, and would crash. Give each head its group's keys and values first."""
    return (queries @ keys.mT / math.sqrt(queries.shape[-1])).masked_fill(~mask, -math.inf).softmax(-1) @ values


@for_attend("mask ignored")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Your result doesn't depend on the mask. `masked_fill` returns a new tensor: did you keep it? A prompt's tokens
    would look ahead, and the cache would fill with wrong keys."""
    return attend(queries, keys, values, torch.ones_like(mask))


@for_attend("zero for minus infinity")
def _zero_scores(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You set the hidden scores to 0, which is an ordinary score, so the future still leaks in. Only minus infinity
    becomes a weight of 0."""
    return _attend_with(lambda scores: (scores * mask).softmax(-1), queries, keys, values)


@for_attend("masked after softmax")
def _masked_late(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You zeroed the weights after softmax, so those that are left add up to less than 1. A prompt's early tokens
    would gather almost nothing. Mask the scores, and then take softmax."""
    return _attend_with(lambda scores: scores.softmax(-1) * mask, queries, keys, values)


@for_attend("mask inverted")
def _allowed_hidden(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You hid the scores where the mask is True, and True means "may see". The newest token is left with nothing,
    which gives NaN. Fill where `~mask`."""
    return _attend_with(lambda scores: scores.masked_fill(mask, -math.inf).softmax(-1), queries, keys, values)


@for_attend("square root forgotten")
def _overscaled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You divided by head_dim, and not by its square root. Llama-3.1-8B's scores would be 11 times too small, and each
    head would attend to every token about equally."""
    return attend(queries / math.sqrt(queries.shape[-1]), keys, values, mask)


@for_attend("softmax along the heads")
def _across_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The scores have four axes, and axis 1 is `head`. Heads would compete, where keys should. Use `dim=-1`."""
    return _attend_with(lambda scores: scores.masked_fill(~mask, -math.inf).softmax(1), queries, keys, values)


# cached_attention

for_cached_attention = Mistakes()


def _extend_and_attend(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache) -> Tensor:
    """`cached_attention`, with the rotation left to the caller."""
    return cached_attention(queries, keys, values, cache, torch.zeros(queries.shape[3] // 2))


def _new_positions(queries: Tensor, cache: LayerCache) -> Tensor:
    return cache.keys.shape[2] + torch.arange(queries.shape[2])


@for_cached_attention("positions restart at 0")
def _restarted(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You numbered the new tokens from 0. They come after the cached ones. A reply's first token would be right,
    because the cache is empty then, and the rest would fall apart."""
    queries, keys = (rotate(x, torch.arange(x.shape[2]), frequencies) for x in (queries, keys))
    return _extend_and_attend(queries, keys, values, cache)


@for_cached_attention("cache not updated")
def _not_stored(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The result is right, but the cache is as it was: `torch.cat` returns a new tensor, which you must assign to
    `cache.keys` or `cache.values`. The model would forget the prompt after one token."""
    return cached_attention(queries, keys, values, LayerCache(cache.keys, cache.values), frequencies)


@for_cached_attention("cached keys rotated again")
def _rotated_twice(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You joined the keys and then rotated them all. The cached ones were rotated when they went in, so they would
    turn further at every step, and the model would lose the order of its words."""
    cache.keys = rotate(cache.keys, torch.arange(cache.keys.shape[2]), frequencies)
    return cached_attention(queries, keys, values, cache, frequencies)


@for_cached_attention("queries not rotated")
def _keys_only(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You rotated the keys and not the queries. A score depends on the distance between two tokens only if both
    have turned, so every token would ask as if it stood at position 0."""
    return _extend_and_attend(queries, rotate(keys, _new_positions(queries, cache), frequencies), values, cache)


@for_cached_attention("values rotated")
def _values_too(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You rotated the values too. Position decides how much a token is attended to, and not what it hands over.
    Every layer would get scrambled input."""
    values = rotate(values, _new_positions(queries, cache), frequencies)
    return cached_attention(queries, keys, values, cache, frequencies)


@for_cached_attention("cache written but not read")
def _not_read(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The cache is right, but you attended to the new keys and values alone. Each token of a reply would see only
    itself."""
    result = cached_attention(
        queries, keys, values, LayerCache(cache.keys[:, :, :0], cache.values[:, :, :0]), frequencies
    )
    cached_attention(queries, keys, values, cache, frequencies)
    return result


@for_cached_attention("positions one too high")
def _one_too_high(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """Positions count from 0, so after 5 cached tokens comes position 5. With a cache that other code had filled, the
    model would sense a missing token at the join."""
    queries, keys = (rotate(x, _new_positions(x, cache) + 1, frequencies) for x in (queries, keys))
    return _extend_and_attend(queries, keys, values, cache)


# generate_cached

for_generate_cached = Mistakes()


@for_generate_cached("right, but saves nothing")
def _saves_nothing(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but each step starts an empty cache and feeds the whole sequence. That is lesson 01's
    loop, and just as slow. Make the cache once, before the loop."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += generate_cached(decoder, prompt + reply, 1)
    return reply


@for_generate_cached("cached tokens fed again")
def _fed_again(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You kept the cache and still fed the whole sequence. The decoder appends all that it is fed, so the model
    would read the prompt once more at every step. Feed only what the cache lacks."""
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(best_after(decoder, prompt + reply, cache))
    return reply


@for_generate_cached("a new cache at every step")
def _cache_lost(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You feed one token at a time, but to an empty cache. The model would forget the question after one word."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += generate_cached(decoder, reply[-1:] or prompt, 1)
    return reply


@for_generate_cached("prompt fed token by token")
def _no_prefill(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but you fed the prompt one token at a time. Each call reads all of the model's weights,
    so a long prompt would take many times longer than in one call."""
    cache = decoder.new_cache()
    reply = [best_after(decoder, [token], cache) for token in prompt][-1:]
    while len(reply) < max_new_tokens:
        reply.append(best_after(decoder, reply[-1:], cache))
    return reply


@for_generate_cached("one call too many")
def _extra_call(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but you fed its last token too, for logits that nobody uses. Every reply would pay for
    one more pass through the model."""
    return generate_cached(decoder, prompt, max_new_tokens + 1)[:-1]


@for_generate_cached("reply fed again")
def _reply_fed_again(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You feed the whole reply at each step, and the cache has all but its newest token already. The model would read
    its own words as a stutter, and carry that on."""
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(best_after(decoder, reply or prompt, cache))
    return reply


@for_generate_cached("prompt's last token fed twice")
def _last_fed_twice(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Prefill has fed the prompt's last token, and you began decoding with it again. The model would read it doubled.
    Prefill's own logits give the reply's first token."""
    cache = decoder.new_cache()
    best_after(decoder, prompt, cache)
    tokens = prompt[-1:]
    for _ in range(max_new_tokens):
        tokens.append(best_after(decoder, tokens[-1:], cache))
    return tokens[1:]


@for_generate_cached("first token lost")
def _first_lost(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The token that prefill chose was fed back, but never joined the reply. Every answer would lack its first
    word."""
    return generate_cached(decoder, prompt, max_new_tokens + 1)[1:]


@for_generate_cached("argmax of one number")
def _one_logit(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The decoder returns `[1, vocab]`, with no axis for positions. `[0, -1]` is then a single logit, whose argmax is
    always 0."""
    return [0 for _ in generate_cached(decoder, prompt, max_new_tokens)]


# cache_bytes

for_cache_bytes = Mistakes()


@for_cache_bytes("keys only")
def _half(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted the keys and forgot the values. A server planned on this figure would run out of memory with half
    of its users on board."""
    return cache_bytes(config, tokens, batch, dtype) // 2


@for_cache_bytes("query heads counted")
def _query_heads(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted every head, and the cache holds only the kv heads. That is 4 times too much for Llama-3.1-8B, and
    71 times for Falcon-7B."""
    unshared = {"multi_query": False, "num_key_value_heads": config["num_attention_heads"]}
    return cache_bytes({**config, **unshared}, tokens, batch, dtype)


@for_cache_bytes("multi_query overlooked")
def _no_multi_query(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """Falcon-7B has no `num_key_value_heads`: it says `multi_query` for its one kv head. You would set aside
    71 times the memory that it needs."""
    return cache_bytes({**config, "multi_query": False}, tokens, batch, dtype)


@for_cache_bytes("numbers, not bytes")
def _elements(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted the numbers in the cache. Each takes `dtype.itemsize` bytes, so the real cache would be two or
    four times your figure."""
    return cache_bytes(config, tokens, batch, torch.int8)


@for_cache_bytes("one row only")
def _one_row(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You left out the batch. Rows share the weights, but each has a cache of its own, which is why it is the cache
    that limits how many users fit on a card."""
    return cache_bytes(config, tokens, 1, dtype)


@for_cache_bytes("multi_query's value not read")
def _present_is_true(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """`multi_query` can be there and false. You would plan for one kv head where every head has its own, and run out
    of memory."""
    return cache_bytes({**config, "multi_query": "multi_query" in config}, tokens, batch, dtype)


@for_cache_bytes("one kv head by default")
def _one_by_default(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """A config that says nothing of sharing has a kv head for each head, and not one in all. Llama-2-7B's cache would
    be 32 times your figure."""
    return cache_bytes({"num_key_value_heads": 1, **config}, tokens, batch, dtype)
