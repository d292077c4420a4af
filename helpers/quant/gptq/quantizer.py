"""Quantize a model layer by layer, in a single forward pass.

A hook rounds each layer just before it runs, using the inputs that are about to reach it. So every layer is
calibrated on the output of layers that are already quantized, whatever the architecture.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from helpers.axes import Int
from helpers.errors import UsageError
from helpers.quant.gptq.linear import GptqLinear, is_linear, weight_of
from helpers.quant.gptq.packing import dequantize, pack
from helpers.quant.gptq.rounding import act_order, hessian, inverse_factor, round_layer
from helpers.quant.gptq.settings import Settings


class Quantizer:
    """Quantizes one model, in place. Without `compensate`, each weight is rounded to its nearest level."""

    def __init__(self, model: Any, settings: Settings, compensate: bool, damping: float) -> None:
        self.model, self.settings, self.compensate, self.damping = model, settings, compensate, damping
        head = model.get_output_embeddings()
        self._layers = {name: layer for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
        self._packed: dict[str, GptqLinear] = {}
        self._inputs: Tensor | None = None
        self._plan: tuple[Tensor, Tensor | None]

    @torch.no_grad()
    def run(self, ids: Int[Tensor, "batch seq"] | None, progress: bool) -> None:
        """Replace every linear layer but the head. One that `ids` doesn't reach is rounded to nearest."""
        description = f"Quantizing to {self.settings.bits} bits"
        with tqdm(total=len(self._layers), desc=description, unit="layer", disable=not progress) as self._bar:
            if ids is not None:
                with ExitStack() as hooks:
                    for name, layer in self._layers.items():
                        hooks.enter_context(layer.register_forward_pre_hook(partial(self._calibrate, name)))
                    self.model.base_model(input_ids=ids.to(self.model.device), use_cache=False)
            for name, layer in self._layers.items():
                if name not in self._packed:
                    self._round(name, torch.arange(len(weight_of(layer)), device=layer.weight.device), None)
                self.model.set_submodule(name, self._packed[name])
        self.model.config.quantization_config = self.settings.to_config()

    def _calibrate(self, name: str, layer: Any, args: tuple[Tensor, ...]) -> None:
        if name in self._packed:
            return
        if args[0] is not self._inputs:  # q, k and v read the same tensor, and so do gate and up.
            self._inputs, self._plan = args[0], self._plan_for(name, args[0])
        self._round(name, *self._plan)

    def _plan_for(self, name: str, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the order in which to round a layer's inputs, and how to pass their errors on."""
        # Every token counts the same. A few, such as the first, are otherwise huge enough to drown all the rest.
        matrix = hessian(F.normalize(inputs.flatten(0, -2).float(), dim=-1), self.damping)
        if not matrix.isfinite().all():
            raise UsageError(f"The inputs of {name} are not finite; `decodelab doctor` finds where they overflow.")
        order = act_order(matrix) if self.settings.act_order else torch.arange(len(matrix), device=matrix.device)
        try:
            return order, inverse_factor(matrix[order][:, order]) if self.compensate else None
        except torch.linalg.LinAlgError:
            raise UsageError(f"The Hessian of {name} can't be inverted; raise damping, or pass more text.") from None

    def _round(self, name: str, order: Tensor, factor: Tensor | None) -> None:
        layer, bits = self._layers[name], self.settings.bits
        weight = weight_of(layer)
        group_size = self.settings.inputs_per_group(len(weight))
        q, zeros, scales = round_layer(weight[order], factor, bits, group_size, self.settings.sym)
        rank = order.argsort()  # The checkpoint keeps inputs in their own order, and g_idx remembers the other.
        q, g_idx = q[rank], rank // group_size
        weight.copy_(dequantize(q, zeros, scales, g_idx))
        self._packed[name] = GptqLinear(
            layer, bits, group_size, pack(q, bits), zeros, scales, g_idx, self.settings.less_one
        )
        self._bar.update()
