"""Finding the first layer that goes wrong.

The reference's layer of the same name gets the same input, so no layer is blamed for an earlier layer's error.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.axes import Float, Int
from helpers.loading.objects import evaluating
from helpers.quant.damage import relative_error
from helpers.quant.gptq.linear import GptqLinear, is_linear
from helpers.quant.rescaling import is_norm, run_rescaled

TOLERANCE = 0.3
"""The relative error that is allowed in the output of any layer except a GPTQ layer. NF4 causes about 0.1."""
ROUNDING_MARGIN = 2.0
"""A GPTQ layer's error may be this many times the rounding error that its scales predict."""


@dataclass(frozen=True)
class LayerTrace:
    name: str
    peak: float
    """The largest magnitude in the layer's output: inf or nan after an overflow."""
    input_is_finite: bool
    error: float | None = None
    """The relative error against the reference's layer, if the reference has a layer of this name."""
    allowed: float = TOLERANCE

    @property
    def overflows(self) -> bool:
        return not self.peak < float("inf")

    @property
    def is_bad(self) -> bool:
        return self.overflows or (self.error is not None and not self.error <= self.allowed)


@torch.no_grad()
def trace_layers(
    model: Any,
    ids: Int[Tensor, "batch seq"],
    reference: Any = None,
    tolerance: float | None = None,
    *,
    is_rescaled: bool = False,
) -> tuple[list[LayerTrace], Float[Tensor, "batch seq vocab"]]:
    """Run the model once, and return its logits and a trace of every module, in the order in which they finish.

    If the model `is_rescaled` as by AWQ, a linear layer is compared after a scale is fitted to each of its inputs and
    outputs, and the norms are not compared.
    """
    reference_modules = [] if reference is None else reference.named_modules()
    reference_layers = {plain_name(name): module for name, module in reference_modules if _has_weights(module)}
    if is_rescaled:
        reference_layers = {name: layer for name, layer in reference_layers.items() if not is_norm(layer)}
    traces: list[LayerTrace] = []
    comparing = False

    def record(name: str, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        nonlocal comparing
        output = output[0] if isinstance(output, tuple) and output else output
        if comparing or not (isinstance(output, Tensor) and output.is_floating_point() and output.numel()):
            return
        inputs = args[0] if args and isinstance(args[0], Tensor) else None
        error, allowed = None, TOLERANCE
        if inputs is not None and len(args) == 1 and name in reference_layers and _has_weights(layer):
            comparing = True  # If the two models share a module, running the reference's layer calls this hook.
            if is_rescaled and isinstance(layer, GptqLinear) and is_linear(reference_layers[name]):
                expected = run_rescaled(reference_layers[name], layer, inputs)
            else:
                expected = _run_layer(reference_layers[name], inputs, reference.dtype).to(output.device)
            comparing = False
            width = min(expected.shape[-1], output.shape[-1])  # A fine-tune may have added tokens.
            error = relative_error(expected[..., :width], output[..., :width])
            allowed = _allowed_error(layer, inputs, expected) if tolerance is None else tolerance
        finite = inputs is None or bool(inputs.isfinite().all())
        traces.append(LayerTrace(name, output.abs().max().item(), finite, error, allowed))

    hooks = [module.register_forward_hook(partial(record, plain_name(name))) for name, module in model.named_modules()]
    try:
        with evaluating([*model.modules(), *reference_layers.values()]):
            logits = model(input_ids=ids.to(model.device), use_cache=False).logits
    finally:
        for hook in hooks:
            hook.remove()
    return traces, logits.float().cpu()


def plain_name(name: str) -> str:
    """A module's name as it would be without PEFT's or torch.compile's wrappers."""
    return name.removeprefix("_orig_mod.").removeprefix("base_model.model.").removesuffix(".base_layer")


def _has_weights(module: nn.Module) -> bool:
    has_own_weights = isinstance(module, GptqLinear) or any(True for _ in module.parameters(recurse=False))
    return has_own_weights and not any(module.children())


def _run_layer(layer: nn.Module, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    device = next(iter([*layer.parameters(), *layer.buffers()])).device
    output = layer(inputs.to(device, dtype if inputs.is_floating_point() else inputs.dtype))
    return output[0] if isinstance(output, tuple) else output


def _allowed_error(layer: nn.Module, inputs: Tensor, expected: Tensor) -> float:
    """Rounding to steps of s leaves an error of variance s²/12 in each weight, and the variances add up."""
    if not isinstance(layer, GptqLinear):
        return TOLERANCE
    variance = layer.scales.float().square().sum(dim=1)[layer.g_idx] / 12
    rounding_error = (inputs.float().square() @ variance).sum().sqrt()
    relative_rounding_error = rounding_error / expected.float().norm().clamp(min=1e-12)
    float_error = 2 * max(torch.finfo(inputs.dtype).eps, torch.finfo(expected.dtype).eps)
    return ROUNDING_MARGIN * relative_rounding_error.item() + float_error
