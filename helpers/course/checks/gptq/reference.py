"""Lesson 08's right answers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from helpers.quant.damage import relative_error
from helpers.quant.gptq.packing import dequantize, unpack, zero_points
from helpers.quant.gptq.rounding import act_order, round_with_compensation

__all__ = ["act_order_groups", "dequantize", "first_bad_layer", "round_with_compensation", "unpack", "zero_points"]


def linear_calls(model: Any, ids: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Each linear layer's input and output, in the order in which the layers run."""
    calls = {}

    def record(name: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        calls[name] = args[0], output

    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(partial(record, name)) for name, layer in layers]
    try:
        with torch.no_grad():
            model(ids)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


@torch.no_grad()
def measure_layers(model: Any, reference: Any, ids: Tensor) -> dict[str, float]:
    calls = linear_calls(model, ids)
    return {name: relative_error(reference.get_submodule(name)(x), output) for name, (x, output) in calls.items()}


def first_above(errors: Mapping[str, float], tolerance: float) -> str | None:
    return next((name for name, error in errors.items() if not error <= tolerance), None)


def first_bad_layer(model: Any, reference: Any, ids: Int[Tensor, "batch seq"], tolerance: float) -> str | None:
    return first_above(measure_layers(model, reference, ids), tolerance)


def act_order_groups(hessian: Float[Tensor, "in in"], group_size: int) -> Int[Tensor, " in"]:
    return act_order(hessian).argsort() // group_size
