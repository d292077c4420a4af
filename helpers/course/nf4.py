"""NF4 as lesson 06 builds it, byte for byte bitsandbytes' format, and the frozen layer that lesson 07 adapts."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from helpers.quant import bnb, nf4

NF4_LEVELS = torch.tensor(nf4.LEVELS)


def quantize_nf4(
    weight: Float[Tensor, "out in"], block_size: int
) -> tuple[UInt8[Tensor, " weight"], Float[Tensor, " block"]]:
    """Return the code of each weight's nearest level, and each block's absmax."""
    blocks = weight.reshape(-1, block_size)
    absmax = blocks.abs().amax(dim=-1)
    midpoints = (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2
    codes = torch.bucketize(blocks / absmax[:, None], midpoints)
    return codes.flatten().to(torch.uint8), absmax


def pack_codes(codes: UInt8[Tensor, " weight"]) -> UInt8[Tensor, " byte"]:
    """Put two codes in each byte, the first in the high four bits."""
    return (codes[0::2] << 4) | codes[1::2]


def unpack_codes(packed: UInt8[Tensor, " byte"]) -> UInt8[Tensor, " weight"]:
    return torch.stack([packed >> 4, packed & 15], dim=-1).flatten()


def dequantize_nf4(
    packed: UInt8[Tensor, " byte"], absmax: Float[Tensor, " block"], shape: tuple[int, int]
) -> Float[Tensor, "out in"]:
    """Return the weights that the bytes stand for."""
    blocks = NF4_LEVELS[unpack_codes(packed).long()].reshape(len(absmax), -1)
    return (blocks * absmax[:, None]).reshape(shape)


class NF4Linear(nn.Module):
    """A linear layer in 4 bits that needs no bitsandbytes. As there, `weight` is a column of packed bytes."""

    def __init__(self, weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None, block_size: int) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        codes, self.absmax = quantize_nf4(weight, block_size)
        self.weight = pack_codes(codes)[:, None]
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Float[Tensor, "*batch in"]) -> Float[Tensor, "*batch out"]:
        return nn.functional.linear(x, dequantize(self), self.bias)


def dequantize(layer: nn.Module) -> Float[Tensor, "out in"]:
    """Return the weights that a 4-bit layer computes with, whether it is bitsandbytes' or the checks'."""
    if isinstance(layer, NF4Linear):
        return dequantize_nf4(layer.weight.flatten(), layer.absmax, (layer.out_features, layer.in_features))
    return bnb.dequantized(layer).T
