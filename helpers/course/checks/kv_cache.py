"""Lesson 04: the KV cache."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, mistake, require, require_tensor
from helpers.course.checks import props
from helpers.course.model_configs import CONFIGS, make_config
from helpers.course.short_decoder import LayerCache, ShortDecoder, attend, cached_attention, causal_mask, rotate

DECODER = ShortDecoder(props.model("llama"))


def noise(rng: random.Random, *shape: int) -> Tensor:
    """Random numbers that are short to print."""
    return torch.randn(shape, generator=props.generator(rng)).round(decimals=1)


def _one_head(*rows: list[float]) -> Tensor:
    return torch.tensor([[rows]], dtype=torch.float32)


def _frequencies(head_dim: int) -> Tensor:
    return 0.5 ** torch.arange(head_dim // 2)


# rotate


def _draw_rotation(rng: random.Random) -> Case:
    seq, head_dim, start = rng.randint(1, 4), rng.choice([2, 4, 8]), rng.randint(0, 20)
    x = noise(rng, rng.randint(1, 2), rng.randint(1, 3), seq, head_dim)
    return x, torch.arange(start, start + seq), _frequencies(head_dim) * rng.choice([1.0, 0.3])


@mistake("positions counted from 0")
def _from_zero(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You numbered the tokens yourself and ignored `positions`. With a cache, tokens arrive one at a time, so every
    token of a reply would claim to be the first of the text."""
    return rotate(x, torch.arange(x.shape[2]), frequencies)


@mistake("neighbours paired")
def _interleaved(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You paired number 0 with 1, and 2 with 3. That is how the RoPE paper does it, but transformers' Llama weights
    pair each number of the first half with its twin in the second. The model would run, and write nonsense."""
    turned = rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1), positions, frequencies)
    return torch.stack(turned.chunk(2, dim=-1), dim=-1).flatten(-2)


@mistake("turned backwards")
def _backwards(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The signs of your two sines are swapped, so each pair turns the other way. A token three places back would
    look to the model like one three places ahead, which it has never seen."""
    return rotate(x, -positions, frequencies)


@mistake("first half overwritten too soon")
def _overwritten(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """You worked out the second half from the first half's new value. Both need the old one. The result is no
    longer a rotation, so attention scores would drift as the text grows."""
    angles = positions[:, None] * frequencies
    first, second = x.chunk(2, dim=-1)
    first = first * angles.cos() - second * angles.sin()
    return torch.cat([first, first * angles.sin() + second * angles.cos()], dim=-1)


@mistake("halves interleaved")
def _stacked(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The numbers are right, but you put each pair side by side. They would not line up with keys that transformers
    has rotated. Each goes back to the half that it came from: use `cat`, and not `stack`."""
    return torch.stack(rotate(x, positions, frequencies).chunk(2, dim=-1), dim=-1).flatten(-2)


_QUARTER_TURN = torch.tensor([math.pi / 2])

ROTATE = Exercise(
    reference=rotate,
    examples=[
        (_one_head([1, 0], [1, 0]), torch.tensor([0, 1]), torch.tensor([0.5])),
        (_one_head([1, 2]), torch.tensor([1]), _QUARTER_TURN),
        (_one_head([1, 2, 3, 4]), torch.tensor([2]), torch.tensor([math.pi / 4, 0])),
        (noise(random.Random(0), 2, 3, 2, 6), torch.tensor([5, 6]), _frequencies(6)),
    ],
    draw=_draw_rotation,
    mistakes=[_from_zero, _interleaved, _backwards, _overwritten, _stacked],
    forbids=["apply_rotary_pos_emb"],
)


# causal_mask


def _observe_mask(answer: Callable[..., Any], cached: int, new: int) -> Tensor:
    mask = require_tensor(answer(cached, new), [new, cached + new])
    upper = new > 1 and mask[:, cached:].bool().equal(causal_mask(0, new).T)
    require(not upper, "You kept the upper triangle, so each token sees those after it. The lower one is `tril`.")
    return mask


@mistake("diagonal not shifted")
def _top_left(cached: int, new: int) -> Tensor:
    """Your triangle starts in the top left corner, as if nothing were cached. Row 0 is the token at position
    `cached`. The prompt would be read correctly, and then each token of the reply would see only the prompt's first."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril()


@mistake("a token can't see itself")
def _no_diagonal(cached: int, new: int) -> Tensor:
    """You stopped one column short. The very first token would see nothing at all, and softmax over nothing is NaN,
    which then spreads to every token."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(cached - 1)


@mistake("the future is visible")
def _sees_ahead(cached: int, new: int) -> Tensor:
    """You let every token see every other. That is right for one new token, but a prompt's tokens would look ahead,
    which they never could in training, and the cache would fill with wrong keys."""
    return torch.ones(new, cached + new, dtype=torch.bool)


@mistake("True and False swapped")
def _inverted(cached: int, new: int) -> Tensor:
    """You marked what is hidden. Here, as in torch's `scaled_dot_product_attention`, True means "may see".
    Each token would see only its future, and the last would see nothing and give NaN."""
    return ~causal_mask(cached, new)


@mistake("floats for booleans")
def _float_mask(cached: int, new: int) -> Tensor:
    """The pattern is right, but it is made of floats. torch's attention adds a float mask to the scores, so 0.0
    would hide nothing, and with no error. Use `dtype=torch.bool`."""
    return causal_mask(cached, new).float()


@mistake("one token ahead is visible")
def _one_ahead(cached: int, new: int) -> Tensor:
    """You went one column too far. Each token of a prompt would see the very token that it is to predict, and the
    cache would fill with wrong keys."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(cached + 1)


@mistake("diagonal shifted by the new tokens")
def _shifted_by_new(cached: int, new: int) -> Tensor:
    """Row 0 is the token at position `cached`, so that is the shift, and not `new`. A prompt would see its own future,
    and each token of the reply only the prompt's first two."""
    return torch.ones(new, cached + new, dtype=torch.bool).tril(new)


CAUSAL_MASK = Exercise(
    reference=causal_mask,
    examples=[(0, 3), (3, 1), (2, 2), (0, 1)],
    draw=lambda rng: (rng.randint(0, 9), rng.randint(1, 6)),
    run=_observe_mask,
    mistakes=[_top_left, _no_diagonal, _sees_ahead, _inverted, _float_mask, _one_ahead, _shifted_by_new],
    note="A row is a new token, and a column is a key. 1 is True: may see.",
)


# attend


def _heads(rng: random.Random, batch: int, heads: int, kv_heads: int, cached: int, new: int, head_dim: int) -> Case:
    keys, values = (noise(rng, batch, kv_heads, cached + new, head_dim) for _ in range(2))
    return noise(rng, batch, heads, new, head_dim), keys, values, causal_mask(cached, new)


def _draw_heads(rng: random.Random) -> Case:
    kv_heads, group = rng.randint(1, 3), rng.randint(1, 3)
    cached, new = rng.randint(0, 4), rng.randint(1, 4)
    return _heads(rng, rng.randint(1, 2), kv_heads * group, kv_heads, cached, new, rng.choice([2, 4, 8]))


def _by_head(name: str, x: Tensor, head: str) -> dict[str, Tensor]:
    """Split a tensor into grids that can be drawn, if it is one row of a few heads."""
    if x.shape[0] > 1 or not 1 < x.shape[1] <= 4:
        return {name: x}
    return {f"{name}, {head} {index}": grid for index, grid in enumerate(x[0])}


def _observe_heads(answer: Callable[..., Any], queries: Tensor, *rest: Tensor) -> dict[str, Tensor]:
    return _by_head("result", require_tensor(answer(queries, *rest), queries.shape), "head")


def _show_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> dict[str, Tensor]:
    shared = _by_head("keys", keys, "kv head") | _by_head("values", values, "kv head")
    return _by_head("queries", queries, "head") | shared | {"mask": mask}


def _attend_with(weigh: Callable[[Tensor], Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention, with `weigh` in place of masking and softmax."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    return weigh(queries @ keys.mT / math.sqrt(queries.shape[-1])) @ values


@mistake("scores not scaled")
def _unscaled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You left out the division by the square root of head_dim. Llama-3.1-8B's scores would be 11 times too large,
    and each head would attend to one token alone."""
    return attend(queries * math.sqrt(queries.shape[-1]), keys, values, mask)


@mistake("heads dealt out in turn")
def _tiled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You repeated the kv heads as 0 1 0 1, which is what `repeat` does. Neighbouring heads share: 0 0 1 1, which is
    `repeat_interleave`. Falcon-7B, with one kv head, would work, and Llama would write nonsense."""
    group = queries.shape[1] // keys.shape[1]
    return attend(queries, keys.repeat(1, group, 1, 1), values.repeat(1, group, 1, 1), mask)


@mistake("groups not handled")
def _ungrouped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You multiplied queries by keys as they came. That works with one kv head, or with one for each head, but
    Llama-3.1-8B has 32 heads and 8 kv heads, and would crash. Give each head its group's keys and values first."""
    return (queries @ keys.mT / math.sqrt(queries.shape[-1])).masked_fill(~mask, -math.inf).softmax(-1) @ values


@mistake("mask ignored")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Your result doesn't depend on the mask. `masked_fill` returns a new tensor: did you keep it? A prompt's tokens
    would look ahead, and the cache would fill with wrong keys."""
    return attend(queries, keys, values, torch.ones_like(mask))


@mistake("zero for minus infinity")
def _zero_scores(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You set the hidden scores to 0, which is an ordinary score, so the future still leaks in. Only minus infinity
    becomes a weight of 0."""
    return _attend_with(lambda scores: (scores * mask).softmax(-1), queries, keys, values)


@mistake("masked after softmax")
def _masked_late(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You zeroed the weights after softmax, so those that are left add up to less than 1. A prompt's early tokens
    would gather almost nothing. Mask the scores, and then take softmax."""
    return _attend_with(lambda scores: scores.softmax(-1) * mask, queries, keys, values)


@mistake("mask inverted")
def _allowed_hidden(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You hid the scores where the mask is True, and True means "may see". The newest token is left with nothing,
    which gives NaN. Fill where `~mask`."""
    return _attend_with(lambda scores: scores.masked_fill(mask, -math.inf).softmax(-1), queries, keys, values)


@mistake("square root forgotten")
def _overscaled(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """You divided by head_dim, and not by its square root. Llama-3.1-8B's scores would be 11 times too small, and each
    head would attend to every token about equally."""
    return attend(queries / math.sqrt(queries.shape[-1]), keys, values, mask)


@mistake("softmax along the heads")
def _across_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The scores have four axes, and axis 1 is `head`. Heads would compete, where keys should. Use `dim=-1`."""
    return _attend_with(lambda scores: scores.masked_fill(~mask, -math.inf).softmax(1), queries, keys, values)


_TWO_KEYS, _TWO_VALUES = _one_head([0, 0], [1, 1]), _one_head([10, 0], [0, 10])

ATTEND = Exercise(
    reference=attend,
    examples=[
        (_one_head([1, 1]), _TWO_KEYS, _TWO_VALUES, causal_mask(1, 1)),
        (_one_head([1, 1], [1, 1]), _TWO_KEYS, _TWO_VALUES, causal_mask(0, 2)),
        _heads(random.Random(0), batch=1, heads=4, kv_heads=2, cached=1, new=1, head_dim=2),
        _heads(random.Random(1), batch=2, heads=6, kv_heads=2, cached=2, new=3, head_dim=4),
    ],
    draw=_draw_heads,
    run=_observe_heads,
    shown=_show_heads,
    mistakes=[
        _unscaled,
        _tiled,
        _ungrouped,
        _unmasked,
        _zero_scores,
        _masked_late,
        _allowed_hidden,
        _overscaled,
        _across_heads,
    ],
    forbids=["scaled_dot_product_attention", "eager_attention_forward", "sdpa_attention_forward"],
)


# cached_attention


def _after_some(heads: Case) -> Case:
    """Split the keys and values of a case for `attend` into the new ones and the cached ones."""
    queries, keys, values, _ = heads
    new = queries.shape[2]
    cached = keys[:, :, :-new], values[:, :, :-new]
    return queries, keys[:, :, -new:], values[:, :, -new:], cached, _frequencies(queries.shape[3])


def _observe_cache(
    answer: Callable[..., Any], queries: Tensor, keys: Tensor, values: Tensor, cached: Case, frequencies: Tensor
) -> dict[str, Any]:
    cache = LayerCache(*cached)
    result = answer(queries, keys, values, cache, frequencies)
    return {"result": result, "cache.keys": cache.keys, "cache.values": cache.values}


def _show_cache(queries: Tensor, keys: Tensor, values: Tensor, cached: Case, frequencies: Tensor) -> dict[str, Any]:
    names = ["cache.keys before", "cache.values before"]
    before = dict(zip(names, cached, strict=True)) if cached[0].numel() else {"tokens cached before": 0}
    return {"queries": queries, "keys": keys, "values": values, **before, "frequencies": frequencies}


def _extend_and_attend(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache) -> Tensor:
    """`cached_attention`, with the rotation left to the caller."""
    return cached_attention(queries, keys, values, cache, torch.zeros(queries.shape[3] // 2))


def _new_positions(queries: Tensor, cache: LayerCache) -> Tensor:
    return cache.keys.shape[2] + torch.arange(queries.shape[2])


@mistake("positions restart at 0")
def _restarted(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You numbered the new tokens from 0. They come after the cached ones. A reply's first token would be right,
    because the cache is empty then, and the rest would fall apart."""
    queries, keys = (rotate(x, torch.arange(x.shape[2]), frequencies) for x in (queries, keys))
    return _extend_and_attend(queries, keys, values, cache)


@mistake("cache not updated")
def _not_stored(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The result is right, but the cache is as it was: `torch.cat` returns a new tensor, which you must assign to
    `cache.keys` or `cache.values`. The model would forget the prompt after one token."""
    return cached_attention(queries, keys, values, LayerCache(cache.keys, cache.values), frequencies)


@mistake("cached keys rotated again")
def _rotated_twice(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You joined the keys and then rotated them all. The cached ones were rotated when they went in, so they would
    turn further at every step, and the model would lose the order of its words."""
    cache.keys = rotate(cache.keys, torch.arange(cache.keys.shape[2]), frequencies)
    return cached_attention(queries, keys, values, cache, frequencies)


@mistake("queries not rotated")
def _keys_only(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You rotated the keys and not the queries. A score depends on the distance between two tokens only if both
    have turned, so every token would ask as if it stood at position 0."""
    return _extend_and_attend(queries, rotate(keys, _new_positions(queries, cache), frequencies), values, cache)


@mistake("values rotated")
def _values_too(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """You rotated the values too. Position decides how much a token is attended to, and not what it hands over.
    Every layer would get scrambled input."""
    values = rotate(values, _new_positions(queries, cache), frequencies)
    return cached_attention(queries, keys, values, cache, frequencies)


@mistake("cache written but not read")
def _not_read(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """The cache is right, but you attended to the new keys and values alone. Each token of a reply would see only
    itself."""
    result = cached_attention(
        queries, keys, values, LayerCache(cache.keys[:, :, :0], cache.values[:, :, :0]), frequencies
    )
    cached_attention(queries, keys, values, cache, frequencies)
    return result


@mistake("positions one too high")
def _one_too_high(queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, frequencies: Tensor) -> Tensor:
    """Positions count from 0, so after 5 cached tokens comes position 5. With a cache that other code had filled, the
    model would sense a missing token at the join."""
    queries, keys = (rotate(x, _new_positions(x, cache) + 1, frequencies) for x in (queries, keys))
    return _extend_and_attend(queries, keys, values, cache)


CACHED_ATTENTION = Exercise(
    reference=cached_attention,
    examples=[
        _after_some(_heads(random.Random(0), batch=1, heads=1, kv_heads=1, cached=2, new=1, head_dim=2)),
        _after_some(_heads(random.Random(1), batch=1, heads=1, kv_heads=1, cached=0, new=2, head_dim=2)),
        _after_some(_heads(random.Random(2), batch=2, heads=4, kv_heads=2, cached=3, new=2, head_dim=4)),
    ],
    draw=lambda rng: _after_some(_draw_heads(rng)),
    run=_observe_cache,
    shown=_show_cache,
    mistakes=[_restarted, _not_stored, _rotated_twice, _keys_only, _values_too, _not_read, _one_too_high],
    uses=["rotate", "causal_mask", "attend"],
)


# generate_cached


def generate_cached(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(_best_after(decoder, reply[-1:] or prompt, cache))
    return reply


def _best_after(decoder: ShortDecoder, ids: list[int], cache: list[LayerCache]) -> int:
    return int(decoder(torch.tensor([ids]), cache).argmax())


def is_clear_cut(decoder: ShortDecoder, prompt: list[int], steps: int) -> bool:
    """Does the best token lead, at each greedy step, by more than rounding could change?"""
    logits = decoder.model(torch.tensor([prompt + generate_cached(decoder, prompt, steps - 1)])).logits[0, -steps:]
    first, second = logits.topk(2).values.T
    return bool((first - second > 1e-3).all())


def _draw_prompt(rng: random.Random) -> Case:
    case = DECODER, props.token_ids(rng), rng.randint(1, 6)
    return case if is_clear_cut(*case) else _draw_prompt(rng)


def _observe_feeding(answer: Callable[..., Any], decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> Any:
    with props.recording(decoder.model) as fed:
        return {"result": answer(decoder, prompt, max_new_tokens), "tokens fed in each call": [s[-1] for s in fed]}


@mistake("right, but saves nothing")
def _saves_nothing(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but each step starts an empty cache and feeds the whole sequence. That is lesson 01's
    loop, and just as slow. Make the cache once, before the loop."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += generate_cached(decoder, prompt + reply, 1)
    return reply


@mistake("cached tokens fed again")
def _fed_again(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You kept the cache and still fed the whole sequence. The decoder appends all that it is fed, so the model
    would read the prompt once more at every step. Feed only what the cache lacks."""
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(_best_after(decoder, prompt + reply, cache))
    return reply


@mistake("a new cache at every step")
def _cache_lost(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You feed one token at a time, but to an empty cache. The model would forget the question after one word."""
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply += generate_cached(decoder, reply[-1:] or prompt, 1)
    return reply


@mistake("prompt fed token by token")
def _no_prefill(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but you fed the prompt one token at a time. Each call reads all of the model's weights,
    so a long prompt would take many times longer than in one call."""
    cache = decoder.new_cache()
    reply = [_best_after(decoder, [token], cache) for token in prompt][-1:]
    while len(reply) < max_new_tokens:
        reply.append(_best_after(decoder, reply[-1:], cache))
    return reply


@mistake("one call too many")
def _extra_call(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The reply is right, but you fed its last token too, for logits that nobody uses. Every reply would pay for
    one more pass through the model."""
    return generate_cached(decoder, prompt, max_new_tokens + 1)[:-1]


@mistake("reply fed again")
def _reply_fed_again(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """You feed the whole reply at each step, and the cache has all but its newest token already. The model would read
    its own words as a stutter, and carry that on."""
    cache = decoder.new_cache()
    reply: list[int] = []
    for _ in range(max_new_tokens):
        reply.append(_best_after(decoder, reply or prompt, cache))
    return reply


@mistake("prompt's last token fed twice")
def _last_fed_twice(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """Prefill has fed the prompt's last token, and you began decoding with it again. The model would read it doubled.
    Prefill's own logits give the reply's first token."""
    cache = decoder.new_cache()
    _best_after(decoder, prompt, cache)
    tokens = prompt[-1:]
    for _ in range(max_new_tokens):
        tokens.append(_best_after(decoder, tokens[-1:], cache))
    return tokens[1:]


@mistake("first token lost")
def _first_lost(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The token that prefill chose was fed back, but never joined the reply. Every answer would lack its first
    word."""
    return generate_cached(decoder, prompt, max_new_tokens + 1)[1:]


@mistake("argmax of one number")
def _one_logit(decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> list[int]:
    """The decoder returns `[1, vocab]`, with no axis for positions. `[0, -1]` is then a single logit, whose argmax is
    always 0."""
    return [0 for _ in generate_cached(decoder, prompt, max_new_tokens)]


GENERATE_CACHED = Exercise(
    reference=generate_cached,
    examples=[(DECODER, [3, 7, 4], 3), (DECODER, [3, 7], 1), (DECODER, [5], 5)],
    draw=_draw_prompt,
    run=_observe_feeding,
    mistakes=[
        _saves_nothing,
        _fed_again,
        _cache_lost,
        _no_prefill,
        _extra_call,
        _reply_fed_again,
        _last_fed_twice,
        _first_lost,
        _one_logit,
    ],
    forbids=["GenerationMixin.generate"],
)


# cache_bytes

Config = Mapping[str, Any]


def cache_bytes(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    heads = config["num_attention_heads"]
    kv_heads = 1 if config.get("multi_query") else config.get("num_key_value_heads", heads)
    head_dim = config["hidden_size"] // heads
    return 2 * config["num_hidden_layers"] * batch * kv_heads * tokens * head_dim * dtype.itemsize


def _draw_config(rng: random.Random) -> Case:
    kv_heads = rng.choice([2, 4, 8])
    heads = kv_heads * rng.randint(1, 4)
    sharings: list[Config] = [{}, {"num_key_value_heads": kv_heads}, {"multi_query": True}, {"multi_query": False}]
    config = make_config(rng.randint(2, 80), heads * rng.choice([64, 128]), heads, **rng.choice(sharings))
    return config, rng.randint(1, 9000), rng.randint(1, 8), rng.choice([torch.float32, torch.bfloat16, torch.int8])


@mistake("keys only")
def _half(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted the keys and forgot the values. A server planned on this figure would run out of memory with half
    of its users on board."""
    return cache_bytes(config, tokens, batch, dtype) // 2


@mistake("query heads counted")
def _query_heads(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted every head, and the cache holds only the kv heads. That is 4 times too much for Llama-3.1-8B, and
    71 times for Falcon-7B."""
    unshared = {"multi_query": False, "num_key_value_heads": config["num_attention_heads"]}
    return cache_bytes({**config, **unshared}, tokens, batch, dtype)


@mistake("multi_query overlooked")
def _no_multi_query(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """Falcon-7B has no `num_key_value_heads`: it says `multi_query` for its one kv head. You would set aside
    71 times the memory that it needs."""
    return cache_bytes({**config, "multi_query": False}, tokens, batch, dtype)


@mistake("numbers, not bytes")
def _elements(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You counted the numbers in the cache. Each takes `dtype.itemsize` bytes, so the real cache would be two or
    four times your figure."""
    return cache_bytes(config, tokens, batch, torch.int8)


@mistake("one row only")
def _one_row(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """You left out the batch. Rows share the weights, but each has a cache of its own, which is why it is the cache
    that limits how many users fit on a card."""
    return cache_bytes(config, tokens, 1, dtype)


@mistake("multi_query's value not read")
def _present_is_true(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """`multi_query` can be there and false. You would plan for one kv head where every head has its own, and run out
    of memory."""
    return cache_bytes({**config, "multi_query": "multi_query" in config}, tokens, batch, dtype)


@mistake("one kv head by default")
def _one_by_default(config: Config, tokens: int, batch: int, dtype: torch.dtype) -> int:
    """A config that says nothing of sharing has a kv head for each head, and not one in all. Llama-2-7B's cache would
    be 32 times your figure."""
    return cache_bytes({"num_key_value_heads": 1, **config}, tokens, batch, dtype)


CACHE_BYTES = Exercise(
    reference=cache_bytes,
    examples=[
        (CONFIGS["Llama-3.1-8B"], 1, 1, torch.bfloat16),
        (CONFIGS["Falcon-7B"], 1, 1, torch.bfloat16),
        (CONFIGS["Llama-2-7B"], 1000, 4, torch.float16),
        (CONFIGS["SmolLM2-135M"], 100, 2, torch.float32),
        (make_config(24, 2048, 32, multi_query=False), 10, 1, torch.int8),
    ],
    draw=_draw_config,
    mistakes=[_half, _query_heads, _no_multi_query, _elements, _one_row, _present_is_true, _one_by_default],
)

EXERCISES = [ROTATE, CAUSAL_MASK, ATTEND, CACHED_ATTENTION, GENERATE_CACHED, CACHE_BYTES]
