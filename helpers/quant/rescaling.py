"""Comparing a layer with its unquantized original, after a quantizer has rescaled its channels.

AWQ and SmoothQuant multiply the weights of each input by a scale, and divide the preceding norm or linear layer by the
same scale. The model computes what it did, but no layer does, and the checkpoint doesn't record the scales.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.axes import Float
from helpers.quant.gptq.linear import GptqLinear, weight_of

FITTING_ROUNDS = 10


def is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim == 1


def run_rescaled(
    original: nn.Module, layer: GptqLinear, inputs: Float[Tensor, "*batch in"]
) -> Float[Tensor, "*batch out"]:
    """What `layer` would give if it had been rescaled, but not rounded."""
    target = layer.dequantized()
    weight = fit_channel_scales(weight_of(original).to(target), target)
    return F.linear(inputs.float(), weight.T, None if layer.bias is None else layer.bias.float())


def fit_channel_scales(weight: Float[Tensor, "in out"], target: Float[Tensor, "in out"]) -> Float[Tensor, "in out"]:
    """Scale the inputs and the outputs of `weight` in turn, by least squares, to bring it close to `target`."""
    for _ in range(FITTING_ROUNDS):
        for dim in (1, 0):
            norms = weight.square().sum(dim, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
            scales = (weight * target).sum(dim, keepdim=True) / norms
            weight = weight * scales.clamp(min=0)
    return weight
