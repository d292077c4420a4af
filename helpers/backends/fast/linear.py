"""Linear layers. Each class is one way to store a matrix, and the model calls them all alike."""

from collections.abc import Mapping

from torch import Tensor

from helpers.axes import Float, Int
from helpers.backends.fast.config import ModelConfig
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


def find_linear(config: ModelConfig, weights: Mapping[str, Tensor], ops: TorchOps, name: str) -> Linear:
    """Make the layer whose tensors are stored under `name`, such as "3.qkv" or "head"."""
    outputs, _ = config.linear_shape(name.rpartition(".")[2])
    weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    if f"{name}.scales" in weights:
        return Int8Linear(ops, outputs, weight, weights[f"{name}.scales"], bias)
    return Linear(ops, outputs, weight, bias)
