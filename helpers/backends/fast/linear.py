"""Linear layers. Each class is one way to store a matrix, and the model calls them all alike."""

from collections.abc import Mapping

from torch import Tensor

from helpers.axes import Float, Int
from helpers.backends.fast.config import ModelConfig
from helpers.backends.fast.gptq import format_from_shapes
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.quant import w8


class Linear:
    """Floating-point weights, in the layout of `ops.pack`."""

    def __init__(self, ops: TorchOps, outputs: int, weight: Tensor, bias: Tensor | None = None) -> None:
        self.ops = ops
        self.outputs = outputs
        self.weight = weight
        self.bias = bias
        self.scales: Tensor | None = None

    def __call__(self, x: Float[Tensor, "token in"]) -> Float[Tensor, "token out"]:
        return self.ops.linear(x, self.weight, self.bias, self.outputs)

    def rows(self, indices: Int[Tensor, " token"]) -> Float[Tensor, "token in"]:
        return self.ops.unpack_rows(self.weight, indices)


class Int8Linear(Linear):
    """int8 weights with a scale for each group, as `quant/w8.py` makes them."""

    scales: Tensor

    def __init__(self, ops: TorchOps, outputs: int, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(ops, outputs, weight, bias)
        self.scales = scales

    def __call__(self, x: Float[Tensor, "token in"]) -> Float[Tensor, "token out"]:
        return self.ops.int8_linear(x, self.weight, self.scales, self.bias, self.outputs)

    def rows(self, indices: Int[Tensor, " token"]) -> Float[Tensor, "token in"]:
        levels = self.ops.unpack_rows(self.weight, indices)
        scales = self.ops.unpack_rows(self.scales, indices)
        return w8.dequantize(levels, scales)


class SortedGptqLinear(Linear):
    """GPTQ's packed words, with the inputs sorted by group. Under act-order, `order` sorts the activations too."""

    scales: Tensor

    def __init__(
        self,
        ops: TorchOps,
        inputs: int,
        words: Tensor,
        zeros: Tensor,
        scales: Tensor,
        order: Tensor | None,
        bias: Tensor | None,
    ) -> None:
        super().__init__(ops, words.shape[1], words, bias)
        self.zeros, self.scales, self.order = zeros, scales, order
        _, self.bits, self.group_size = format_from_shapes(inputs, len(words), len(scales))

    def __call__(self, x: Float[Tensor, "token in"]) -> Float[Tensor, "token out"]:
        if self.order is not None:
            x = x.index_select(1, self.order)
        return self.ops.gptq_linear(x, self.weight, self.zeros, self.scales, self.bias, self.bits, self.group_size)


class Nf4Linear(Linear):
    """4-bit codes with the largest magnitude of each group, as `quant/nf4.py` makes them."""

    def __init__(self, ops: TorchOps, words: Tensor, absmax: Tensor, levels: Tensor, bias: Tensor | None) -> None:
        super().__init__(ops, words.shape[1], words, bias)
        self.absmax, self.levels = absmax, levels

    def __call__(self, x: Float[Tensor, "token in"]) -> Float[Tensor, "token out"]:
        return self.ops.nf4_linear(x, self.weight, self.absmax, self.levels, self.bias)


def find_linear(config: ModelConfig, weights: Mapping[str, Tensor], ops: TorchOps, name: str) -> Linear:
    """Make the layer whose tensors are stored under `name`, such as "3.qkv" or "head"."""
    outputs, inputs = config.linear_shape(name.rpartition(".")[2])
    weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    if f"{name}.absmax" in weights:
        return Nf4Linear(ops, weight, weights[f"{name}.absmax"], weights["nf4_levels"], bias)
    if f"{name}.zeros" in weights:
        zeros, scales, order = weights[f"{name}.zeros"], weights[f"{name}.scales"], weights.get(f"{name}.order")
        return SortedGptqLinear(ops, inputs, weight, zeros, scales, order, bias)
    if f"{name}.scales" in weights:
        return Int8Linear(ops, outputs, weight, weights[f"{name}.scales"], bias)
    return Linear(ops, outputs, weight, bias)
