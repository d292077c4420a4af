"""Lesson 06's right answers."""

import math

import torch
from jaxtyping import Float, Int8
from torch import Tensor

from helpers.course.nf4 import dequantize_nf4, pack_codes, quantize_nf4
from helpers.quant.bnb import bnb_config
from helpers.quant.damage import mean_kl

__all__ = ["bnb_config", "dequantize_nf4", "mean_kl", "nf4_bytes", "pack_codes", "quantize_int8", "quantize_nf4"]


def quantize_int8(weight: Float[Tensor, "out in"]) -> tuple[Int8[Tensor, "out in"], Float[Tensor, " out"]]:
    absmax = weight.abs().amax(dim=-1)
    return (weight / absmax[:, None] * 127).round().to(torch.int8), absmax


def nf4_bytes(weights: int, block_size: int, double_quant: bool) -> int:
    blocks = weights // block_size
    if double_quant:
        return weights // 2 + blocks + 4 * math.ceil(blocks / 256)
    return weights // 2 + 4 * blocks
