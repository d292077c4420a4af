"""Lesson 08's exercises: what an answer is run on, and how it is observed."""

import copy
import math
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.course.checking import Case, Exercise, require_tensor, strictly, unwatched
from helpers.course.checks import props
from helpers.course.checks.gptq import mistakes
from helpers.course.checks.gptq.props import compensate
from helpers.course.checks.gptq.reference import (
    act_order_groups,
    dequantize,
    first_bad_layer,
    round_with_compensation,
    unpack,
    zero_points,
)
from helpers.quant.gptq.packing import pack, pack_zero_points
from helpers.quant.gptq.rounding import inverse_factor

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
LINEARS = [name for name, layer in props.model().named_modules() if isinstance(layer, nn.Linear)]
_IDS = torch.tensor([[3, 7, 5]])


def _with_faults(faults: Faults) -> Any:
    """A tiny model whose weights are right, and whose arithmetic is off by exactly these amounts."""

    def faulty(forward: Callable[[Tensor], Tensor], error: float, x: Tensor) -> Tensor:
        output = forward(x)
        return output + error * output.roll(1, dims=-1)

    model = copy.deepcopy(props.model())
    for block in model.model.layers:  # List attention after the MLP, as a model may, though it runs first.
        block.self_attn = block._modules.pop("self_attn")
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
    if len(faults) == len(LINEARS):
        usual = min(faults.values(), key=lambda error: (math.isnan(error), error))
        errors = {label: error for label, error in errors.items() if error != usual}
        errors[f"(every {'other ' if errors else ''}layer is off by)"] = usual
    return {"model": props.model(), **errors, "ids": ids, "tolerance": tolerance}


def _draw_search(rng: random.Random) -> Case:
    tolerance = rng.choice([0.05, 0.1, 0.3])
    faults = dict.fromkeys(LINEARS, rng.choice([0.5, 0.9]) * tolerance)
    for name in rng.sample(LINEARS, rng.randint(0, 3)):
        faults[name] = rng.choice([1.1, 2.0, 10.0, math.nan]) * tolerance
    return faults, torch.tensor([props.token_ids(rng, 3, 3) for _ in range(rng.randint(1, 2))]), tolerance


FIRST_BAD_LAYER = Exercise(
    reference=first_bad_layer,
    examples=[
        ({"model.layers.0.mlp.up_proj": 0.5}, _IDS, 0.1),
        ({}, _IDS, 0.1),
        ({"model.layers.0.self_attn.v_proj": 0.31, "model.layers.0.mlp.down_proj": 2.0}, _IDS, 0.3),
        ({"model.layers.1.self_attn.o_proj": math.nan}, _IDS, 0.1),
        (dict.fromkeys(LINEARS, 0.09), _IDS, 0.1),
        ({"lm_head": 0.5}, _IDS, 0.1),
        ({"model.norm": 0.5, "lm_head": 0.5}, _IDS, 0.1),
    ],
    draw=_draw_search,
    draws=12,
    run=_observe_search,
    shown=_show_search,
    mistakes=mistakes.for_first_bad_layer,
)


# unpack


def _draw_words(rng: random.Random) -> Case:
    bits = rng.choice(BITS)
    return pack(_fields(rng, rng.randint(1, 3) * 32 // bits, rng.randint(1, 3), bits), bits), bits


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
    mistakes=mistakes.for_unpack,
)


# zero_points


def _draw_zero_points(rng: random.Random) -> Case:
    bits, less_one = rng.choice(BITS), rng.random() < 0.75
    zeros = _fields(rng, rng.randint(1, 3), rng.randint(1, 2) * 32 // bits, bits)
    if rng.random() < 0.5:
        zeros[0, rng.randrange(zeros.shape[1])] = 0
    return pack_zero_points(zeros, bits, less_one), bits, less_one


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
    mistakes=mistakes.for_zero_points,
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


def _show_layer(q: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> dict[str, Any]:
    return {"q": q, "zeros": zeros, "(dtype of both)": q.dtype, "scales": scales, "g_idx": g_idx}


DEQUANTIZE = Exercise(
    reference=dequantize,
    examples=[
        _layer([[10], [7]], [[8]], [[0.5]], [0, 0]),
        _layer([[10], [7], [9], [4]], [[8], [6]], [[0.5], [2.0]], [1, 0, 0, 1]),
        _layer([[130], [127]], [[128]], [[0.5]], [0, 0], torch.uint8),
        _layer([[3, 0], [1, 2], [2, 3]], [[2, 1], [0, 3]], [[0.5, 0.25], [1.0, 2.0]], [0, 1, 0]),
        _layer([[255], [10]], [[128]], [[0.3]], [0, 0]),  # These products are not exact in fp16.
    ],
    draw=_draw_layer,
    shown=_show_layer,
    mistakes=mistakes.for_dequantize,
)


# round_with_compensation


def _draw_rounding(rng: random.Random) -> Case:
    while True:
        bits, inputs, outputs, generator = rng.randint(2, 4), rng.randint(3, 5), rng.randint(1, 3), props.generator(rng)
        x = torch.randn(8, inputs, generator=generator) + 2 * torch.randn(8, 1, generator=generator)
        scale, zero = (_fields(rng, 1, outputs, 2)[0] + 1) / 4, _fields(rng, 1, outputs, bits)[0].float()
        levels = torch.rand(inputs, outputs, generator=generator) * 2**bits - 0.5
        case = scale * (levels - zero), inverse_factor(x.T @ x / 8 + 0.1 * torch.eye(inputs)), scale, zero, bits
        if ((compensate(*case)[1] / scale) % 1 - 0.5).abs().min() > 0.02:
            return case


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
    run=lambda answer, weight, *rest: require_tensor(answer(weight, *rest), weight.shape).float(),  # Ints will do.
    shown=lambda *case: dict(zip(["weight", "factor", "scale", "zero", "bits"], case, strict=True)),
    mistakes=mistakes.for_round_with_compensation,
)


# act_order_groups


def _draw_hessian(rng: random.Random) -> Case:
    activity = torch.tensor(rng.sample(range(1, 30), rng.randint(3, 8))).float()
    directions = nn.functional.normalize(torch.randn(len(activity), 3, generator=props.generator(rng)), dim=1)
    x = directions * activity.sqrt()[:, None]
    return (x @ x.T).round(decimals=1), rng.randint(1, 3)


ACT_ORDER_GROUPS = Exercise(
    reference=act_order_groups,
    examples=[
        (torch.tensor([5.0, 1.0, 9.0, 3.0]).diag(), 2),
        (torch.tensor([[4.0, -3.0, 0.0], [-3.0, 9.0, -1.0], [0.0, -1.0, 3.0]]), 1),
        (torch.tensor([1.0, 7.0, 2.0, 9.0, 4.0]).diag(), 2),
    ],
    draw=_draw_hessian,
    mistakes=mistakes.for_act_order_groups,
)

EXERCISES = strictly(FIRST_BAD_LAYER, UNPACK, ZERO_POINTS, DEQUANTIZE, ROUND_WITH_COMPENSATION, ACT_ORDER_GROUPS)
