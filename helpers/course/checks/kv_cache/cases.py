"""Lesson 04's exercises: what an answer is run on, and how it is observed."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, require_tensor, strictly
from helpers.course.checks import props
from helpers.course.checks.kv_cache import mistakes
from helpers.course.checks.kv_cache.props import DECODER, is_clear_cut, noise
from helpers.course.checks.kv_cache.reference import (
    Config,
    attend,
    cache_bytes,
    cached_attention,
    causal_mask,
    generate_cached,
    rotate,
)
from helpers.course.model_configs import CONFIGS, make_config
from helpers.course.short_decoder import LayerCache, ShortDecoder


def _one_head(*rows: list[float]) -> Tensor:
    return torch.tensor([[rows]], dtype=torch.float32)


def _frequencies(head_dim: int) -> Tensor:
    return 0.5 ** torch.arange(head_dim // 2)


# causal_mask

CAUSAL_MASK = Exercise(
    reference=causal_mask,
    examples=[(0, 3), (3, 1), (2, 2), (0, 1)],
    draw=lambda rng: (rng.randint(0, 9), rng.randint(1, 6)),
    mistakes=mistakes.for_causal_mask,
    note="Each row is a new token, and each column is a key. 1 stands for True: the token may see the key.",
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
    mistakes=mistakes.for_attend,
    forbids=["scaled_dot_product_attention", "eager_attention_forward", "sdpa_attention_forward"],
)


# rotate


def _draw_rotation(rng: random.Random) -> Case:
    seq, head_dim, start = rng.randint(1, 4), rng.choice([2, 4, 8]), rng.randint(0, 20)
    x = noise(rng, rng.randint(1, 2), rng.randint(1, 3), seq, head_dim)
    return x, torch.arange(start, start + seq), _frequencies(head_dim) * rng.choice([1.0, 0.3])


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
    mistakes=mistakes.for_rotate,
    forbids=["apply_rotary_pos_emb"],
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
    mistakes=mistakes.for_cached_attention,
    uses=["rotate", "causal_mask", "attend"],
)


# generate_cached


def _draw_prompt(rng: random.Random) -> Case:
    case = DECODER, props.token_ids(rng), rng.randint(1, 6)
    return case if is_clear_cut(*case) else _draw_prompt(rng)


def _observe_feeding(answer: Callable[..., Any], decoder: ShortDecoder, prompt: list[int], max_new_tokens: int) -> Any:
    with props.recording(decoder.model) as fed:
        return {"result": answer(decoder, prompt, max_new_tokens), "tokens fed in each call": [s[-1] for s in fed]}


GENERATE_CACHED = Exercise(
    reference=generate_cached,
    examples=[(DECODER, [3, 7, 4], 3), (DECODER, [3, 7], 1), (DECODER, [5], 5)],
    draw=_draw_prompt,
    run=_observe_feeding,
    mistakes=mistakes.for_generate_cached,
    forbids=["GenerationMixin.generate"],
)


# cache_bytes


def _draw_config(rng: random.Random) -> Case:
    kv_heads = rng.choice([2, 4, 8])
    heads = kv_heads * rng.randint(1, 4)
    sharings: list[Config] = [{}, {"num_key_value_heads": kv_heads}, {"multi_query": True}, {"multi_query": False}]
    config = make_config(rng.randint(2, 80), heads * rng.choice([64, 128]), heads, **rng.choice(sharings))
    return config, rng.randint(1, 9000), rng.randint(1, 8), rng.choice([torch.float32, torch.bfloat16, torch.int8])


CACHE_BYTES = Exercise(
    reference=cache_bytes,
    examples=[
        (CONFIGS["Llama-3.1-8B"], 1, 1, torch.bfloat16),
        (CONFIGS["Falcon-7B"], 1, 1, torch.bfloat16),
        (CONFIGS["Llama-2-7B"], 1000, 4, torch.float16),
        (CONFIGS["SmolLM2-135M"], 100, 2, torch.float32),
        (make_config(24, 2048, 32, multi_query=False), 10, 1, torch.int8),
        (make_config(24, 2048, 32, multi_query=True, num_key_value_heads=32), 10, 1, torch.int8),
        (make_config(24, 2048, 32, multi_query=False, num_key_value_heads=8), 10, 1, torch.int8),
    ],
    draw=_draw_config,
    mistakes=mistakes.for_cache_bytes,
)

EXERCISES = strictly(CAUSAL_MASK, ATTEND, ROTATE, CACHED_ATTENTION, GENERATE_CACHED, CACHE_BYTES)
