"""Lesson 08: GPTQ gibberish."""

import copy
import math
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from helpers.course.checking import Case, Exercise, mistake, require, require_tensor, unwatched
from helpers.course.checks import props
from helpers.quant.damage import relative_error
from helpers.quant.gptq.packing import dequantize, pack, pack_zero_points, unpack, zero_points
from helpers.quant.gptq.rounding import act_order, inverse_factor, round_to_nearest, round_with_compensation

BITS = (2, 4, 8)


def _fields(rng: random.Random, rows: int, columns: int, bits: int) -> Tensor:
    return torch.randint(2**bits, (rows, columns), generator=props.generator(rng), dtype=torch.int32)


def _words(rows: list[list[int]]) -> Tensor:
    """Int32 words from their unsigned spellings."""
    return torch.tensor(rows).int()


def _hex(words: Tensor) -> str:
    return " / ".join(" ".join(f"0x{word & 0xFFFFFFFF:08X}" for word in row) for row in words.tolist())


# first_bad_layer

Faults = Mapping[str, float]
"""The relative error that some layers add to their own output."""

_LINEARS = [name for name, layer in props.model().named_modules() if isinstance(layer, nn.Linear)]
_IDS = torch.tensor([[3, 7, 5]])


def _linear_calls(model: Any, ids: Tensor, kind: Any = nn.Linear) -> dict[str, tuple[Tensor, Tensor]]:
    """Each linear layer's input and output, in the order in which the layers run."""
    calls = {}

    def record(name: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        calls[name] = args[0], output

    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, kind)]
    hooks = [layer.register_forward_hook(partial(record, name)) for name, layer in layers]
    try:
        with torch.no_grad():
            model(ids)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


@torch.no_grad()
def _errors(
    model: Any, reference: Any, ids: Tensor, measure: Callable[[Tensor, Tensor], float] = relative_error
) -> dict[str, float]:
    calls = _linear_calls(model, ids)
    return {name: measure(reference.get_submodule(name)(x), output) for name, (x, output) in calls.items()}


def _first_above(errors: Mapping[str, float], tolerance: float) -> str | None:
    return next((name for name, error in errors.items() if not error <= tolerance), None)


def first_bad_layer(model: Any, reference: Any, ids: Int[Tensor, "batch seq"], tolerance: float) -> str | None:
    return _first_above(_errors(model, reference, ids), tolerance)


def _with_faults(faults: Faults) -> Any:
    """A tiny model whose weights are right, and whose arithmetic is off by exactly these amounts."""

    def faulty(forward: Callable[[Tensor], Tensor], error: float, x: Tensor) -> Tensor:
        output = forward(x)
        return output + error * output.roll(1, dims=-1)

    model = copy.deepcopy(props.model())
    for name, error in faults.items():
        layer = model.get_submodule(name)
        layer.forward = partial(faulty, layer.forward, error)
    return model


def _observe_search(answer: Callable[..., Any], faults: Faults, ids: Tensor, tolerance: float) -> dict[str, Any]:
    with unwatched():
        model, reference = _with_faults(faults), _with_faults({})
    found = answer(model, reference, ids, tolerance)
    modules = [*model.modules(), *reference.modules()]
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    return {"result": "(no layer)" if found is None else found, "hooks left behind": hooked}


def _show_search(faults: Faults, ids: Tensor, tolerance: float) -> dict[str, Any]:
    errors = {f"({name} is off by)": error for name, error in faults.items()}
    if len(faults) == len(_LINEARS):
        usual = min(faults.values(), key=lambda error: (math.isnan(error), error))
        errors = {label: error for label, error in errors.items() if error != usual}
        errors[f"(every {'other ' if errors else ''}layer is off by)"] = usual
    return {"model": props.model(), **errors, "ids": ids, "tolerance": tolerance}


def _draw_search(rng: random.Random) -> Case:
    tolerance = rng.choice([0.05, 0.1, 0.3])
    faults = dict.fromkeys(_LINEARS, rng.choice([0.5, 0.9]) * tolerance)
    for name in rng.sample(_LINEARS, rng.randint(0, 3)):
        faults[name] = rng.choice([1.1, 2.0, 10.0, math.nan]) * tolerance
    return faults, torch.tensor([props.token_ids(rng, 3, 3) for _ in range(rng.randint(1, 2))]), tolerance


@mistake("inherited error counted")
def _inherited(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You ran each model on its own, so a layer is charged with the errors of all the layers before it. In a healthy
    4-bit model those add up, and you would accuse a sound layer. Give the reference's layer the same input."""
    ours, theirs = _linear_calls(model, ids), _linear_calls(reference, ids)
    return _first_above({name: relative_error(theirs[name][1], ours[name][1]) for name in ours}, tolerance)


@mistake("NaN passes")
def _nan_passes(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Every comparison with NaN is False, so `error > tolerance` lets it through. A model that overflows in fp16
    would be pronounced healthy. Ask `not error <= tolerance`."""
    return next((name for name, error in _errors(model, reference, ids).items() if error > tolerance), None)


@mistake("last bad layer")
def _last_bad(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Each bad layer overwrites the one that you found before it. After an overflow every later layer gives NaN,
    so you would always accuse the last layer of the model."""
    return _first_above(dict(reversed(_errors(model, reference, ids).items())), tolerance)


@mistake("absolute error")
def _absolute(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You didn't divide by the size of the reference's output. A real model's layers differ in size by
    thousands of times, so you would find a loud layer and not a wrong one."""
    return _first_above(_errors(model, reference, ids, lambda a, b: float((a - b).norm())), tolerance)


@mistake("weights compared")
def _weights_compared(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You never find a bad layer. If you compare weights: a faulty kernel holds the right ones and computes the
    wrong thing with them, so only a layer's output gives it away."""
    pairs = {name: (reference.get_submodule(name).weight, model.get_submodule(name).weight) for name in _LINEARS}
    return _first_above({name: relative_error(*pair) for name, pair in pairs.items()}, tolerance)


@mistake("hooks left behind")
def _hooks_left(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """Your hooks are still on the model, and would run at every token that it ever generates.
    `register_forward_hook` returns a handle: keep it, and call its `remove()`."""
    model.lm_head.register_forward_hook(lambda *_: None)
    return first_bad_layer(model, reference, ids, tolerance)


@mistake("divided by the suspect's output")
def _own_size(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You divided by the size of the layer's own output, and not the reference's. A layer that is a thousand times
    too loud would then have an error of just under 1."""
    return _first_above(_errors(model, reference, ids, lambda a, b: relative_error(b, a)), tolerance)


@mistake("sizes compared")
def _sizes_compared(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You took the difference of two norms, and not the norm of the difference. A kernel that shuffles its outputs
    leaves their size as it was, and would be pronounced healthy."""
    return _first_above(_errors(model, reference, ids, lambda a, b: relative_error(a.norm(), b.norm())), tolerance)


@mistake("not only linear layers")
def _any_layer(model: Any, reference: Any, ids: Tensor, tolerance: float) -> str | None:
    """You test other layers too. GPTQ quantizes only the linear ones, so you could accuse a layer that has no codes
    to misread. Ask `isinstance(layer, nn.Linear)`."""
    calls = _linear_calls(model, ids, (nn.Linear, type(model.model.norm)))
    errors = {name: relative_error(reference.get_submodule(name)(x), output) for name, (x, output) in calls.items()}
    return _first_above(errors, tolerance)


FIRST_BAD_LAYER = Exercise(
    reference=first_bad_layer,
    examples=[
        ({"model.layers.0.mlp.up_proj": 0.5}, _IDS, 0.1),
        ({}, _IDS, 0.1),
        ({"model.layers.0.self_attn.v_proj": 0.31, "model.layers.0.mlp.down_proj": 2.0}, _IDS, 0.3),
        ({"model.layers.1.self_attn.o_proj": math.nan}, _IDS, 0.1),
        (dict.fromkeys(_LINEARS, 0.09), _IDS, 0.1),
        ({"lm_head": 0.5}, _IDS, 0.1),
        ({"model.norm": 0.5, "lm_head": 0.5}, _IDS, 0.1),
    ],
    draw=_draw_search,
    draws=12,
    run=_observe_search,
    shown=_show_search,
    mistakes=[
        _inherited,
        _nan_passes,
        _last_bad,
        _absolute,
        _weights_compared,
        _hooks_left,
        _own_size,
        _sizes_compared,
        _any_layer,
    ],
)


# unpack


def _draw_words(rng: random.Random) -> Case:
    bits = rng.choice(BITS)
    return pack(_fields(rng, rng.randint(1, 3) * 32 // bits, rng.randint(1, 3), bits), bits), bits


def _shifted(words: Tensor, bits: int) -> Int[Tensor, "word field out"]:
    return torch.stack([words >> shift for shift in range(0, 32, bits)], dim=1)


@mistake("high bits first")
def _high_first(words: Tensor, bits: int) -> Tensor:
    """You read each word from the left, as it is written. The first field is in the lowest bits, on the right.
    Every weight would be a real one, multiplied by a neighbour's input."""
    return (_shifted(words, bits) & (2**bits - 1)).flip(1).flatten(0, 1)


@mistake("words interleaved")
def _interleaved(words: Tensor, bits: int) -> Tensor:
    """You listed the first field of every word, then the second of every word. One word's fields belong together.
    The shape is right, so a model would load without complaint, its inputs shuffled."""
    return (_shifted(words, bits) & (2**bits - 1)).transpose(0, 1).flatten(0, 1)


@mistake("top field not masked")
def _sign_kept(words: Tensor, bits: int) -> Tensor:
    """An int32 whose top bit is set is negative, and `>>` fills it from the left with ones. The top field needs
    the mask too, or half of the weights that are stored there turn hugely negative."""
    shifted = _shifted(words, bits)
    shifted[:, :-1] &= 2**bits - 1
    return shifted.flatten(0, 1)


@mistake("mask fixed at 4 bits")
def _fixed_mask(words: Tensor, bits: int) -> Tensor:
    """Your mask is 0xF whatever the width, and should be `2**bits - 1`. Every 4-bit model would work, and every
    8-bit one would talk gibberish."""
    return (_shifted(words, bits) & 0xF).flatten(0, 1)


@mistake("no mask")
def _no_mask(words: Tensor, bits: int) -> Tensor:
    """You shifted each field down, and left the higher fields on top of it. Weights would be millions of times
    too large. Keep the low bits with `& (2**bits - 1)`."""
    return _shifted(words, bits).flatten(0, 1)


@mistake("shifted by one bit a field")
def _short_shift(words: Tensor, bits: int) -> Tensor:
    """You shift by the field's number, and field `i` starts at bit `i * bits`. Only the first weight of each word
    would be right."""
    return torch.stack([words >> field for field in range(32 // bits)], dim=1).flatten(0, 1) & (2**bits - 1)


@mistake("columns mixed")
def _fields_last(words: Tensor, bits: int) -> Tensor:
    """You put the fields on the last axis and reshaped, which runs them along the rows. Each output would get other
    outputs' weights. Stack them as `[word, field, out]`."""
    return (_shifted(words, bits) & (2**bits - 1)).transpose(1, 2).reshape(-1, words.shape[1])


UNPACK = Exercise(
    reference=unpack,
    examples=[
        (_words([[0x04030201]]), 8),
        (_words([[0xFF80107F]]), 8),
        (_words([[0x04030201], [0x88776655]]), 8),
        (_words([[0x87654321, 0x0000F00A]]), 4),
        (_words([[0xC00000E4]]), 2),
    ],
    draw=_draw_words,
    shown=lambda words, bits: {"words": _hex(words), "(shape)": str(list(words.shape)), "bits": bits},
    note="Words are in hexadecimal, with / between rows.",
    mistakes=[_high_first, _interleaved, _sign_kept, _fixed_mask, _no_mask, _short_shift, _fields_last],
)


# zero_points


def _draw_zero_points(rng: random.Random) -> Case:
    bits, less_one = rng.choice(BITS), rng.random() < 0.75
    zeros = _fields(rng, rng.randint(1, 3), rng.randint(1, 2) * 32 // bits, bits)
    if rng.random() < 0.5:
        zeros[0, rng.randrange(zeros.shape[1])] = 0
    return pack_zero_points(zeros, bits, less_one), bits, less_one


@mistake("one not added back")
def _still_less_one(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You returned the stored values. Every weight would be one step too high: a small error, but one that has the
    same sign everywhere, so it adds up over a layer's inputs where rounding errors cancel."""
    return zero_points(qzeros, bits, False)


@mistake("one always added")
def _always_added(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You add one even when `less_one` is False. Every weight of a gptq_v2 checkpoint would be one step too low."""
    return zero_points(qzeros, bits, True)


@mistake("one added after unpacking")
def _added_after(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You added one to each field. A zero point of 0 then reads as `2**bits`, and its neighbour, which lent to it,
    is one short. Only asymmetric checkpoints would be damaged, and only here and there. Add to the packed word."""
    return zero_points(qzeros, bits, False) + less_one


@mistake("borrow not repaid")
def _not_repaid(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You wrapped each field by itself. The 0 comes out right, but it borrowed from the next field, whose group of
    weights would stay one step off. Add to the packed word, and the carry repays it."""
    return (zero_points(qzeros, bits, False) + less_one) % 2**bits


@mistake("unpacked down the groups")
def _down_the_groups(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """`qweight` is packed down its rows, but `qzeros` is packed along them. Transpose before `unpack`, and again
    after. A reshape would mend the shape, and hand groups each other's zero points."""
    return unpack(pack_zero_points(zero_points(qzeros, bits, less_one), bits, False), bits)


@mistake("reshaped, not transposed")
def _reshaped(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """You unpacked down the rows and reshaped. Once a group has two words, their fields come out in turn, and outputs
    would get each other's zero points. Transpose before `unpack`, and again after."""
    return _down_the_groups.function(qzeros, bits, less_one).reshape(len(qzeros), -1)


@mistake("one added to the first field only")
def _one_a_word(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """Adding 1 to a word reaches only its lowest field. The weights of all the other outputs would stay one step too
    high. Add a word that has a one in every field."""
    return zero_points(qzeros + less_one, bits, False)


@mistake("ones fixed at 8 bits")
def _fixed_ones(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """0x01010101 has a one in every field only at 8 bits. In a 4-bit model, every other output's weights would stay
    one step too high. Build the word from `bits`."""
    return zero_points(qzeros + 0x01010101 * less_one, bits, False)


@mistake("one taken off again")
def _less_two(qzeros: Tensor, bits: int, less_one: bool) -> Tensor:
    """The file has taken the ones off already, so add them. Every weight would be two steps too high."""
    return zero_points(pack_zero_points(zero_points(qzeros, bits, False), bits, less_one), bits, False)


ZERO_POINTS = Exercise(
    reference=zero_points,
    examples=[
        (_words([[0x7F7F7F7F]]), 8, True),
        (_words([[0x04030201]]), 8, False),
        (_words([[0x060402FF]]), 8, True),
        (_words([[0x76543210], [0x77777777]]), 4, True),
        (_words([[0x03020100, 0x07060504], [0x13121110, 0xFF161514]]), 8, True),
        (_words([[0x55555524]]), 2, True),
    ],
    draw=_draw_zero_points,
    shown=lambda qzeros, bits, less_one: {"qzeros": _hex(qzeros), "bits": bits, "less_one": less_one},
    note="Words are in hexadecimal, with / between groups.",
    mistakes=[
        _still_less_one,
        _always_added,
        _added_after,
        _not_repaid,
        _down_the_groups,
        _reshaped,
        _one_a_word,
        _fixed_ones,
        _less_two,
    ],
    uses=["unpack"],
)


# dequantize


def _layer(q: Any, zeros: Any, scales: Any, g_idx: Any, dtype: torch.dtype = torch.int32) -> Case:
    tensor = torch.as_tensor
    return tensor(q).to(dtype), tensor(zeros).to(dtype), tensor(scales).half(), tensor(g_idx).int()


def _draw_layer(rng: random.Random) -> Case:
    """Scales are eighths, so that the products are exact in fp16 too."""
    bits, groups, size, outputs = rng.choice(BITS), rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 3)
    g_idx = rng.sample([k // size for k in range(groups * size)], groups * size)
    q, zeros = _fields(rng, len(g_idx), outputs, bits), _fields(rng, groups, outputs, bits)
    return _layer(q, zeros, (_fields(rng, groups, outputs, 3) + 1) / 8, g_idx, rng.choice([torch.int32, torch.uint8]))


def _observe_weights(answer: Callable[..., Any], q: Tensor, *rest: Tensor) -> Tensor:
    weight = require_tensor(answer(q, *rest), q.shape)
    require(weight.dtype == torch.float32, f"The result should be torch.float32, and is {weight.dtype}.")
    return weight


def _show_layer(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> dict[str, Any]:
    return {"q": q, "zeros": zeros, "(dtype of both)": q.dtype, "scales": scales, "g_idx": g_idx}


@mistake("g_idx ignored")
def _in_input_order(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You took neighbouring inputs to share a group. That holds only without act-order. With it, most weights get
    another group's scale, and the model talks gibberish at any number of bits."""
    return dequantize(q, zeros, scales, g_idx.sort().values)


@mistake("zero point taken off last")
def _scaled_first(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """You scaled the code and then took off the zero point. The zero point is a code too, so take it off first.
    Real weights are around 0.1, and all of yours would be near -128."""
    return q * scales.float()[g_idx] - zeros[g_idx]


@mistake("unsigned subtraction")
def _wrapped(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """In uint8, 1 - 2 is 255. Every negative weight would become a large positive one. Convert to float before you
    subtract."""
    return (q - zeros[g_idx]) * scales.float()[g_idx]


@mistake("one added twice")
def _one_again(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """These are the true zero points: `zero_points` has added the one back already. Every weight would be one step
    too low."""
    return dequantize(q, zeros.int() + 1, scales, g_idx)


DEQUANTIZE = Exercise(
    reference=dequantize,
    examples=[
        _layer([[10], [7]], [[8]], [[0.5]], [0, 0]),
        _layer([[10], [7], [9], [4]], [[8], [6]], [[0.5], [2.0]], [1, 0, 0, 1]),
        _layer([[130], [127]], [[128]], [[0.5]], [0, 0], torch.uint8),
        _layer([[3, 0], [1, 2], [2, 3]], [[2, 1], [0, 3]], [[0.5, 0.25], [1.0, 2.0]], [0, 1, 0]),
    ],
    draw=_draw_layer,
    run=_observe_weights,
    shown=_show_layer,
    mistakes=[_in_input_order, _scaled_first, _wrapped, _one_again],
)


# round_with_compensation


def _observe_rounding(answer: Callable[..., Any], weight: Tensor, *rest: Any) -> dict[str, Any]:
    return {"codes": require_tensor(answer(weight, *rest), weight.shape).float(), "weight afterwards": weight}


def _compensate(
    weight: Tensor,
    factor: Tensor,
    scale: Tensor,
    zero: Tensor,
    bits: int,
    clamped: bool = True,
    aim: Callable[[int, Tensor], Tensor] = lambda i, row: row,
) -> tuple[Tensor, Tensor]:
    """Return the codes, and the weights as they stood when each was rounded. Errors are measured from `aim`."""
    weight, rows = weight.clone(), []
    for i, row in enumerate(weight):
        rows.append(round_to_nearest(row, scale, zero, bits) if clamped else (row / scale).round() + zero)
        weight[i + 1 :] -= torch.outer(factor[i, i + 1 :] / factor[i, i], aim(i, row) - scale * (rows[-1] - zero))
    return torch.stack(rows), weight


def _draw_rounding(rng: random.Random) -> Case:
    while True:
        bits, inputs, outputs, generator = rng.randint(2, 4), rng.randint(3, 5), rng.randint(1, 3), props.generator(rng)
        x = torch.randn(8, inputs, generator=generator) + 2 * torch.randn(8, 1, generator=generator)
        scale, zero = (_fields(rng, 1, outputs, 2)[0] + 1) / 4, _fields(rng, 1, outputs, bits)[0].float()
        levels = torch.rand(inputs, outputs, generator=generator) * 2**bits - 0.5
        case = scale * (levels - zero), inverse_factor(x.T @ x / 8 + 0.1 * torch.eye(inputs)), scale, zero, bits
        if ((_compensate(*case)[1] / scale) % 1 - 0.5).abs().min() > 0.02:
            return case


@mistake("no compensation")
def _nearest(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """Each weight went to its own nearest level. Do you round the rows as they were, or pass errors along a column
    of `factor`, where the zeros are? This is plain rounding, which damages a 4-bit model much more."""
    return round_to_nearest(weight, scale, zero, bits)


@mistake("error added")
def _wrong_sign(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """The sign is backwards, so the later inputs repeat the error that they should cancel. The model would be worse
    than with plain rounding."""
    return round_with_compensation(weight, factor.tril() - factor.triu(1), scale, zero, bits)


@mistake("diagonal forgotten")
def _undivided(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You didn't divide the error by `factor[i, i]`. The corrections would then depend on how large the layer's
    inputs happen to be: too timid in one layer, and wild in the next."""
    return round_with_compensation(weight, factor.clone().fill_diagonal_(1), scale, zero, bits)


@mistake("codes not clamped")
def _unclamped(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """A correction can push a weight past the last level. Once packed, a code that doesn't fit its bits spills
    into its neighbour's. Clamp it before you work out the error."""
    return _compensate(weight, factor, scale, zero, bits, clamped=False)[0]


@mistake("weights for codes")
def _not_codes(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You returned the rounded weights. A checkpoint packs their codes, whole numbers from 0 up, and real weights
    would nearly all be stored as 0."""
    return scale * (round_with_compensation(weight, factor, scale, zero, bits) - zero)


@mistake("caller's weight changed")
def _weight_changed(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You corrected the caller's tensor in place. That is the original model's weight, which every later comparison
    relies on. Start with `weight = weight.clone()`."""
    codes, corrected = _compensate(weight, factor, scale, zero, bits)
    weight.copy_(corrected)
    return codes


@mistake("zero point left in the error")
def _zero_left_in(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """A code stands for `scale * (q - zero)`, and you left out the `zero`. Every error would be many steps too large,
    and would drive the later weights to the last level."""
    return _compensate(weight, factor, scale, zero, bits, aim=lambda i, row: row - scale * zero)[0]


@mistake("only one term divided")
def _no_brackets(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You divided only the rounded weight by `factor[i, i]`: the difference needs brackets. Even a weight that lies
    exactly on a level would pass an error on."""
    return _compensate(weight, factor, scale, zero, bits, aim=lambda i, row: row * factor[i, i])[0]


@mistake("error measured from the original")
def _from_original(weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int) -> Tensor:
    """You round the corrected row, but measure its error from the caller's `weight`. Each correction then counts as
    an error, and the later inputs would undo it."""
    return _compensate(weight, factor, scale, zero, bits, aim=lambda i, row: weight[i])[0]


def _one_output(weights: list[float], factor: list[list[float]], scale: float = 1.0) -> Case:
    return torch.tensor(weights)[:, None], torch.tensor(factor), torch.tensor([scale]), torch.tensor([2.0]), 2


ROUND_WITH_COMPENSATION = Exercise(
    reference=round_with_compensation,
    examples=[
        _one_output([0.4, 0.4], [[1.0, -1.0], [0.0, 1.0]]),
        _one_output([0.2, -0.2], [[1.0, -1.0], [0.0, 1.0]], scale=0.5),
        _one_output([0.4, 0.2], [[0.25, -0.25], [0.0, 1.0]]),
        _one_output([0.4, 1.3, 0.0], [[1.0, -1.0, 0.0], [0.0, 1.0, -1.0], [0.0, 0.0, 1.0]]),
        _one_output([-2.8, 0.0, 0.0], [[2.0, -0.5, -2.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]),
    ],
    draw=_draw_rounding,
    run=_observe_rounding,
    shown=lambda *case: dict(zip(["weight", "factor", "scale", "zero", "bits"], case, strict=True)),
    mistakes=[
        _nearest,
        _wrong_sign,
        _undivided,
        _unclamped,
        _not_codes,
        _weight_changed,
        _zero_left_in,
        _no_brackets,
        _from_original,
    ],
)


# act_order_groups


def act_order_groups(hessian: Float[Tensor, "in in"], group_size: int) -> Int[Tensor, " in"]:
    return act_order(hessian).argsort() // group_size


def _draw_hessian(rng: random.Random) -> Case:
    activity = torch.tensor(rng.sample(range(1, 30), rng.randint(3, 8))).float()
    directions = nn.functional.normalize(torch.randn(len(activity), 3, generator=props.generator(rng)), dim=1)
    x = directions * activity.sqrt()[:, None]
    return (x @ x.T).round(decimals=1), rng.randint(1, 3)


@mistake("order for rank")
def _order_for_rank(hessian: Tensor, group_size: int) -> Tensor:
    """`argsort` says which input stands at each place, and you need the place at which each input stands: a second
    `argsort` turns one into the other. Weights would be read back with another group's scale."""
    return act_order(hessian) // group_size


@mistake("quietest first")
def _quietest_first(hessian: Tensor, group_size: int) -> Tensor:
    """You sorted upwards. The inputs that matter most would be rounded last, carrying everyone's corrections, with
    nobody left to make up for their own errors."""
    return act_order_groups(-hessian, group_size)


@mistake("groups in sorted order")
def _left_sorted(hessian: Tensor, group_size: int) -> Tensor:
    """These are the groups of the inputs after sorting. The checkpoint keeps the inputs in their own order, so a
    loader would give most of them another group's scale."""
    return torch.arange(len(hessian)) // group_size


@mistake("place within the group")
def _remainder(hessian: Tensor, group_size: int) -> Tensor:
    """`%` gives an input's place within its group, and `//` gives the group. A loader would look up the wrong
    scales, or run off the end of them."""
    return act_order_groups(hessian, 1) % group_size


@mistake("both sorts descending")
def _mirrored(hessian: Tensor, group_size: int) -> Tensor:
    """Your result is back to front. Only the first `argsort` is descending: the second puts the inputs back in their
    own order. The first input would be read with the last one's scale."""
    return act_order_groups(hessian, group_size).flip(0)


@mistake("places for groups")
def _places(hessian: Tensor, group_size: int) -> Tensor:
    """That is each input's place in the order. A loader would run off the end of the scales. Use `// group_size`."""
    return act_order_groups(hessian, 1)


ACT_ORDER_GROUPS = Exercise(
    reference=act_order_groups,
    examples=[
        (torch.tensor([5.0, 1.0, 9.0, 3.0]).diag(), 2),
        (torch.tensor([[4.0, -3.0, 0.0], [-3.0, 9.0, -1.0], [0.0, -1.0, 3.0]]), 1),
        (torch.tensor([1.0, 7.0, 2.0, 9.0, 4.0]).diag(), 2),
    ],
    draw=_draw_hessian,
    mistakes=[_order_for_rank, _quietest_first, _left_sorted, _remainder, _mirrored, _places],
)

EXERCISES = [FIRST_BAD_LAYER, UNPACK, ZERO_POINTS, DEQUANTIZE, ROUND_WITH_COMPENSATION, ACT_ORDER_GROUPS]
