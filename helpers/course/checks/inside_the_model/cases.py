"""Lesson 03b's exercises: what an answer is run on, and how it is observed."""

import math
import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, strictly
from helpers.course.checks import props
from helpers.course.checks.inside_the_model import mistakes
from helpers.course.checks.inside_the_model.reference import (
    decoder_layer,
    embed,
    forward_pass,
    gated_mlp,
    multi_head,
    one_head,
    rms_norm,
)
from helpers.course.plain_llama import AttentionWeights, LayerWeights, MLPWeights, ModelWeights

_BUILT_IN_ATTENTION = [
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "eager_attention_forward",
    "sdpa_attention_forward",
]
_ROW_IS_A_TOKEN = "Each row of `x` and of the result belongs to one token."


def _rows(*rows: list[float]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32)


def _noise(rng: random.Random, *shape: int, spread: float = 1.0) -> Tensor:
    """Random numbers that are short to print."""
    return (spread * torch.randn(shape, generator=props.generator(rng))).round(decimals=1)


def _linear(rng: random.Random, outputs: int, inputs: int) -> Tensor:
    """A matrix whose outputs are about as large as its inputs, so that rounding errors stay small."""
    return _noise(rng, outputs, inputs, spread=1 / math.sqrt(inputs))


def _norm_weight(rng: random.Random, dim: int) -> Tensor:
    return torch.tensor([rng.choice([0.5, 0.8, 1.2, 1.5]) for _ in range(dim)])


def _sizes(rng: random.Random) -> tuple[int, int]:
    """A width for the hidden states, and a number of heads that divides it."""
    return rng.choice([(4, 1), (4, 2), (6, 3), (8, 2), (12, 2), (12, 3)])


# embed

_TABLE = _rows([0, 1], [10, 11], [20, 21], [30, 31])


def _draw_lookup(rng: random.Random) -> Case:
    vocab = rng.randint(6, 8)
    ids = [rng.randrange(vocab) for _ in range(rng.randint(1, 6))]
    return torch.tensor(ids), _noise(rng, vocab, rng.randint(2, 5))


EMBED = Exercise(
    reference=embed,
    examples=[(torch.tensor([2, 0, 2]), _TABLE), (torch.tensor([3]), _TABLE)],
    draw=_draw_lookup,
    mistakes=mistakes.for_embed,
    forbids=["embedding"],
)


# one_head


def _draw_head(rng: random.Random) -> Case:
    seq, head_dim = rng.randint(1, 6), rng.choice([2, 3, 4, 8])
    return tuple(_noise(rng, seq, head_dim) for _ in range(3))


_RIVER_BANK = (
    _rows([1, 1], [2, 0], [2, 2], [1, 0]),
    _rows([-1, -1], [2, 0], [0, 0], [1, 0]),
    _rows([0, 0], [2, 0], [1, 1], [1, 0]),
)

ONE_HEAD = Exercise(
    reference=one_head,
    examples=[
        (_rows([1, 0], [1, 1]), _rows([0, 0], [1, 1]), _rows([10, 0], [0, 10])),
        _RIVER_BANK,
        (_rows([1, 2, 3]), _rows([3, 2, 1]), _rows([4, 5, 6])),
        (_rows([9, 9], [9, 9]), _rows([-9, -9], [9, 9]), _rows([10, 0], [0, 10])),  # exp() of these scores overflows.
    ],
    draw=_draw_head,
    mistakes=mistakes.for_one_head,
    forbids=_BUILT_IN_ATTENTION,
    note="Each row belongs to one token.",
)


# multi_head


def _attention(rng: random.Random, dim: int, heads: int) -> AttentionWeights:
    q_proj, k_proj, v_proj, o_proj = (_linear(rng, dim, dim) for _ in range(4))
    return AttentionWeights(q_proj, k_proj, v_proj, o_proj, heads, 0.5 ** torch.arange(dim // heads // 2))


def _identity_attention(dim: int, heads: int) -> AttentionWeights:
    """Attention whose linear layers change nothing."""
    q_proj, k_proj, v_proj, o_proj = (torch.eye(dim) for _ in range(4))
    return AttentionWeights(q_proj, k_proj, v_proj, o_proj, heads, torch.ones(dim // heads // 2))


def _draw_attention(rng: random.Random) -> Case:
    dim, heads = _sizes(rng)
    return _noise(rng, rng.randint(1, 5), dim), _attention(rng, dim, heads)


def _fields(name: str, weights: Any) -> dict[str, Any]:
    """The fields of a dataclass that an answer reads, each under the name that the answer reads it by."""
    return {f"{name}.{field}": value for field, value in vars(weights).items() if field != "frequencies"}


_TWO_HEADS = _identity_attention(dim=4, heads=2)

MULTI_HEAD = Exercise(
    reference=multi_head,
    examples=[
        (_rows([1, 2, 3, 4]), replace(_TWO_HEADS, o_proj=torch.eye(4).roll(1, dims=0))),
        (_rows([1, 0, 0, 2], [0, 1, 1, 0]), _TWO_HEADS),
        (_noise(random.Random(0), 3, 4), _attention(random.Random(1), dim=4, heads=2)),
        (_noise(random.Random(2), 5, 12), _attention(random.Random(3), dim=12, heads=3)),
    ],
    draw=_draw_attention,
    shown=lambda x, attn: {"x": x} | _fields("attn", attn),
    mistakes=mistakes.for_multi_head,
    uses=["one_head"],
    lends=[AttentionWeights],
    forbids=_BUILT_IN_ATTENTION,
    note=_ROW_IS_A_TOKEN,
)


# rms_norm


def _draw_norm(rng: random.Random) -> Case:
    dim = rng.randint(2, 6)
    x = _noise(rng, rng.randint(1, 4), dim) * rng.choice([0.01, 1, 100])
    return x, _norm_weight(rng, dim), rng.choice([1e-5, 1e-2])


RMS_NORM = Exercise(
    reference=rms_norm,
    examples=[
        (_rows([1, 7]), torch.tensor([10.0, 2.0])),
        (_rows([1, 7], [-100, 700], [2, 2]), torch.tensor([10.0, 2.0])),
        (_rows([0, 0], [1, 7]), torch.tensor([10.0, 2.0])),
        (_rows([1, 7]), torch.tensor([10.0, 2.0]), 75.0),
    ],
    draw=_draw_norm,
    mistakes=mistakes.for_rms_norm,
    forbids=["rms_norm", "LlamaRMSNorm.forward"],
    note=_ROW_IS_A_TOKEN,
)


# gated_mlp


def _mlp(rng: random.Random, dim: int) -> MLPWeights:
    wide = dim + rng.randint(1, 4)
    return MLPWeights(_linear(rng, wide, dim), _linear(rng, wide, dim), _linear(rng, dim, wide))


def _draw_mlp(rng: random.Random) -> Case:
    dim = rng.randint(2, 4)
    return _noise(rng, rng.randint(1, 4), dim, spread=2), _mlp(rng, dim)


_SMALL_MLP = MLPWeights(
    gate_proj=_rows([2, 1], [-2, -2], [0, 0]),
    up_proj=_rows([0, -1], [1, 0], [1, 2]),
    down_proj=_rows([1, 1, 0], [-1, 0, 1]),
)

GATED_MLP = Exercise(
    reference=gated_mlp,
    examples=[(_rows([1, 2]), _SMALL_MLP), (_rows([1, 2], [-1, 0]), _SMALL_MLP)],
    draw=_draw_mlp,
    shown=lambda x, mlp: {"x": x} | _fields("mlp", mlp),
    mistakes=mistakes.for_gated_mlp,
    forbids=["LlamaMLP.forward"],
    note=_ROW_IS_A_TOKEN,
)


# decoder_layer


def _layer(rng: random.Random, dim: int, heads: int) -> LayerWeights:
    return LayerWeights(_norm_weight(rng, dim), _attention(rng, dim, heads), _norm_weight(rng, dim), _mlp(rng, dim))


def _draw_layer(rng: random.Random) -> Case:
    dim, heads = _sizes(rng)
    return _noise(rng, rng.randint(1, 5), dim, spread=2), _layer(rng, dim, heads)


def _show_layer(x: Tensor, layer: LayerWeights) -> dict[str, Any]:
    norms = {"input_layernorm": layer.input_layernorm, "post_attention_layernorm": layer.post_attention_layernorm}
    return {"x": x} | norms | _fields("self_attn", layer.self_attn) | _fields("mlp", layer.mlp)


_SMALL_LAYER = LayerWeights(
    input_layernorm=torch.tensor([10.0, 5.0]),
    self_attn=_identity_attention(dim=2, heads=1),
    post_attention_layernorm=torch.tensor([1.0, 2.0]),
    mlp=_SMALL_MLP,
)

DECODER_LAYER = Exercise(
    reference=decoder_layer,
    examples=[
        (_rows([1, 7]), _SMALL_LAYER),
        (_noise(random.Random(0), 3, 4, spread=2), _layer(random.Random(1), dim=4, heads=2)),
    ],
    draw=_draw_layer,
    shown=_show_layer,
    mistakes=mistakes.for_decoder_layer,
    uses=["one_head", "multi_head", "rms_norm", "gated_mlp"],
    lends=[AttentionWeights],
    forbids=["LlamaDecoderLayer.forward"],
    note=_ROW_IS_A_TOKEN,
)


# forward_pass

_VOCAB = 7


def _model(rng: random.Random, dim: int, heads: int, depth: int) -> ModelWeights:
    layers = [_layer(rng, dim, heads) for _ in range(depth)]
    return ModelWeights(_noise(rng, _VOCAB, dim, spread=2), layers, _norm_weight(rng, dim), _linear(rng, _VOCAB, dim))


def _draw_model(rng: random.Random) -> Case:
    ids = [rng.randrange(_VOCAB) for _ in range(rng.randint(1, 5))]
    return torch.tensor(ids), _model(rng, *_sizes(rng), depth=rng.randint(1, 3))


def _show_model(ids: Tensor, weights: ModelWeights) -> dict[str, Any]:
    tensors = {name: value for name, value in _fields("weights", weights).items() if isinstance(value, Tensor)}
    return {"ids": ids} | tensors | {"number of layers": len(weights.layers)}


_NO_LAYERS = ModelWeights(
    embed_tokens=_rows([1, 7], [2, 2], [7, -1]),
    layers=[],
    norm=torch.tensor([10.0, 5.0]),
    lm_head=_rows([1, 0], [0, 1], [1, -1]),
)

FORWARD_PASS = Exercise(
    reference=forward_pass,
    examples=[
        (torch.tensor([0, 2]), _NO_LAYERS),
        (torch.tensor([0, 2]), replace(_NO_LAYERS, layers=[_SMALL_LAYER])),
        (torch.tensor([3, 1, 4]), _model(random.Random(0), dim=4, heads=2, depth=3)),
    ],
    draw=_draw_model,
    shown=_show_model,
    mistakes=mistakes.for_forward_pass,
    tolerance=1e-3,
    uses=["embed", "one_head", "multi_head", "rms_norm", "gated_mlp", "decoder_layer"],
    lends=[AttentionWeights],
    forbids=["LlamaModel.forward"],
    note="Each row of the result holds the logits for the token after one of `ids`.",
)

EXERCISES = strictly(EMBED, ONE_HEAD, MULTI_HEAD, RMS_NORM, GATED_MLP, DECODER_LAYER, FORWARD_PASS)
