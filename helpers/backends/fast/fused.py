"""Shortcuts through the layers. Each gives the same result as `Model.run_layers`, which is the definition."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

from torch import Tensor

from helpers.backends.fast.batch import Batch
from helpers.backends.fast.kv import LayerPool
from helpers.backends.fast.linear import Linear, SplitLinear
from helpers.backends.fast.model import Hidden, Model
from helpers.backends.fast.ops.native import DIRECT_ROWS, MatrixTensors, NativeOps
from helpers.backends.fast.ops.torch_ops import Rotation, TorchOps


def model_class_for(ops: TorchOps) -> type[Model]:
    if isinstance(ops, NativeOps):
        return NativeModel
    return KernelModel if ops.has_kernels else Model


class KernelModel(Model):
    """For a GPU, where each launch takes time. The small ops between two products become one kernel."""

    def run_layers(
        self, x: Hidden, pools: Sequence[LayerPool], batch: Batch, rotations: Mapping[str, Rotation]
    ) -> Hidden:
        config, ops = self.config, self.ops
        update = None  # What a block adds to the residual stream. The next block's norm does the adding.
        for layer, pool in zip(self.layers, pools, strict=True):
            if update is None:
                normed = ops.rms_norm(x, layer.attention_norm, config.norm_eps)
            else:
                x, normed = ops.add_and_norm(x, update, layer.attention_norm, config.norm_eps)
            q, k, v = layer.heads(normed)
            q = ops.rope_and_store(q, k, v, rotations.get(layer.rope), pool, batch)
            mixed = ops.attend_to_pool(q, pool, batch, layer.window, config.attention_scale)
            update = layer.norm(layer.out(mixed.flatten(1)), layer.attention_out_norm)

            x, normed = ops.add_and_norm(x, update, layer.mlp_norm, config.norm_eps)
            hidden = ops.swiglu(layer.gate_up(normed), config.activation)
            update = layer.norm(layer.down(hidden), layer.mlp_out_norm)
        return x if update is None else x + update


class NativeModel(Model):
    """For the native ops: all of `run_layers` is one call into C++ (`ops/csrc/layers.h`).

    Each matrix product fills the processor's caches with weights, so any code between two products runs slowly.
    Even one call from Python for each layer takes a tenth as long as the layer's 8-bit products.
    """

    def run_layers(
        self, x: Hidden, pools: Sequence[LayerPool], batch: Batch, rotations: Mapping[str, Rotation]
    ) -> Hidden:
        if self._arguments is None:
            return super().run_layers(x, pools, batch, rotations)
        config = self.config
        return cast(NativeOps, self.ops).fused_layers(
            *(x, *self._arguments, config.norm_eps, config.activation != "silu", config.attention_scale),
            [rotations[name].cos for name in config.rope_scales],
            [rotations[name].sin for name in config.rope_scales],
            *(pools, batch.positions, batch.slots, batch.sequences, batch.tables, DIRECT_ROWS),
        )

    @cached_property
    def _arguments(self) -> tuple[list[Tensor | None], list[int]] | None:
        """Every layer's tensors and sizes, in the order of `layers.h`. None if a matrix is stored in several parts."""
        tensors: list[Tensor | None] = []
        sizes: list[int] = []
        for layer in self.layers:
            for linear in (layer.qkv, layer.out, layer.gate_up, layer.down):
                if isinstance(linear, SplitLinear):
                    return None
                tensors += _matrix_tensors(linear)
                sizes += [linear.outputs, linear.bits, linear.group_size]
            tensors += [layer.attention_norm, layer.q_norm, layer.k_norm, layer.attention_out_norm]
            tensors += [layer.mlp_norm, layer.mlp_out_norm]
            sizes += [layer.window, list(self.config.rope_scales).index(layer.rope) if layer.rope else -1]
        return tensors, sizes


def _matrix_tensors(linear: Linear) -> MatrixTensors:
    lora_a, lora_b = (half.weight for half in linear.adapter) if linear.adapter else (None, None)
    return MatrixTensors(
        linear.weight, linear.scales, linear.zeros, linear.levels, linear.order, linear.bias, lora_a, lora_b
    )
