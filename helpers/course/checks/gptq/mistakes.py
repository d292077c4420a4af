"""Lesson 08's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.gptq import reference as right
from helpers.course.checks.gptq.props import compensate
from helpers.quant.damage import relative_error
from helpers.quant.gptq.packing import pack_zero_points
from helpers.quant.gptq.rounding import act_order, round_to_nearest

for_first_bad_layer = Mistakes()


@for_first_bad_layer("inherited error counted")
def _inherited(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You compare the outputs of two separate runs, so each layer's error includes the errors of all the layers before
    it. In a healthy 4-bit model those errors add up, and you would blame a correct layer. Give both layers the same
    input."""
    ours, theirs = right.linear_calls(model, ids), right.linear_calls(reference, ids)
    return right.first_above({name: relative_error(theirs[name][1], ours[name][1]) for name in ours}, tolerance)


@for_first_bad_layer("NaN passes")
def _nan_passes(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """`error > tolerance` is False when the error is NaN, so your search skips that layer. A model that overflows in
    fp16 would be reported as healthy. Test `not error <= tolerance`."""
    errors = right.measure_layers(model, reference, ids)
    return next((name for name, error in errors.items() if error > tolerance), None)


@for_first_bad_layer("listed order, not running order")
def _listed_order(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You search in the order of `named_modules()`, which need not be the order in which the layers run. After an
    overflow every later layer gives NaN, so you could blame a correct layer. Record the layers in the order in which
    their hooks are called."""
    errors = right.measure_layers(model, reference, ids)
    return right.first_above({name: errors[name] for name, _ in model.named_modules() if name in errors}, tolerance)


@for_first_bad_layer("hooks left behind")
def _hooks_left(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Your hooks are still on the model, and would run for every token that the model generates. Each call of
    `register_forward_hook` returns a handle. Keep every handle, and call its `remove()`."""
    model.lm_head.register_forward_hook(lambda *_: None)
    return right.first_bad_layer(model, reference, ids, tolerance)


for_unpack = Mistakes()


def _by_word(words: Tensor, bits: int) -> Tensor:
    """[word, field, out]"""
    return right.unpack(words, bits).unflatten(0, (len(words), -1))


@for_unpack("high bits first")
def _high_first(words: Tensor, bits: int) -> Tensor:
    """You read each word from the left, as it is written. The first field is in the lowest bits, on the right. In a
    real model, every weight would be multiplied by the wrong input."""
    return _by_word(words, bits).flip(1).flatten(0, 1)


@for_unpack("words interleaved")
def _interleaved(words: Tensor, bits: int) -> Tensor:
    """You list the first field of every word, then the second field of every word. List all the fields of one word
    before those of the next. Your shape is right, so a model would load with no error, but with its rows of weights in
    the wrong order."""
    return _by_word(words, bits).transpose(0, 1).flatten(0, 1)


@for_unpack("mask fixed at 4 bits")
def _fixed_mask(words: Tensor, bits: int) -> Tensor:
    """You keep 4 bits of each field, whatever the field's width. The mask should be `2**bits - 1`. Every 4-bit model
    would work, and every 8-bit model would write gibberish."""
    return torch.stack([words >> shift for shift in range(0, 32, bits)], dim=1).flatten(0, 1) & 0xF


for_zero_points = Mistakes()


@for_zero_points("one added after unpacking")
def _added_after(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You add 1 to each field after unpacking. A zero point of 0 then reads as `2**bits`, and the next zero point, from
    which the subtraction borrowed, is 1 too low. Only asymmetric checkpoints can have a zero point of 0, so this bug is
    easy to miss. Add to the packed word."""
    return right.zero_points(qzeros, bits, False) + less_one


@for_zero_points("borrow not repaid")
def _not_repaid(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You add 1 to each field separately, and wrap the result around. A zero point of 0 comes out right. But storing
    that 0 borrowed from the next field, so the next zero point stays 1 too low. Add to the packed word, so that the
    carry reaches the next field."""
    return (right.zero_points(qzeros, bits, False) + less_one) % 2**bits


@for_zero_points("unpacked down the groups")
def _down_the_groups(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You unpack `qzeros` into more rows, as for `qweight`. A word of `qzeros` holds neighbouring outputs, so it must
    unpack into more columns. Transpose before `unpack`, and again after. A reshape would mend the shape, but could give
    an output another output's zero point."""
    return right.unpack(pack_zero_points(right.zero_points(qzeros, bits, less_one), bits, False), bits)


@for_zero_points("reshaped, not transposed")
def _reshaped(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """When a group has several words, you list the first field of each word, then the second field of each. Outputs
    would get each other's zero points. A reshape can't put them in order. Transpose before `unpack`, and again
    after."""
    return _down_the_groups.function(qzeros, bits, less_one).reshape(len(qzeros), -1)


@for_zero_points("ones fixed at 8 bits")
def _fixed_ones(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You add 0x01010101, which has a 1 in every field only when the fields have 8 bits. In a 4-bit model, the weights
    of every second output would be one level too high. Build the word of ones from `bits`."""
    return right.zero_points(qzeros + 0x01010101 * less_one, bits, False)


for_dequantize = Mistakes()


@for_dequantize("g_idx ignored")
def _in_input_order(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You assume that neighbouring inputs share a group. In many checkpoints they don't, and `g_idx` gives each input's
    group. Most weights would get another group's scale, which damages the model at any number of bits."""
    return right.dequantize(q, zeros, scales, g_idx.sort().values)


@for_dequantize("zero point taken off last")
def _scaled_first(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You multiply the code by the scale, and then subtract the zero point. The zero point is a code too, so subtract
    it first. Real weights are around 0.1, and at 8 bits all of yours would be near -128."""
    return q * scales.float()[g_idx] - zeros[g_idx]


@for_dequantize("unsigned subtraction")
def _wrapped(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You subtract in uint8, where 1 - 2 is 255. Every negative weight would become a large positive weight. Convert to
    float before you subtract."""
    return (q - zeros[g_idx]) * scales.float()[g_idx]


@for_dequantize("multiplied in fp16")
def _half_product(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """Your product is rounded to fp16, which holds about three digits, before it becomes fp32. That rounding adds an
    extra error to every weight. Convert `scales` to fp32 before you multiply."""
    return right.dequantize(q, zeros, scales, g_idx).half().float()


for_round_with_compensation = Mistakes()


@for_round_with_compensation("no compensation")
def _nearest(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """Each weight gets the level that is nearest to its original value, so no correction reaches a row before that row
    is rounded. That is plain rounding, which damages a 4-bit model much more. Round each row after its corrections, and
    take the shares from *row* i of `factor`."""
    return round_to_nearest(weight, scale, zero, bits)


@for_round_with_compensation("codes not clamped")
def _unclamped(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """A correction can push a weight past the last level, and your code for that weight is out of range. Once packed,
    such a code would overwrite bits of the next field. Clamp each code before you work out its error."""
    return compensate(weight, factor, scale, zero, bits, clamped=False)[0]


@for_round_with_compensation("error measured before clamping")
def _clamped_late(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """Your codes are clamped, but you measure each error from the code before it was clamped. Clamping causes the
    largest errors, and no later input would make up for them. Clamp each code before you work out its error."""
    return compensate(weight, factor, scale, zero, bits, clamped=False)[0].clamp(0, 2**bits - 1)


for_act_order_groups = Mistakes()


@for_act_order_groups("order for rank")
def _order_for_rank(hessian: Tensor, group_size: int) -> Tensor:
    """`argsort` says which input goes on each turn, but you need the turn on which each input goes. A second `argsort`
    turns the first list into the second. With your `g_idx`, weights would be read back with another group's scale."""
    return act_order(hessian) // group_size


@for_act_order_groups("quietest first")
def _quietest_first(hessian: Tensor, group_size: int) -> Tensor:
    """Your group 0 holds the inputs with the smallest diagonal entries. The inputs that matter most would be rounded
    last, when no inputs are left to make up for their errors. Sort in descending order."""
    return right.act_order_groups(-hessian, group_size)


@for_act_order_groups("groups in sorted order")
def _left_sorted(hessian: Tensor, group_size: int) -> Tensor:
    """You return the groups of the inputs after sorting. The checkpoint keeps the inputs in their own order, so `g_idx`
    must be in that order too. Otherwise a loader gives most inputs another group's scale."""
    return torch.arange(len(hessian)) // group_size
