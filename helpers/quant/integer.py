"""What w4, w8a8, Q4_0 and Q8_0 share: levels packed into words, and activations that are rounded to int8 too.

A processor multiplies bytes several times as fast as it multiplies fp32 numbers, but both factors must be bytes.
"""

import torch
from torch import Tensor

from helpers.axes import Float, Int, Int8
from helpers.quant import w8
from helpers.quant.gptq import packing
from helpers.quant.groups import join_groups, split_into_groups

ACTIVATION_GROUP_SIZES = {4: 32, 8: 16}
"""For weights of each width, how many activations share a scale.

One large activation makes the steps of its whole group coarse. With 8-bit weights that is most of the damage, so the
groups are smaller there. With 4-bit weights it is a hundredth of the damage.
"""


def pack(levels: Int8[Tensor, "out in"], bits: int) -> Int[Tensor, "word out"]:
    """Pack signed levels as GPTQ would with a zero point in the middle of the range. The last group is filled up."""
    whole_groups = split_into_groups(levels, w8.GROUP_SIZE).flatten(1)
    fields = whole_groups.contiguous().view(torch.uint8) + 2 ** (bits - 1)  # Bytes wrap around, so -8 becomes 0.
    if bits == 4:
        fields = fields[:, 0::2] | (fields[:, 1::2] << 4)
    return fields.view(torch.int32).T


def dequantize(
    words: Int[Tensor, "word out"], scales: Float[Tensor, "group out"], bits: int, inputs: int
) -> Float[Tensor, "out in"]:
    """Return fp32 weights."""
    levels = packing.unpack(words, bits) - 2 ** (bits - 1)
    groups = levels.unflatten(0, (-1, w8.GROUP_SIZE)) * scales[:, None].float()
    return groups.flatten(0, 1)[:inputs].T


def round_activations(x: Float[Tensor, "token in"], bits: int) -> Float[Tensor, "token in"]:
    """Round each group to 255 levels, and return the values that those stand for. No token affects another."""
    groups = split_into_groups(x.float(), ACTIVATION_GROUP_SIZES[bits])
    scales = (groups.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
    return join_groups((groups / scales).round() * scales, x.shape[1])
