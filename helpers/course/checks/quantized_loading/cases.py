"""Lesson 06's exercises: what an answer is run on, and how it is observed."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import BitsAndBytesConfig

from helpers.course.checking import Case, Exercise, require, strictly
from helpers.course.checks import props
from helpers.course.checks.quantized_loading import mistakes
from helpers.course.checks.quantized_loading.reference import (
    bnb_config,
    dequantize_nf4,
    mean_kl,
    nf4_bytes,
    pack_codes,
    quantize_int8,
    quantize_nf4,
)
from helpers.course.nf4 import NF4_LEVELS, unpack_codes

INT8_LEVELS = torch.arange(-127, 128) / 127


def _near_levels(rng: random.Random, levels: Tensor, blocks: int, block_size: int) -> Float[Tensor, "block weight"]:
    """Blocks of differing absmax, with each weight at most 0.4 of the way from one level to the next."""

    def weight() -> float:
        index = rng.randrange(len(levels) - 1)
        return float(levels[index].lerp(levels[index + 1], rng.uniform(-0.4, 0.4) % 1))

    rows = [[rng.choice([-1.0, 1.0]), *(weight() for _ in range(block_size - 1))] for _ in range(blocks)]
    absmax = torch.tensor([[10 ** rng.uniform(-2, 1)] for _ in rows])
    return torch.tensor([rng.sample(row, block_size) for row in rows]) * absmax


def _observe_codes(dtype: torch.dtype, answer: Callable[..., Any], *case: Any) -> dict[str, Any]:
    result = answer(*case)
    require(
        isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(part, Tensor) for part in result),
        "Return two tensors: the codes, and then the absmax.",
    )
    codes, absmax = result
    require(codes.dtype == dtype, f"The codes should be {dtype}, and yours are {codes.dtype}. End with `.to({dtype})`.")
    return {"codes": codes, "absmax": absmax}


# quantize_int8

QUANTIZE_INT8 = Exercise(
    reference=quantize_int8,
    examples=[
        (torch.tensor([[0.1, -0.4, 1.0]]),),
        (torch.tensor([[0.1, -0.4, 1.0], [-0.05, 0.01, 0.04]]),),
        (torch.tensor([[0.2, 3.0], [-0.7, -0.1]]),),
    ],
    draw=lambda rng: (_near_levels(rng, INT8_LEVELS, rng.randint(1, 4), rng.randint(2, 8)),),
    run=partial(_observe_codes, torch.int8),
    shown=lambda weight: {"weight": weight},
    mistakes=mistakes.for_quantize_int8,
    forbids=["int8_vectorwise_quant", "quantize_per_channel"],
)


# mean_kl


def _draw_logit_pair(rng: random.Random) -> Case:
    shape = [*rng.choice([[], [3], [5], [2, 3]]), rng.randint(2, 7)]
    reference, noise = torch.randn(2, *shape, generator=props.generator(rng))
    return 2 * reference, 2 * reference + noise + rng.uniform(-3, 3)


_SURE, _UNSURE = torch.tensor([0.9, 0.1]).log(), torch.tensor([0.5, 0.5]).log()

MEAN_KL = Exercise(
    reference=mean_kl,
    examples=[
        (_SURE, _UNSURE),
        (_SURE, _SURE + 3),
        (torch.stack([_SURE, _SURE]), torch.stack([_UNSURE, _SURE])),
        (torch.stack([_SURE, _UNSURE])[None], torch.stack([_UNSURE, _SURE])[None]),
        (torch.tensor([60.0, 59.0, -60.0]), torch.tensor([59.0, 60.0, -60.0])),
        (_SURE, torch.tensor([-20.0, 20.0])),
    ],
    draw=_draw_logit_pair,
    mistakes=mistakes.for_mean_kl,
)


# quantize_nf4


def _draw_weight(rng: random.Random) -> tuple[Tensor, int]:
    block_size, blocks = rng.choice([2, 4, 8]), rng.randint(1, 4)
    rows = rng.choice([rows for rows in (1, 2, 3, 4) if blocks * block_size % rows == 0])
    return _near_levels(rng, NF4_LEVELS, blocks, block_size).reshape(rows, -1), block_size


_ONE_ROW = torch.tensor([[0.5, -2.0, 0.1, 0.06]])

QUANTIZE_NF4 = Exercise(
    reference=quantize_nf4,
    examples=[
        (_ONE_ROW, 4),
        (_ONE_ROW, 2),
        (torch.tensor([[0.2, -0.1, 0.0], [-0.8, 0.3, 0.06]]), 2),
        (torch.tensor([[0.2, -0.1], [-0.8, 0.3]]), 4),
    ],
    draw=_draw_weight,
    run=partial(_observe_codes, torch.uint8),
    shown=lambda weight, block_size: {"weight": weight, "block_size": block_size},
    mistakes=mistakes.for_quantize_nf4,
    forbids=["quantize_4bit"],
)


# pack_codes


def _bytes(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.uint8)


def _observe_bytes(answer: Callable[..., Any], codes: Tensor) -> dict[str, Any]:
    packed = answer(codes)
    return {"bytes": packed, "dtype": getattr(packed, "dtype", None)}


PACK_CODES = Exercise(
    reference=pack_codes,
    examples=[(_bytes(1, 2),), (_bytes(10, 0, 15, 13),), (_bytes(15, 15, 0, 0, 7, 8),)],
    draw=lambda rng: (_bytes(*rng.choices(range(16), k=2 * rng.randint(1, 8))),),
    run=_observe_bytes,
    mistakes=mistakes.for_pack_codes,
)


# dequantize_nf4


def _stored(weight: Tensor, block_size: int) -> Case:
    codes, absmax = quantize_nf4(weight, block_size)
    return pack_codes(codes), absmax, tuple(weight.shape)


DEQUANTIZE_NF4 = Exercise(
    reference=dequantize_nf4,
    examples=[(_bytes(160), torch.tensor([2.0]), (1, 2)), *(_stored(*case) for case in QUANTIZE_NF4.examples)],
    draw=lambda rng: _stored(*_draw_weight(rng)),
    shown=lambda packed, absmax, shape: {
        "packed": packed,
        "(its codes)": unpack_codes(packed),
        "absmax": absmax,
        "shape": shape,
    },
    mistakes=mistakes.for_dequantize_nf4,
    forbids=["dequantize_4bit"],
)


# nf4_bytes


def _draw_sizes(rng: random.Random) -> Case:
    block_size = rng.choice([32, 64, 128, 256])
    return block_size * rng.choice([rng.randint(1, 2000), 256 * rng.randint(1, 9)]), block_size, rng.random() < 0.7


NF4_BYTES = Exercise(
    reference=nf4_bytes,
    examples=[(128, 64, False), (128, 64, True), (64 * 256, 64, True), (32 * 257, 32, True), (4096**2, 64, True)],
    draw=_draw_sizes,
    mistakes=mistakes.for_nf4_bytes,
    tolerance=0.0,
)


# bnb_config


def _observe_config(answer: Callable[..., Any], quant: str, compute_dtype: torch.dtype) -> dict[str, Any]:
    config = answer(quant, compute_dtype)
    require(isinstance(config, BitsAndBytesConfig), f"Return a BitsAndBytesConfig. Yours is {config!r:.60}.")
    settings = ["load_in_4bit", "load_in_8bit"]
    if quant == "nf4":
        settings += ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"]
    return {name: getattr(config, name) for name in settings}


_DTYPES = [torch.bfloat16, torch.float16, torch.float32]

BNB_CONFIG = Exercise(
    reference=bnb_config,
    examples=[("int8", torch.float32), *(("nf4", dtype) for dtype in _DTYPES)],
    draw=lambda rng: (rng.choice(["int8", "nf4"]), rng.choice(_DTYPES)),
    draws=8,
    run=_observe_config,
    mistakes=mistakes.for_bnb_config,
)

EXERCISES = strictly(QUANTIZE_INT8, MEAN_KL, QUANTIZE_NF4, PACK_CODES, DEQUANTIZE_NF4, NF4_BYTES, BNB_CONFIG)
