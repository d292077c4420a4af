"""Shortcuts through the layers. Each gives the same result as `Model.run_layers`, which is the definition."""

from collections.abc import Sequence
from typing import cast

from helpers.backends.fast.batch import Batch
from helpers.backends.fast.kv import LayerPool
from helpers.backends.fast.model import Hidden, Layer, Model
from helpers.backends.fast.ops.native import DIRECT_ROWS, NativeOps
from helpers.backends.fast.ops.torch_ops import Rotation, TorchOps


def model_class_for(ops: TorchOps) -> type[Model]:
    if isinstance(ops, NativeOps):
        return NativeModel
    return KernelModel if ops.has_kernels else Model


class KernelModel(Model):
    """For a GPU, where each launch takes time. The small ops between two products become one kernel."""

    def run_layers(
        self, x: Hidden, pools: Sequence[LayerPool], batch: Batch, rotations: Sequence[Rotation | None]
    ) -> Hidden:
        config, ops = self.config, self.ops
        update = None  # What a block adds to the residual stream. The next block's norm does the adding.
        for layer, pool, rotation in zip(self.layers, pools, rotations, strict=True):
            if update is None:
                normed = ops.rms_norm(x, layer.attention_norm, config.norm_eps)
            else:
                x, normed = ops.add_and_norm(x, update, layer.attention_norm, config.norm_eps)
            q, k, v = layer.heads(normed)
            q = ops.rope_and_store(q, k, v, rotation, pool, batch)
            mixed = ops.attend_to_pool(q, pool, batch, layer.window, config.attention_scale)
            update = layer.norm(layer.out(mixed.flatten(1)), layer.attention_out_norm)

            x, normed = ops.add_and_norm(x, update, layer.mlp_norm, config.norm_eps)
            hidden = ops.swiglu(layer.gate_up(normed), config.activation)
            update = layer.norm(layer.down(hidden), layer.mlp_out_norm)
        return x if update is None else x + update


class NativeModel(Model):
    """For the native ops: all of `Layer.forward` is one call into C++ (`ops/csrc/layer.h`).

    Each matrix product fills the processor's caches with weights, so the Python code between two products runs slowly.
    Even five Python calls for each layer take an eighth as long as the layer's products.
    """

    def run_layers(
        self, x: Hidden, pools: Sequence[LayerPool], batch: Batch, rotations: Sequence[Rotation | None]
    ) -> Hidden:
        for layer, pool, rotation in zip(self.layers, pools, rotations, strict=True):
            x = native_layer(layer, x, pool, batch, rotation)
        return x


def native_layer(layer: Layer, x: Hidden, pool: LayerPool, batch: Batch, rotation: Rotation | None) -> Hidden:
    config = layer.config
    linears = [layer.qkv, layer.out, layer.gate_up, layer.down]
    cos, sin = rotation or (None, None)
    return cast(NativeOps, layer.ops).fused_layer(
        x,
        [tensor for linear in linears for tensor in (linear.weight, linear.scales, linear.bias)],
        [linear.outputs for linear in linears],
        [
            layer.attention_norm,
            layer.q_norm,
            layer.k_norm,
            layer.attention_out_norm,
            layer.mlp_norm,
            layer.mlp_out_norm,
        ],
        config.norm_eps,
        config.activation != "silu",
        cos,
        sin,
        pool,
        batch.positions,
        batch.slots,
        batch.sequences,
        batch.tables,
        layer.window,
        config.attention_scale,
        DIRECT_ROWS,
    )
