"""Lesson 06: quantized loading."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int8
from torch import Tensor
from transformers import BitsAndBytesConfig

from helpers.course.checking import Case, Exercise, mistake, require
from helpers.course.checks import props
from helpers.course.nf4 import NF4_LEVELS, dequantize_nf4, pack_codes, quantize_nf4, unpack_codes
from helpers.quant.bnb import bnb_config
from helpers.quant.damage import mean_kl

Pair = tuple[Tensor, Tensor]
INT8_LEVELS = torch.arange(-127, 128) / 127


def _near_levels(rng: random.Random, levels: Tensor, blocks: int, block_size: int) -> Float[Tensor, "block weight"]:
    """Blocks of differing absmax, with each weight at most 0.4 of the way from one level to the next."""

    def weight() -> float:
        index = rng.randrange(len(levels) - 1)
        return float(levels[index].lerp(levels[index + 1], rng.uniform(-0.4, 0.4) % 1))

    rows = [[rng.choice([-1.0, 1.0]), *(weight() for _ in range(block_size - 1))] for _ in range(blocks)]
    absmax = torch.tensor([[10 ** rng.uniform(-2, 1)] for _ in rows])
    return torch.tensor([rng.sample(row, block_size) for row in rows]) * absmax


def _observe_codes(answer: Callable[..., Any], *case: Any) -> dict[str, Any]:
    result = answer(*case)
    require(
        isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(part, Tensor) for part in result),
        "Return two tensors: the codes, and then the absmax.",
    )
    return {"codes": result[0], "dtype of the codes": result[0].dtype, "absmax": result[1]}


# quantize_int8


def quantize_int8(weight: Float[Tensor, "out in"]) -> tuple[Int8[Tensor, "out in"], Float[Tensor, " out"]]:
    absmax = weight.abs().amax(dim=-1)
    return _int8_codes(weight, absmax), absmax


def _int8_codes(weight: Tensor, absmax: Tensor, top: int = 127) -> Tensor:
    return (weight / absmax[:, None] * top).round().long().to(torch.int8)


@mistake("truncated")
def _truncated(weight: Tensor) -> Pair:
    """A cast to an integer type cuts the fraction off. That doubles the typical error, and pulls every weight of the
    model towards zero. Call `round` first."""
    absmax = weight.abs().amax(-1)
    return (weight / absmax[:, None] * 127).to(torch.int8), absmax


@mistake("largest value, not largest magnitude")
def _no_abs(weight: Tensor) -> Pair:
    """You took the maximum without `abs`. A negative weight that is larger still then falls outside the range of int8,
    and wraps round: the layer's most important weight gets another value, and often the other sign."""
    return _int8_codes(weight, weight.amax(-1)), weight.amax(-1)


@mistake("128 for 127")
def _wraps(weight: Tensor) -> Pair:
    """int8 ends at 127. A row's largest positive weight becomes 128, which wraps round to -128 and changes its sign."""
    absmax = weight.abs().amax(-1)
    return _int8_codes(weight, absmax, top=128), absmax


@mistake("one absmax for the whole layer")
def _per_layer(weight: Tensor) -> Pair:
    """You took one maximum over all rows. A single outlier then makes the steps coarse for the whole layer, as it did
    at the top of this lesson."""
    return _int8_codes(weight, weight.abs().max()[None]), weight.abs().max()


@mistake("codes left wide")
def _left_float(weight: Tensor) -> Pair:
    """The values are right, but each still takes four bytes, so the model is damaged and no smaller.
    End with `.to(torch.int8)`."""
    codes, absmax = quantize_int8(weight)
    return codes.float(), absmax


@mistake("rounded too soon")
def _rounded_early(weight: Tensor) -> Pair:
    """You rounded before multiplying by 127, which leaves three levels of the 255. Nearly every weight of a real layer
    would become 0."""
    absmax = weight.abs().amax(-1)
    return 127 * _int8_codes(weight, absmax, top=1), absmax


QUANTIZE_INT8 = Exercise(
    reference=quantize_int8,
    examples=[
        (torch.tensor([[0.1, -0.4, 1.0]]),),
        (torch.tensor([[0.1, -0.4, 1.0], [-0.05, 0.01, 0.04]]),),
        (torch.tensor([[0.2, 3.0], [-0.7, -0.1]]),),
    ],
    draw=lambda rng: (_near_levels(rng, INT8_LEVELS, rng.randint(1, 4), rng.randint(2, 8)),),
    run=_observe_codes,
    shown=lambda weight: {"weight": weight},
    mistakes=[_truncated, _no_abs, _wraps, _per_layer, _left_float, _rounded_early],
    forbids=["int8_vectorwise_quant", "quantize_per_channel"],
)


# mean_kl


def _kl_terms(reference: Tensor, logits: Tensor) -> Tensor:
    p, q = reference.softmax(-1), logits.softmax(-1)
    return p * (p.log() - q.log())


def _draw_logit_pair(rng: random.Random) -> Case:
    shape = [*rng.choice([[], [3], [5], [2, 3]]), rng.randint(2, 7)]
    reference, noise = torch.randn(2, *shape, generator=props.generator(rng))
    return 2 * reference, 2 * reference + noise + rng.uniform(-3, 3)


@mistake("the wrong way round")
def _reversed(reference: Tensor, logits: Tensor) -> float:
    """You weighted the tokens by the quantized model's probabilities. It could then lose a likely token altogether
    and hardly be charged for it. Note that `F.kl_div` takes the reference *second*."""
    return mean_kl(logits, reference)


@mistake("averaged over the vocabulary")
def _over_vocabulary(reference: Tensor, logits: Tensor) -> float:
    """You took the mean over the vocabulary too, as `F.kl_div` does by default. With 49,152 tokens, a model that talks
    gibberish would score close to 0. Sum over the vocabulary, and average over the positions."""
    return mean_kl(reference, logits) / reference.shape[-1]


@mistake("summed over positions")
def _summed(reference: Tensor, logits: Tensor) -> float:
    """You added the positions up, so the same model would look twice as damaged on twice as much text."""
    return mean_kl(reference, logits) * reference.shape[:-1].numel()


@mistake("averaged over the first axis only")
def _batchmean(reference: Tensor, logits: Tensor) -> float:
    """You divided by the length of the first axis, as `reduction="batchmean"` does. On logits of shape [1, seq, vocab]
    that is a sum over the text, and a longer text would look like more damage."""
    return _summed.function(reference, logits) / len(reference)


@mistake("cross-entropy")
def _cross_entropy(reference: Tensor, logits: Tensor) -> float:
    """You left out the log p term, which gives the cross-entropy. It counts the reference's own uncertainty as damage,
    so a perfect copy would not score 0."""
    return -(reference.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean().item()


@mistake("log of softmax")
def _log_of_zero(reference: Tensor, logits: Tensor) -> float:
    """A very unlikely token's probability rounds to 0, and its log is minus infinity. One such token in the
    vocabulary makes the whole measurement NaN or infinite. `log_softmax` never forms the probability."""
    return _kl_terms(reference, logits).sum(-1).mean().item()


@mistake("logits for log-probabilities")
def _raw_logits(reference: Tensor, logits: Tensor) -> float:
    """Logits are log-probabilities only after `log_softmax`. Adding a constant to them changes no probability, yet it
    would count as damage here, or even as less than none."""
    return (reference.softmax(-1) * (reference - logits)).sum(-1).mean().item()


@mistake("epsilon in the log")
def _epsilon(reference: Tensor, logits: Tensor) -> float:
    """A small number added to each probability caps what a lost token can cost, so the worst damage is understated.
    `log_softmax` needs none."""
    p, q = reference.softmax(-1), logits.softmax(-1)
    return (p * ((p + 1e-10).log() - (q + 1e-10).log())).sum(-1).mean().item()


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
    mistakes=[_reversed, _over_vocabulary, _summed, _batchmean, _cross_entropy, _log_of_zero, _raw_logits, _epsilon],
)


# quantize_nf4


def _draw_weight(rng: random.Random) -> tuple[Tensor, int]:
    block_size, blocks = rng.choice([2, 4, 8]), rng.randint(1, 4)
    rows = rng.choice([rows for rows in (1, 2, 3, 4) if blocks * block_size % rows == 0])
    return _near_levels(rng, NF4_LEVELS, blocks, block_size).reshape(rows, -1), block_size


def _scaled(weight: Tensor, block_size: int) -> Pair:
    _, absmax = quantize_nf4(weight, block_size)
    return weight.flatten() / absmax.repeat_interleave(block_size), absmax


def _nearest(values: Tensor) -> Tensor:
    return (values.reshape(-1, 1) - NF4_LEVELS).abs().argmin(-1).to(torch.uint8)


@mistake("next level up, not the nearest")
def _rounded_up(weight: Tensor, block_size: int) -> Pair:
    """You searched among the levels themselves, which finds the next one up. Every weight of the model would grow by
    half a step on average. Search among the midpoints between the levels."""
    scaled, absmax = _scaled(weight, block_size)
    return torch.bucketize(scaled, NF4_LEVELS).to(torch.uint8), absmax


@mistake("evenly spaced levels")
def _even_levels(weight: Tensor, block_size: int) -> Pair:
    """You rounded to 16 evenly spaced levels. The codes will be read through NF4's table, which is closer together
    near 0, so the weights would come back with other values."""
    scaled, absmax = _scaled(weight, block_size)
    return ((scaled + 1) * 7.5).round().to(torch.uint8), absmax


@mistake("not divided by the absmax")
def _unscaled(weight: Tensor, block_size: int) -> Pair:
    """You compared the raw weights with the levels, which run from -1 to 1. Real weights are small, so most would get
    the few codes around 0, and shrink again when they are multiplied by the absmax."""
    return _nearest(weight), _scaled(weight, block_size)[1]


@mistake("a block is a row")
def _by_row(weight: Tensor, block_size: int) -> Pair:
    """You took one absmax for each row, and ignored `block_size`. An outlier would coarsen thousands of weights, where
    it should coarsen 64."""
    return quantize_nf4(weight, weight.shape[-1])


@mistake("largest value, not largest magnitude")
def _signed_max(weight: Tensor, block_size: int) -> Pair:
    """You took the maximum without `abs`. In half of all blocks the largest weight is negative, and would be cut
    down to the size of the largest positive one."""
    blocks = weight.reshape(-1, block_size)
    return _nearest(blocks / blocks.amax(-1, keepdim=True)), blocks.amax(-1)


@mistake("codes left wide")
def _left_long(weight: Tensor, block_size: int) -> Pair:
    """The values are right, but an int64 takes eight bytes, twice as many as the weight did.
    End with `.to(torch.uint8)`."""
    codes, absmax = quantize_nf4(weight, block_size)
    return codes.long(), absmax


@mistake("half gaps for midpoints")
def _half_gaps(weight: Tensor, block_size: int) -> Pair:
    """A midpoint is half the sum of two levels, and you took half their difference. Those are all positive, so every
    negative weight of the model would get code 0, which is -1."""
    scaled, absmax = _scaled(weight, block_size)
    return torch.bucketize(scaled, NF4_LEVELS.diff() / 2).to(torch.uint8), absmax


@mistake("distance without abs")
def _signed_distance(weight: Tensor, block_size: int) -> Pair:
    """Without `abs`, the smallest difference is the most negative one, which is always at the same end of the table.
    Every weight of the model would get one code."""
    scaled, absmax = _scaled(weight, block_size)
    return (scaled[:, None] - NF4_LEVELS).argmin(-1).to(torch.uint8), absmax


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
    run=_observe_codes,
    shown=lambda weight, block_size: {"weight": weight, "block_size": block_size},
    mistakes=[_rounded_up, _even_levels, _unscaled, _by_row, _signed_max, _left_long, _half_gaps, _signed_distance],
    forbids=["quantize_4bit"],
)


# pack_codes


def _bytes(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.uint8)


def _observe_bytes(answer: Callable[..., Any], codes: Tensor) -> dict[str, Any]:
    packed = answer(codes)
    return {"bytes": packed, "dtype": getattr(packed, "dtype", None)}


@mistake("first code in the low bits")
def _low_first(codes: Tensor) -> Tensor:
    """You put the first code of each pair in the low four bits. GPTQ does pack that way, but bitsandbytes would read
    every pair of weights swapped, with no error and a reply of gibberish."""
    return (codes[1::2] << 4) | codes[0::2]


@mistake("halves paired, not neighbours")
def _halves(codes: Tensor) -> Tensor:
    """You paired the first half of the codes with the second half. A reader expects neighbours, and would shuffle
    the layer's weights."""
    first, second = codes.chunk(2)
    return (first << 4) | second


@mistake("shifted after adding")
def _precedence(codes: Tensor) -> Tensor:
    """`a << 4 + b` means `a << (4 + b)`, so both codes are lost, and most of the layer would read as code 0.
    Put brackets round the shift."""
    return codes[0::2] << 4 + codes[1::2]


@mistake("joined with &")
def _anded(codes: Tensor) -> Tensor:
    """`&` keeps the bits that both sides have, and these two share none, so every byte of the layer would be 0.
    Join them with `|`."""
    return (codes[0::2] << 4) & codes[1::2]


@mistake("bytes left wide")
def _bytes_long(codes: Tensor) -> Tensor:
    """The values are right, but each takes eight bytes: `sum`, for one, gives int64. End with `.to(torch.uint8)`."""
    return pack_codes(codes).long()


PACK_CODES = Exercise(
    reference=pack_codes,
    examples=[(_bytes(1, 2),), (_bytes(10, 0, 15, 13),), (_bytes(15, 15, 0, 0, 7, 8),)],
    draw=lambda rng: (_bytes(*rng.choices(range(16), k=2 * rng.randint(1, 8))),),
    run=_observe_bytes,
    mistakes=[_low_first, _halves, _precedence, _anded, _bytes_long],
)


# dequantize_nf4


def _stored(weight: Tensor, block_size: int) -> Case:
    codes, absmax = quantize_nf4(weight, block_size)
    return pack_codes(codes), absmax, tuple(weight.shape)


@mistake("low bits read first")
def _read_swapped(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """Each pair of weights is swapped: the first code is in the high four bits. The layer's histogram would look
    perfect, and the model would talk gibberish."""
    return dequantize_nf4(_low_first.function(unpack_codes(packed)), absmax, shape)


@mistake("halves joined, not interleaved")
def _concatenated(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You put all the high codes before all the low ones, which shuffles the layer's weights. A byte's two codes are
    neighbours: stack them on a last axis, and then flatten."""
    return dequantize_nf4(pack_codes(torch.cat([packed >> 4, packed & 15])), absmax, shape)


@mistake("absmax forgotten")
def _levels_only(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You returned the levels, which run from -1 to 1. Every block of the model would be stretched to the same size."""
    return dequantize_nf4(packed, torch.ones_like(absmax), shape)


@mistake("absmax tiled")
def _tiled(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """You cycled through the absmax values, as `repeat` does, so most weights get another block's scale. A block is
    a run of neighbours: reshape to [block, block_size], or use `repeat_interleave`."""
    return dequantize_nf4(packed, absmax.repeat(2 * len(packed) // len(absmax)), shape)


@mistake("indexed with uint8")
def _byte_mask(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """PyTorch takes a uint8 index for a mask of True and False, and not for places in the table, so no real layer
    would load. Index with `codes.long()`."""
    return (NF4_LEVELS[unpack_codes(packed)].reshape(len(absmax), -1) * absmax[:, None]).reshape(shape)


@mistake("one bit for four")
def _one_bit(packed: Tensor, absmax: Tensor, shape: tuple[int, int]) -> Tensor:
    """`& 4` keeps a single bit, and the low four are `& 15`, or 0b1111. Every second weight of the model would come
    back negative."""
    return dequantize_nf4(packed & 0b1111_0100, absmax, shape)


DEQUANTIZE_NF4 = Exercise(
    reference=dequantize_nf4,
    examples=[
        (_bytes(160), torch.tensor([2.0]), (1, 2)),
        *(_stored(*case) for case in QUANTIZE_NF4.examples),
    ],
    draw=lambda rng: _stored(*_draw_weight(rng)),
    shown=lambda packed, absmax, shape: {
        "packed": packed,
        "(its codes)": unpack_codes(packed),
        "absmax": absmax,
        "shape": shape,
    },
    mistakes=[_read_swapped, _concatenated, _levels_only, _tiled, _byte_mask, _one_bit],
    forbids=["dequantize_4bit"],
)


# nf4_bytes


def nf4_bytes(weights: int, block_size: int, double_quant: bool) -> int:
    blocks = weights // block_size
    if double_quant:
        return weights // 2 + blocks + 4 * math.ceil(blocks / 256)
    return weights // 2 + 4 * blocks


def _draw_sizes(rng: random.Random) -> Case:
    block_size = rng.choice([32, 64, 128, 256])
    return block_size * rng.choice([rng.randint(1, 2000), 256 * rng.randint(1, 9)]), block_size, rng.random() < 0.7


@mistake("absmax not counted")
def _codes_only(weights: int, block_size: int, double_quant: bool) -> int:
    """You counted the codes alone. In blocks of 64, the absmax values of a 7B model take over 400 MB more, which can
    decide whether it fits."""
    return weights // 2


@mistake("a byte for each code")
def _unpacked(weights: int, block_size: int, double_quant: bool) -> int:
    """Two codes share a byte. You would expect a 4-bit model to need as much memory as an 8-bit one."""
    return nf4_bytes(weights, block_size, double_quant) + weights // 2


@mistake("second absmax not counted")
def _no_second_level(weights: int, block_size: int, double_quant: bool) -> int:
    """The 8-bit absmax values are quantized too, so each group of them needs an fp32 absmax of its own. It is small,
    but without it no weight can be read back."""
    return weights // 2 + weights // block_size * (1 if double_quant else 4)


@mistake("last group not counted")
def _rounded_down(weights: int, block_size: int, double_quant: bool) -> int:
    """You rounded the number of groups down. A last group of fewer than 256 blocks needs its absmax too, or the end
    of the layer can't be read back."""
    return (
        _no_second_level.function(weights, block_size, double_quant) + weights // block_size // 256 * 4 * double_quant
    )


@mistake("an empty group counted")
def _group_too_many(weights: int, block_size: int, double_quant: bool) -> int:
    """`blocks // 256 + 1` is one too many when the blocks fill their groups exactly, as they do in every layer of
    Llama-3.1-8B. Round up with `math.ceil`."""
    return _rounded_down.function(weights, block_size, double_quant) + 4 * double_quant


@mistake("groups of weights")
def _groups_of_weights(weights: int, block_size: int, double_quant: bool) -> int:
    """A group is 256 blocks, and not 256 weights. Double quantization would seem to save a third less than it does."""
    return _no_second_level.function(weights, block_size, double_quant) + 4 * math.ceil(weights / 256) * double_quant


@mistake("codes counted in one branch only")
def _one_branch(weights: int, block_size: int, double_quant: bool) -> int:
    """Without double quantization you count the absmax values alone, a ninth of the layer. `a + b if flag else c`
    leaves `a` out of the second branch: put brackets round the choice."""
    return nf4_bytes(weights, block_size, double_quant) - (0 if double_quant else weights // 2)


NF4_BYTES = Exercise(
    reference=nf4_bytes,
    examples=[(128, 64, False), (128, 64, True), (64 * 256, 64, True), (32 * 257, 32, True), (4096**2, 64, True)],
    draw=_draw_sizes,
    mistakes=[
        _codes_only,
        _unpacked,
        _no_second_level,
        _rounded_down,
        _group_too_many,
        _groups_of_weights,
        _one_branch,
    ],
    tolerance=0.0,
)


# bnb_config

_BITS = ["load_in_4bit", "load_in_8bit"]
_FOUR_BIT = ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"]


def _observe_config(answer: Callable[..., Any], quant: str, compute_dtype: torch.dtype) -> dict[str, Any]:
    config = answer(quant, compute_dtype)
    require(isinstance(config, BitsAndBytesConfig), f"Return a BitsAndBytesConfig. Yours is {config!r:.60}.")
    return {name: getattr(config, name) for name in (_BITS if quant == "int8" else _BITS + _FOUR_BIT)}


def _without(setting: str, quant: str, compute_dtype: torch.dtype) -> Any:
    config = bnb_config(quant, compute_dtype)
    return BitsAndBytesConfig(**{name: getattr(config, name) for name in _BITS + _FOUR_BIT if name != setting})


@mistake("FP4 by default")
def _fp4(quant: str, compute_dtype: torch.dtype) -> Any:
    """Unless you name NF4, 4 bits means FP4, another table of levels. The model loads and talks, but an adapter that
    was trained over NF4 would sit on weights that it never saw."""
    return _without("bnb_4bit_quant_type", quant, compute_dtype)


@mistake("no double quantization")
def _single(quant: str, compute_dtype: torch.dtype) -> Any:
    """Double quantization is off, which costs a 7B model about 300 MB. If you did ask for it, check the spelling:
    the config ignores a keyword that it doesn't know."""
    return _without("bnb_4bit_use_double_quant", quant, compute_dtype)


@mistake("compute dtype left at fp32")
def _fp32(quant: str, compute_dtype: torch.dtype) -> Any:
    """The config never got `compute_dtype`, so every layer would multiply in fp32, and leave a GPU's faster 16-bit
    arithmetic unused."""
    return _without("bnb_4bit_compute_dtype", quant, compute_dtype)


@mistake("4 bits never switched on")
def _never_on(quant: str, compute_dtype: torch.dtype) -> Any:
    """The `bnb_4bit_` settings only describe the format. Without `load_in_4bit=True`, nothing asks for a
    4-bit model."""
    return _without("load_in_4bit", quant, compute_dtype)


@mistake("compute dtype fixed at bf16")
def _always_bf16(quant: str, compute_dtype: torch.dtype) -> Any:
    """You wrote the example's dtype, and ignored `compute_dtype`. Older GPUs and most CPUs have no bf16 arithmetic,
    and would run slowly."""
    return bnb_config(quant, torch.bfloat16)


_DTYPES = [torch.bfloat16, torch.float16, torch.float32]

BNB_CONFIG = Exercise(
    reference=bnb_config,
    examples=[("int8", torch.float32), *(("nf4", dtype) for dtype in _DTYPES)],
    draw=lambda rng: (rng.choice(["int8", "nf4"]), rng.choice(_DTYPES)),
    draws=8,
    run=_observe_config,
    mistakes=[_fp4, _single, _fp32, _never_on, _always_bf16],
)

EXERCISES = [QUANTIZE_INT8, MEAN_KL, QUANTIZE_NF4, PACK_CODES, DEQUANTIZE_NF4, NF4_BYTES, BNB_CONFIG]
