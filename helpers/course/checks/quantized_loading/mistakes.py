"""Lesson 06's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.quantized_loading import reference as right
from helpers.course.nf4 import NF4_LEVELS, unpack_codes

Pair = tuple[Tensor, Tensor]

for_quantize_int8 = Mistakes()


@for_quantize_int8("truncated")
def _truncated(weight: Tensor) -> Pair:
    """Your codes have their fractions cut off, as a cast to an integer type does. That doubles the typical error, and
    pulls every weight of the model towards zero. Call `round` first."""
    absmax = weight.abs().amax(-1)
    return (weight / absmax[:, None] * 127).to(torch.int8), absmax


@for_quantize_int8("largest value, not largest magnitude")
def _no_abs(weight: Tensor) -> Pair:
    """Your absmax is the row's largest value, with its sign. A negative weight of larger size then gets a code outside
    the range of int8, so the row's largest weight is lost. Take `abs` before the maximum."""
    return (weight / weight.amax(-1, keepdim=True) * 127).round().long().to(torch.int8), weight.amax(-1)


@for_quantize_int8("one absmax for the whole layer")
def _per_layer(weight: Tensor) -> Pair:
    """You take one maximum over all the rows. A single outlier then spreads the levels of the whole layer, as it did at
    the start of this lesson. Each row needs its own absmax."""
    return (weight / weight.abs().max() * 127).round().to(torch.int8), weight.abs().max()


for_mean_kl = Mistakes()


@for_mean_kl("the wrong way round")
def _reversed(reference: Tensor, logits: Tensor) -> float:
    """You multiply each token's term by q, the quantized model's probability, and the formula multiplies by p. A
    quantized model could then give a likely token almost no probability, and the KL would hardly grow. Note that
    `F.kl_div` takes the reference *second*."""
    return right.mean_kl(logits, reference)


@for_mean_kl("averaged over the vocabulary")
def _over_vocabulary(reference: Tensor, logits: Tensor) -> float:
    """You take the mean over the vocabulary too, as `F.kl_div` does by default. With 49,152 tokens, a model that talks
    gibberish would score close to 0. Sum over the vocabulary, and average over the positions."""
    return right.mean_kl(reference, logits) / reference.shape[-1]


@for_mean_kl("averaged over the first axis only")
def _batchmean(reference: Tensor, logits: Tensor) -> float:
    """You divide by the length of the first axis, as `reduction="batchmean"` does. On logits of shape [1, seq, vocab]
    that gives a sum over the text, so a longer text would look like more damage."""
    return right.mean_kl(reference, logits) * reference.shape[:-1].numel() / len(reference)


@for_mean_kl("log of softmax")
def _log_of_zero(reference: Tensor, logits: Tensor) -> float:
    """A very unlikely token's probability rounds to 0, and the log of 0 is minus infinity. One such token in the
    vocabulary makes the whole result NaN or infinite. `log_softmax` avoids this, because it computes the log straight
    from the logits."""
    p, q = reference.softmax(-1), logits.softmax(-1)
    return (p * (p.log() - q.log())).sum(-1).mean().item()


for_quantize_nf4 = Mistakes()


def _scaled(weight: Tensor, block_size: int) -> Pair:
    _, absmax = right.quantize_nf4(weight, block_size)
    return weight.flatten() / absmax.repeat_interleave(block_size), absmax


@for_quantize_nf4("next level up, not the nearest")
def _rounded_up(weight: Tensor, block_size: int) -> Pair:
    """Each weight gets the first level at or above it, which is what you find if you search among the levels
    themselves. Every weight of the model would grow by half a step on average. Search among the midpoints between the
    levels."""
    scaled, absmax = _scaled(weight, block_size)
    return torch.bucketize(scaled, NF4_LEVELS).to(torch.uint8), absmax


@for_quantize_nf4("evenly spaced levels")
def _even_levels(weight: Tensor, block_size: int) -> Pair:
    """You round to 16 evenly spaced levels. The codes will be read through NF4's table, whose levels are closer
    together near 0, so the weights would come back with other values."""
    scaled, absmax = _scaled(weight, block_size)
    return ((scaled + 1) * 7.5).round().to(torch.uint8), absmax


@for_quantize_nf4("not divided by the absmax")
def _unscaled(weight: Tensor, block_size: int) -> Pair:
    """You compare the raw weights with the levels, which run from -1 to 1. Real weights are small, so most would get
    the few codes near 0. Dequantizing then multiplies by the absmax, which gives the wrong weights. Divide each block
    by its absmax first."""
    codes = (weight.reshape(-1, 1) - NF4_LEVELS).abs().argmin(-1)
    return codes.to(torch.uint8), _scaled(weight, block_size)[1]


for_pack_codes = Mistakes()


@for_pack_codes("first code in the low bits")
def _low_first(codes: Tensor) -> Tensor:
    """You put the first code of each pair in the low four bits. GPTQ does pack that way, but bitsandbytes would read
    every pair of weights swapped, with no error and a reply of gibberish."""
    return (codes[1::2] << 4) | codes[0::2]


@for_pack_codes("halves paired, not neighbours")
def _halves(codes: Tensor) -> Tensor:
    """You pair the first half of the codes with the second half. bitsandbytes expects neighbours in a byte, so it
    would read the layer's weights in a shuffled order."""
    first, second = codes.chunk(2)
    return (first << 4) | second


@for_pack_codes("bytes left wide")
def _bytes_long(codes: Tensor) -> Tensor:
    """The values are right, but they are int64, which takes eight bytes each. The packed layer would be as large as
    it was in fp32. End with `.to(torch.uint8)`."""
    return right.pack_codes(codes).long()


for_dequantize_nf4 = Mistakes()


@for_dequantize_nf4("low bits read first")
def _read_swapped(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """Each pair of weights is swapped, because you read the low four bits first. The first code is in the high four
    bits. The layer would hold the right values in the wrong places, and the model would write gibberish."""
    return right.dequantize_nf4(_low_first.function(unpack_codes(packed)), absmax, shape)


@for_dequantize_nf4("halves joined, not interleaved")
def _concatenated(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You put all the high codes before all the low ones, which shuffles the layer's weights. A byte's two codes are
    neighbours: stack them on a last axis, and then flatten."""
    return right.dequantize_nf4(right.pack_codes(torch.cat([packed >> 4, packed & 15])), absmax, shape)


@for_dequantize_nf4("absmax tiled")
def _tiled(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You cycle through the absmax values, as `repeat` does, so most weights are multiplied by another block's absmax.
    A block is a run of neighbouring weights: reshape to [block, block_size], or use `repeat_interleave`."""
    return right.dequantize_nf4(packed, absmax.repeat(2 * len(packed) // len(absmax)), shape)


for_nf4_bytes = Mistakes()


@for_nf4_bytes("absmax not counted")
def _codes_only(weights: int, block_size: int, double_quant: bool) -> int:
    """You count the codes alone. In blocks of 64, the absmax values of a 7B model take over 400 MB more, which can
    decide whether the model fits."""
    return weights // 2


@for_nf4_bytes("a byte for each code")
def _unpacked(weights: int, block_size: int, double_quant: bool) -> int:
    """Two codes share a byte. By your count, a 4-bit model needs as much memory as an 8-bit one."""
    return right.nf4_bytes(weights, block_size, double_quant) + weights // 2


@for_nf4_bytes("an empty group counted")
def _group_too_many(weights: int, block_size: int, double_quant: bool) -> int:
    """You count one group too many when the blocks fill their groups exactly, as they do in every layer of
    Llama-3.1-8B. `blocks // 256 + 1` has that fault. Round up with `math.ceil`."""
    is_exact = weights // block_size % 256 == 0
    return right.nf4_bytes(weights, block_size, double_quant) + 4 * (double_quant and is_exact)


@for_nf4_bytes("groups of weights")
def _groups_of_weights(weights: int, block_size: int, double_quant: bool) -> int:
    """You count a group for every 256 weights, but a group is 256 blocks. With blocks of 64, double quantization would
    seem to save a third less than it does."""
    blocks = weights // block_size
    return weights // 2 + (blocks + 4 * math.ceil(weights / 256) if double_quant else 4 * blocks)


for_bnb_config = Mistakes()


def _with(setting: str, value: Any, quant: str, compute_dtype: torch.dtype) -> Any:
    config = right.bnb_config(quant, compute_dtype)
    setattr(config, setting, value)
    return config


@for_bnb_config("FP4 by default")
def _fp4(quant: str, compute_dtype: torch.dtype) -> Any:
    """Your config asks for FP4, the default table of 4-bit levels. NF4 must be asked for by name. The model would load
    and reply, but its weights would be rounded to other levels, so an adapter that was trained on the NF4 weights would
    not match them."""
    return _with("bnb_4bit_quant_type", "fp4", quant, compute_dtype)


@for_bnb_config("no double quantization")
def _single(quant: str, compute_dtype: torch.dtype) -> Any:
    """Double quantization is off, which costs a 7B model about 300 MB. If you did ask for it, check the spelling:
    the config ignores a keyword that it doesn't know."""
    return _with("bnb_4bit_use_double_quant", False, quant, compute_dtype)


@for_bnb_config("4 bits never switched on")
def _never_on(quant: str, compute_dtype: torch.dtype) -> Any:
    """The `bnb_4bit_` settings only describe the format. Without `load_in_4bit=True`, the config does not ask for 4
    bits at all."""
    return _with("load_in_4bit", False, quant, compute_dtype)


@for_bnb_config("compute dtype left at fp32")
def _fp32(quant: str, compute_dtype: torch.dtype) -> Any:
    """Your config has fp32 whatever `compute_dtype` is, so a GPU's faster 16-bit arithmetic would go unused."""
    return right.bnb_config(quant, torch.float32)


@for_bnb_config("compute dtype fixed at bf16")
def _always_bf16(quant: str, compute_dtype: torch.dtype) -> Any:
    """Your config has bf16 whatever `compute_dtype` is. Older GPUs and most CPUs have no fast bf16 arithmetic."""
    return right.bnb_config(quant, torch.bfloat16)
