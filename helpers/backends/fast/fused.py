"""A shortcut for the native ops: all of `Layer.forward` as one call into C++ (`ops/csrc/layer.h`).

Each matrix product fills the processor's caches with weights, so the Python code between two products runs slowly.
Even five Python calls for each layer take an eighth as long as the layer's products.
"""

from typing import cast

from helpers.backends.fast.batch import Batch
from helpers.backends.fast.kv import LayerPool
from helpers.backends.fast.model import Hidden, Layer, RunLayer
from helpers.backends.fast.ops.native import DIRECT_ROWS, NativeOps
from helpers.backends.fast.ops.torch_ops import Rotation, TorchOps


def fastest_layer(ops: TorchOps) -> RunLayer:
    return fused_layer if isinstance(ops, NativeOps) else Layer.forward


def fused_layer(layer: Layer, x: Hidden, pool: LayerPool, batch: Batch, rotation: Rotation | None) -> Hidden:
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
