"""Lesson 06's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from helpers.course.checking import Mistakes
from helpers.course.checks.quantized_loading.props import BITS, FOUR_BIT
from helpers.course.checks.quantized_loading.reference import (
    bnb_config,
    dequantize_nf4,
    int8_codes,
    mean_kl,
    nf4_bytes,
    pack_codes,
    quantize_int8,
    quantize_nf4,
)
from helpers.course.nf4 import NF4_LEVELS, unpack_codes

Pair = tuple[Tensor, Tensor]


# quantize_int8

for_quantize_int8 = Mistakes()


@for_quantize_int8("truncated")
def _truncated(weight: Tensor) -> Pair:
    """A cast to an integer type cuts the fraction off. That doubles the typical error, and pulls every weight of the
    model towards zero. Call `round` first."""
    absmax = weight.abs().amax(-1)
    return (weight / absmax[:, None] * 127).to(torch.int8), absmax


@for_quantize_int8("largest value, not largest magnitude")
def _no_abs(weight: Tensor) -> Pair:
    """You took the maximum without `abs`. A negative weight that is larger still then falls outside the range of int8,
    and wraps round: the layer's most important weight gets another value, and often the other sign."""
    return int8_codes(weight, weight.amax(-1)), weight.amax(-1)


@for_quantize_int8("128 for 127")
def _wraps(weight: Tensor) -> Pair:
    """int8 ends at 127. A row's largest positive weight becomes 128, which wraps round to -128 and changes its sign."""
    absmax = weight.abs().amax(-1)
    return int8_codes(weight, absmax, top=128), absmax


@for_quantize_int8("one absmax for the whole layer")
def _per_layer(weight: Tensor) -> Pair:
    """You took one maximum over all rows. A single outlier then makes the steps coarse for the whole layer, as it did
    at the top of this lesson."""
    return int8_codes(weight, weight.abs().max()[None]), weight.abs().max()


@for_quantize_int8("codes left wide")
def _left_float(weight: Tensor) -> Pair:
    """The values are right, but each still takes four bytes, so the model is damaged and no smaller.
    End with `.to(torch.int8)`."""
    codes, absmax = quantize_int8(weight)
    return codes.float(), absmax


@for_quantize_int8("rounded too soon")
def _rounded_early(weight: Tensor) -> Pair:
    """You rounded before multiplying by 127, which leaves three levels of the 255. Nearly every weight of a real layer
    would become 0."""
    absmax = weight.abs().amax(-1)
    return 127 * int8_codes(weight, absmax, top=1), absmax


# mean_kl

for_mean_kl = Mistakes()


def _kl_terms(reference: Tensor, logits: Tensor) -> Tensor:
    p, q = reference.softmax(-1), logits.softmax(-1)
    return p * (p.log() - q.log())


@for_mean_kl("the wrong way round")
def _reversed(reference: Tensor, logits: Tensor) -> float:
    """You weighted the tokens by the quantized model's probabilities. It could then lose a likely token altogether
    and hardly be charged for it. Note that `F.kl_div` takes the reference *second*."""
    return mean_kl(logits, reference)


@for_mean_kl("averaged over the vocabulary")
def _over_vocabulary(reference: Tensor, logits: Tensor) -> float:
    """You took the mean over the vocabulary too, as `F.kl_div` does by default. With 49,152 tokens, a model that talks
    gibberish would score close to 0. Sum over the vocabulary, and average over the positions."""
    return mean_kl(reference, logits) / reference.shape[-1]


@for_mean_kl("summed over positions")
def _summed(reference: Tensor, logits: Tensor) -> float:
    """You added the positions up, so the same model would look twice as damaged on twice as much text."""
    return mean_kl(reference, logits) * reference.shape[:-1].numel()


@for_mean_kl("averaged over the first axis only")
def _batchmean(reference: Tensor, logits: Tensor) -> float:
    """You divided by the length of the first axis, as `reduction="batchmean"` does. On logits of shape [1, seq, vocab]
    that is a sum over the text, and a longer text would look like more damage."""
    return _summed.function(reference, logits) / len(reference)


@for_mean_kl("cross-entropy")
def _cross_entropy(reference: Tensor, logits: Tensor) -> float:
    """You left out the log p term, which gives the cross-entropy. It counts the reference's own uncertainty as damage,
    so a perfect copy would not score 0."""
    return -(reference.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean().item()


@for_mean_kl("log of softmax")
def _log_of_zero(reference: Tensor, logits: Tensor) -> float:
    """A very unlikely token's probability rounds to 0, and its log is minus infinity. One such token in the
    vocabulary makes the whole measurement NaN or infinite. `log_softmax` never forms the probability."""
    return _kl_terms(reference, logits).sum(-1).mean().item()


@for_mean_kl("logits for log-probabilities")
def _raw_logits(reference: Tensor, logits: Tensor) -> float:
    """Logits are log-probabilities only after `log_softmax`. Adding a constant to them changes no probability, yet it
    would count as damage here, or even as less than none."""
    return (reference.softmax(-1) * (reference - logits)).sum(-1).mean().item()


@for_mean_kl("epsilon in the log")
def _epsilon(reference: Tensor, logits: Tensor) -> float:
    """A small number added to each probability caps what a lost token can cost, so the worst damage is understated.
    `log_softmax` needs none."""
    p, q = reference.softmax(-1), logits.softmax(-1)
    return (p * ((p + 1e-10).log() - (q + 1e-10).log())).sum(-1).mean().item()


# quantize_nf4

for_quantize_nf4 = Mistakes()


def _scaled(weight: Tensor, block_size: int) -> Pair:
    _, absmax = quantize_nf4(weight, block_size)
    return weight.flatten() / absmax.repeat_interleave(block_size), absmax


def _nearest(values: Tensor) -> Tensor:
    return (values.reshape(-1, 1) - NF4_LEVELS).abs().argmin(-1).to(torch.uint8)


@for_quantize_nf4("next level up, not the nearest")
def _rounded_up(weight: Tensor, block_size: int) -> Pair:
    """You searched among the levels themselves, which finds the next one up. Every weight of the model would grow by
    half a step on average. Search among the midpoints between the levels."""
    scaled, absmax = _scaled(weight, block_size)
    return torch.bucketize(scaled, NF4_LEVELS).to(torch.uint8), absmax


@for_quantize_nf4("evenly spaced levels")
def _even_levels(weight: Tensor, block_size: int) -> Pair:
    """You rounded to 16 evenly spaced levels. The codes will be read through NF4's table, which is closer together
    near 0, so the weights would come back with other values."""
    scaled, absmax = _scaled(weight, block_size)
    return ((scaled + 1) * 7.5).round().to(torch.uint8), absmax


@for_quantize_nf4("not divided by the absmax")
def _unscaled(weight: Tensor, block_size: int) -> Pair:
    """You compared the raw weights with the levels, which run from -1 to 1. Real weights are small, so most would get
    the few codes around 0, and shrink again when they are multiplied by the absmax."""
    return _nearest(weight), _scaled(weight, block_size)[1]


@for_quantize_nf4("a block is a row")
def _by_row(weight: Tensor, block_size: int) -> Pair:
    """You took one absmax for each row, and ignored `block_size`. An outlier would coarsen thousands of weights, where
    it should coarsen 64."""
    return quantize_nf4(weight, weight.shape[-1])


@for_quantize_nf4("largest value, not largest magnitude")
def _signed_max(weight: Tensor, block_size: int) -> Pair:
    """You took the maximum without `abs`. In half of all blocks the largest weight is negative, and would be cut
    down to the size of the largest positive one."""
    blocks = weight.reshape(-1, block_size)
    return _nearest(blocks / blocks.amax(-1, keepdim=True)), blocks.amax(-1)


@for_quantize_nf4("codes left wide")
def _left_long(weight: Tensor, block_size: int) -> Pair:
    """The values are right, but an int64 takes eight bytes, twice as many as the weight did.
    End with `.to(torch.uint8)`."""
    codes, absmax = quantize_nf4(weight, block_size)
    return codes.long(), absmax


@for_quantize_nf4("half gaps for midpoints")
def _half_gaps(weight: Tensor, block_size: int) -> Pair:
    """A midpoint is half the sum of two levels, and you took half their difference. Those are all positive, so every
    negative weight of the model would get code 0, which is -1."""
    scaled, absmax = _scaled(weight, block_size)
    return torch.bucketize(scaled, NF4_LEVELS.diff() / 2).to(torch.uint8), absmax


@for_quantize_nf4("distance without abs")
def _signed_distance(weight: Tensor, block_size: int) -> Pair:
    """Without `abs`, the smallest difference is the most negative one, which is always at the same end of the table.
    Every weight of the model would get one code."""
    scaled, absmax = _scaled(weight, block_size)
    return (scaled[:, None] - NF4_LEVELS).argmin(-1).to(torch.uint8), absmax


# pack_codes

for_pack_codes = Mistakes()


@for_pack_codes("first code in the low bits")
def _low_first(codes: Tensor) -> Tensor:
    """You put the first code of each pair in the low four bits. GPTQ does pack that way, but bitsandbytes would read
    every pair of weights swapped, with no error and a reply of gibberish."""
    return (codes[1::2] << 4) | codes[0::2]


@for_pack_codes("halves paired, not neighbours")
def _halves(codes: Tensor) -> Tensor:
    """You paired the first half of the codes with the second half. A reader expects neighbours, and would shuffle
    the layer's weights."""
    first, second = codes.chunk(2)
    return (first << 4) | second


@for_pack_codes("shifted after adding")
def _precedence(codes: Tensor) -> Tensor:
    """`a << 4 + b` means `a << (4 + b)`, so both codes are lost, and most of the layer would read as code 0.
    Put brackets round the shift."""
    return codes[0::2] << 4 + codes[1::2]


@for_pack_codes("joined with &")
def _anded(codes: Tensor) -> Tensor:
    """`&` keeps the bits that both sides have, and these two share none, so every byte of the layer would be 0.
    Join them with `|`."""
    return (codes[0::2] << 4) & codes[1::2]


@for_pack_codes("bytes left wide")
def _bytes_long(codes: Tensor) -> Tensor:
    """The values are right, but each takes eight bytes: `sum`, for one, gives int64. End with `.to(torch.uint8)`."""
    return pack_codes(codes).long()


# dequantize_nf4

for_dequantize_nf4 = Mistakes()


@for_dequantize_nf4("low bits read first")
def _read_swapped(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """Each pair of weights is swapped: the first code is in the high four bits. The layer's histogram would look
    perfect, and the model would talk gibberish."""
    return dequantize_nf4(_low_first.function(unpack_codes(packed)), absmax, shape)


@for_dequantize_nf4("halves joined, not interleaved")
def _concatenated(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You put all the high codes before all the low ones, which shuffles the layer's weights. A byte's two codes are
    neighbours: stack them on a last axis, and then flatten."""
    return dequantize_nf4(pack_codes(torch.cat([packed >> 4, packed & 15])), absmax, shape)


@for_dequantize_nf4("absmax forgotten")
def _levels_only(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You returned the levels, which run from -1 to 1. Every block of the model would be stretched to the same size."""
    return dequantize_nf4(packed, torch.ones_like(absmax), shape)


@for_dequantize_nf4("absmax tiled")
def _tiled(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You cycled through the absmax values, as `repeat` does, so most weights get another block's scale. A block is
    a run of neighbours: reshape to [block, block_size], or use `repeat_interleave`."""
    return dequantize_nf4(packed, absmax.repeat(2 * len(packed) // len(absmax)), shape)


@for_dequantize_nf4("indexed with uint8")
def _byte_mask(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """PyTorch takes a uint8 index for a mask of True and False, and not for places in the table, so no real layer
    would load. Index with `codes.long()`."""
    return (NF4_LEVELS[unpack_codes(packed)].reshape(len(absmax), -1) * absmax[:, None]).reshape(shape)


@for_dequantize_nf4("one bit for four")
def _one_bit(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """`& 4` keeps a single bit, and the low four are `& 15`, or 0b1111. Every second weight of the model would come
    back negative."""
    return dequantize_nf4(packed & 0b1111_0100, absmax, shape)


# nf4_bytes

for_nf4_bytes = Mistakes()


@for_nf4_bytes("absmax not counted")
def _codes_only(weights: int, block_size: int, double_quant: bool) -> int:
    """You counted the codes alone. In blocks of 64, the absmax values of a 7B model take over 400 MB more, which can
    decide whether it fits."""
    return weights // 2


@for_nf4_bytes("a byte for each code")
def _unpacked(weights: int, block_size: int, double_quant: bool) -> int:
    """Two codes share a byte. You would expect a 4-bit model to need as much memory as an 8-bit one."""
    return nf4_bytes(weights, block_size, double_quant) + weights // 2


@for_nf4_bytes("second absmax not counted")
def _no_second_level(weights: int, block_size: int, double_quant: bool) -> int:
    """The 8-bit absmax values are quantized too, so each group of them needs an fp32 absmax of its own. It is small,
    but without it no weight can be read back."""
    return weights // 2 + weights // block_size * (1 if double_quant else 4)


@for_nf4_bytes("last group not counted")
def _rounded_down(weights: int, block_size: int, double_quant: bool) -> int:
    """You rounded the number of groups down. A last group of fewer than 256 blocks needs its absmax too, or the end
    of the layer can't be read back."""
    return (
        _no_second_level.function(weights, block_size, double_quant) + weights // block_size // 256 * 4 * double_quant
    )


@for_nf4_bytes("an empty group counted")
def _group_too_many(weights: int, block_size: int, double_quant: bool) -> int:
    """`blocks // 256 + 1` is one too many when the blocks fill their groups exactly, as they do in every layer of
    Llama-3.1-8B. Round up with `math.ceil`."""
    return _rounded_down.function(weights, block_size, double_quant) + 4 * double_quant


@for_nf4_bytes("groups of weights")
def _groups_of_weights(weights: int, block_size: int, double_quant: bool) -> int:
    """A group is 256 blocks, and not 256 weights. Double quantization would seem to save a third less than it does."""
    return _no_second_level.function(weights, block_size, double_quant) + 4 * math.ceil(weights / 256) * double_quant


@for_nf4_bytes("codes counted in one branch only")
def _one_branch(weights: int, block_size: int, double_quant: bool) -> int:
    """Without double quantization you count the absmax values alone, a ninth of the layer. `a + b if flag else c`
    leaves `a` out of the second branch: put brackets round the choice."""
    return nf4_bytes(weights, block_size, double_quant) - (0 if double_quant else weights // 2)


# bnb_config

for_bnb_config = Mistakes()


def _without(setting: str, quant: str, compute_dtype: torch.dtype) -> Any:
    config = bnb_config(quant, compute_dtype)
    return BitsAndBytesConfig(**{name: getattr(config, name) for name in BITS + FOUR_BIT if name != setting})


@for_bnb_config("FP4 by default")
def _fp4(quant: str, compute_dtype: torch.dtype) -> Any:
    """Unless you name NF4, 4 bits means FP4, another table of levels. The model loads and talks, but an adapter that
    was trained over NF4 would sit on weights that it never saw."""
    return _without("bnb_4bit_quant_type", quant, compute_dtype)


@for_bnb_config("no double quantization")
def _single(quant: str, compute_dtype: torch.dtype) -> Any:
    """Double quantization is off, which costs a 7B model about 300 MB. If you did ask for it, check the spelling:
    the config ignores a keyword that it doesn't know."""
    return _without("bnb_4bit_use_double_quant", quant, compute_dtype)


@for_bnb_config("compute dtype left at fp32")
def _fp32(quant: str, compute_dtype: torch.dtype) -> Any:
    """The config never got `compute_dtype`, so every layer would multiply in fp32, and leave a GPU's faster 16-bit
    arithmetic unused."""
    return _without("bnb_4bit_compute_dtype", quant, compute_dtype)


@for_bnb_config("4 bits never switched on")
def _never_on(quant: str, compute_dtype: torch.dtype) -> Any:
    """The `bnb_4bit_` settings only describe the format. Without `load_in_4bit=True`, nothing asks for a
    4-bit model."""
    return _without("load_in_4bit", quant, compute_dtype)


@for_bnb_config("compute dtype fixed at bf16")
def _always_bf16(quant: str, compute_dtype: torch.dtype) -> Any:
    """You wrote the example's dtype, and ignored `compute_dtype`. Older GPUs and most CPUs have no bf16 arithmetic,
    and would run slowly."""
    return bnb_config(quant, torch.bfloat16)
