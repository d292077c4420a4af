"""Lesson 08's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from helpers.course.checking import Mistakes
from helpers.course.checks.gptq.props import LINEARS, compensate
from helpers.course.checks.gptq.reference import (
    act_order_groups,
    dequantize,
    first_above,
    first_bad_layer,
    linear_calls,
    measure_layers,
    round_with_compensation,
    unpack,
    zero_points,
)
from helpers.quant.damage import relative_error
from helpers.quant.gptq.packing import pack_zero_points
from helpers.quant.gptq.rounding import act_order, round_to_nearest

# first_bad_layer

for_first_bad_layer = Mistakes()


@for_first_bad_layer("inherited error counted")
def _inherited(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You ran each model on its own, so a layer is charged with the errors of all the layers before it. In a healthy
    4-bit model those add up, and you would accuse a sound layer. Give the reference's layer the same input."""
    ours, theirs = linear_calls(model, ids), linear_calls(reference, ids)
    return first_above({name: relative_error(theirs[name][1], ours[name][1]) for name in ours}, tolerance)


@for_first_bad_layer("NaN passes")
def _nan_passes(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Every comparison with NaN is False, so `error > tolerance` lets it through. A model that overflows in fp16
    would be pronounced healthy. Ask `not error <= tolerance`."""
    return next((name for name, error in measure_layers(model, reference, ids).items() if error > tolerance), None)


@for_first_bad_layer("last bad layer")
def _last_bad(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Each bad layer overwrites the one that you found before it. After an overflow every later layer gives NaN,
    so you would always accuse the last layer of the model."""
    return first_above(dict(reversed(measure_layers(model, reference, ids).items())), tolerance)


@for_first_bad_layer("absolute error")
def _absolute(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You didn't divide by the size of the reference's output. A real model's layers differ in size by
    thousands of times, so you would find a loud layer and not a wrong one."""
    return first_above(measure_layers(model, reference, ids, lambda a, b: float((a - b).norm())), tolerance)


@for_first_bad_layer("weights compared")
def _weights_compared(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You never find a bad layer. If you compare weights: a faulty kernel holds the right ones and computes the
    wrong thing with them, so only a layer's output gives it away."""
    pairs = {name: (reference.get_submodule(name).weight, model.get_submodule(name).weight) for name in LINEARS}
    return first_above({name: relative_error(*pair) for name, pair in pairs.items()}, tolerance)


@for_first_bad_layer("hooks left behind")
def _hooks_left(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Your hooks are still on the model, and would run at every token that it ever generates.
    `register_forward_hook` returns a handle: keep it, and call its `remove()`."""
    model.lm_head.register_forward_hook(lambda *_: None)
    return first_bad_layer(model, reference, ids, tolerance)


@for_first_bad_layer("divided by the suspect's output")
def _own_size(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You divided by the size of the layer's own output, and not the reference's. A layer that is a thousand times
    too loud would then have an error of just under 1."""
    return first_above(measure_layers(model, reference, ids, lambda a, b: relative_error(b, a)), tolerance)


@for_first_bad_layer("sizes compared")
def _sizes_compared(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You took the difference of two norms, and not the norm of the difference. A kernel that shuffles its outputs
    leaves their size as it was, and would be pronounced healthy."""
    return first_above(
        measure_layers(model, reference, ids, lambda a, b: relative_error(a.norm(), b.norm())), tolerance
    )


@for_first_bad_layer("not only linear layers")
def _any_layer(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You test other layers too. GPTQ quantizes only the linear ones, so you could accuse a layer that has no codes
    to misread. Ask `isinstance(layer, nn.Linear)`."""
    calls = linear_calls(model, ids, (nn.Linear, type(model.model.norm)))
    errors = {name: relative_error(reference.get_submodule(name)(x), output) for name, (x, output) in calls.items()}
    return first_above(errors, tolerance)


# unpack

for_unpack = Mistakes()


def _shifted(words: Tensor, bits: int) -> Int[Tensor, "word field out"]:
    return torch.stack([words >> shift for shift in range(0, 32, bits)], dim=1)


@for_unpack("high bits first")
def _high_first(words: Tensor, bits: int) -> Tensor:
    """You read each word from the left, as it is written. The first field is in the lowest bits, on the right.
    Every weight would be a real one, multiplied by a neighbour's input."""
    return (_shifted(words, bits) & (2**bits - 1)).flip(1).flatten(0, 1)


@for_unpack("words interleaved")
def _interleaved(words: Tensor, bits: int) -> Tensor:
    """You listed the first field of every word, then the second of every word. One word's fields belong together.
    The shape is right, so a model would load without complaint, its inputs shuffled."""
    return (_shifted(words, bits) & (2**bits - 1)).transpose(0, 1).flatten(0, 1)


@for_unpack("top field not masked")
def _sign_kept(words: Tensor, bits: int) -> Tensor:
    """An int32 whose top bit is set is negative, and `>>` fills it from the left with ones. The top field needs
    the mask too, or half of the weights that are stored there turn hugely negative."""
    shifted = _shifted(words, bits)
    shifted[:, :-1] &= 2**bits - 1
    return shifted.flatten(0, 1)


@for_unpack("mask fixed at 4 bits")
def _fixed_mask(words: Tensor, bits: int) -> Tensor:
    """Your mask is 0xF whatever the width, and should be `2**bits - 1`. Every 4-bit model would work, and every
    8-bit one would talk gibberish."""
    return (_shifted(words, bits) & 0xF).flatten(0, 1)


@for_unpack("no mask")
def _no_mask(words: Tensor, bits: int) -> Tensor:
    """You shifted each field down, and left the higher fields on top of it. Weights would be millions of times
    too large. Keep the low bits with `& (2**bits - 1)`."""
    return _shifted(words, bits).flatten(0, 1)


@for_unpack("shifted by one bit a field")
def _short_shift(words: Tensor, bits: int) -> Tensor:
    """You shift by the field's number, and field `i` starts at bit `i * bits`. Only the first weight of each word
    would be right."""
    return torch.stack([words >> field for field in range(32 // bits)], dim=1).flatten(0, 1) & (2**bits - 1)


@for_unpack("columns mixed")
def _fields_last(words: Tensor, bits: int) -> Tensor:
    """You put the fields on the last axis and reshaped, which runs them along the rows. Each output would get other
    outputs' weights. Stack them as `[word, field, out]`."""
    return (_shifted(words, bits) & (2**bits - 1)).transpose(1, 2).reshape(-1, words.shape[1])


# zero_points

for_zero_points = Mistakes()


@for_zero_points("one not added back")
def _still_less_one(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You returned the stored values. Every weight would be one step too high: a small error, but one that has the
    same sign everywhere, so it adds up over a layer's inputs where rounding errors cancel."""
    return zero_points(qzeros, bits, False)


@for_zero_points("one always added")
def _always_added(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You add one even when `less_one` is False. Every weight of a gptq_v2 checkpoint would be one step too low."""
    return zero_points(qzeros, bits, True)


@for_zero_points("one added after unpacking")
def _added_after(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You added one to each field. A zero point of 0 then reads as `2**bits`, and its neighbour, which lent to it,
    is one short. Only asymmetric checkpoints would be damaged, and only here and there. Add to the packed word."""
    return zero_points(qzeros, bits, False) + less_one


@for_zero_points("borrow not repaid")
def _not_repaid(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You wrapped each field by itself. The 0 comes out right, but it borrowed from the next field, whose group of
    weights would stay one step off. Add to the packed word, and the carry repays it."""
    return (zero_points(qzeros, bits, False) + less_one) % 2**bits


@for_zero_points("unpacked down the groups")
def _down_the_groups(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """`qweight` is packed down its rows, but `qzeros` is packed along them. Transpose before `unpack`, and again
    after. A reshape would mend the shape, and hand groups each other's zero points."""
    return unpack(pack_zero_points(zero_points(qzeros, bits, less_one), bits, False), bits)


@for_zero_points("reshaped, not transposed")
def _reshaped(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You unpacked down the rows and reshaped. Once a group has two words, their fields come out in turn, and outputs
    would get each other's zero points. Transpose before `unpack`, and again after."""
    return _down_the_groups.function(qzeros, bits, less_one).reshape(len(qzeros), -1)


@for_zero_points("one added to the first field only")
def _one_a_word(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """Adding 1 to a word reaches only its lowest field. The weights of all the other outputs would stay one step too
    high. Add a word that has a one in every field."""
    return zero_points(qzeros + less_one, bits, False)


@for_zero_points("ones fixed at 8 bits")
def _fixed_ones(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """0x01010101 has a one in every field only at 8 bits. In a 4-bit model, every other output's weights would stay
    one step too high. Build the word from `bits`."""
    return zero_points(qzeros + 0x01010101 * less_one, bits, False)


@for_zero_points("one taken off again")
def _less_two(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """The file has taken the ones off already, so add them. Every weight would be two steps too high."""
    return zero_points(pack_zero_points(zero_points(qzeros, bits, False), bits, less_one), bits, False)


# dequantize

for_dequantize = Mistakes()


@for_dequantize("g_idx ignored")
def _in_input_order(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You took neighbouring inputs to share a group. That holds only without act-order. With it, most weights get
    another group's scale, and the model talks gibberish at any number of bits."""
    return dequantize(q, zeros, scales, g_idx.sort().values)


@for_dequantize("zero point taken off last")
def _scaled_first(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You scaled the code and then took off the zero point. The zero point is a code too, so take it off first.
    Real weights are around 0.1, and all of yours would be near -128."""
    return q * scales.float()[g_idx] - zeros[g_idx]


@for_dequantize("unsigned subtraction")
def _wrapped(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """In uint8, 1 - 2 is 255. Every negative weight would become a large positive one. Convert to float before you
    subtract."""
    return (q - zeros[g_idx]) * scales.float()[g_idx]


@for_dequantize("one added twice")
def _one_again(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """These are the true zero points: `zero_points` has added the one back already. Every weight would be one step
    too low."""
    return dequantize(q, zeros.int() + 1, scales, g_idx)


# round_with_compensation

for_round_with_compensation = Mistakes()


@for_round_with_compensation("no compensation")
def _nearest(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """Each weight went to its own nearest level. Do you round the rows as they were, or pass errors along a column
    of `factor`, where the zeros are? This is plain rounding, which damages a 4-bit model much more."""
    return round_to_nearest(weight, scale, zero, bits)


@for_round_with_compensation("error added")
def _wrong_sign(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """The sign is backwards, so the later inputs repeat the error that they should cancel. The model would be worse
    than with plain rounding."""
    return round_with_compensation(weight, factor.tril() - factor.triu(1), scale, zero, bits)


@for_round_with_compensation("diagonal forgotten")
def _undivided(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You didn't divide the error by `factor[i, i]`. The corrections would then depend on how large the layer's
    inputs happen to be: too timid in one layer, and wild in the next."""
    return round_with_compensation(weight, factor.clone().fill_diagonal_(1), scale, zero, bits)


@for_round_with_compensation("codes not clamped")
def _unclamped(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """A correction can push a weight past the last level. Once packed, a code that doesn't fit its bits spills
    into its neighbour's. Clamp it before you work out the error."""
    return compensate(weight, factor, scale, zero, bits, clamped=False)[0]


@for_round_with_compensation("weights for codes")
def _not_codes(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You returned the rounded weights. A checkpoint packs their codes, whole numbers from 0 up, and real weights
    would nearly all be stored as 0."""
    return scale * (round_with_compensation(weight, factor, scale, zero, bits) - zero)


@for_round_with_compensation("caller's weight changed")
def _weight_changed(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You corrected the caller's tensor in place. That is the original model's weight, which every later comparison
    relies on. Start with `weight = weight.clone()`."""
    codes, corrected = compensate(weight, factor, scale, zero, bits)
    weight.copy_(corrected)
    return codes


@for_round_with_compensation("zero point left in the error")
def _zero_left_in(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """A code stands for `scale * (q - zero)`, and you left out the `zero`. Every error would be many steps too large,
    and would drive the later weights to the last level."""
    return compensate(weight, factor, scale, zero, bits, aim=lambda i, row: row - scale * zero)[0]


@for_round_with_compensation("only one term divided")
def _no_brackets(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You divided only the rounded weight by `factor[i, i]`: the difference needs brackets. Even a weight that lies
    exactly on a level would pass an error on."""
    return compensate(weight, factor, scale, zero, bits, aim=lambda i, row: row * factor[i, i])[0]


@for_round_with_compensation("error measured from the original")
def _from_original(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You round the corrected row, but measure its error from the caller's `weight`. Each correction then counts as
    an error, and the later inputs would undo it."""
    return compensate(weight, factor, scale, zero, bits, aim=lambda i, row: weight[i])[0]


# act_order_groups

for_act_order_groups = Mistakes()


@for_act_order_groups("order for rank")
def _order_for_rank(hessian: Tensor, group_size: int) -> Tensor:
    """`argsort` says which input stands at each place, and you need the place at which each input stands: a second
    `argsort` turns one into the other. Weights would be read back with another group's scale."""
    return act_order(hessian) // group_size


@for_act_order_groups("quietest first")
def _quietest_first(hessian: Tensor, group_size: int) -> Tensor:
    """You sorted upwards. The inputs that matter most would be rounded last, carrying everyone's corrections, with
    nobody left to make up for their own errors."""
    return act_order_groups(-hessian, group_size)


@for_act_order_groups("groups in sorted order")
def _left_sorted(hessian: Tensor, group_size: int) -> Tensor:
    """These are the groups of the inputs after sorting. The checkpoint keeps the inputs in their own order, so a
    loader would give most of them another group's scale."""
    return torch.arange(len(hessian)) // group_size


@for_act_order_groups("place within the group")
def _remainder(hessian: Tensor, group_size: int) -> Tensor:
    """`%` gives an input's place within its group, and `//` gives the group. A loader would look up the wrong
    scales, or run off the end of them."""
    return act_order_groups(hessian, 1) % group_size


@for_act_order_groups("both sorts descending")
def _mirrored(hessian: Tensor, group_size: int) -> Tensor:
    """Your result is back to front. Only the first `argsort` is descending: the second puts the inputs back in their
    own order. The first input would be read with the last one's scale."""
    return act_order_groups(hessian, group_size).flip(0)


@for_act_order_groups("places for groups")
def _places(hessian: Tensor, group_size: int) -> Tensor:
    """That is each input's place in the order. A loader would run off the end of the scales. Use `// group_size`."""
    return act_order_groups(hessian, 1)
