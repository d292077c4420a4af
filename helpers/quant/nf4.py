"""NF4 for the fast decoder: bitsandbytes' levels and blocks, with the codes packed as GPTQ packs its own."""

import torch
from torch import Tensor

from helpers.axes import Float, Int
from helpers.quant.gptq.packing import pack, unpack
from helpers.quant.groups import MIN_SCALE, join_groups, split_into_groups

GROUP_SIZE = 64

# From Dettmers and others, "QLoRA: Efficient Finetuning of Quantized LLMs" (2023).
_BELOW_ZERO = [-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363]
_ABOVE_ZERO = [0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0]
LEVELS = (*_BELOW_ZERO, 0.0, *_ABOVE_ZERO)


def quantize(weight: Float[Tensor, "out in"]) -> tuple[Int[Tensor, "word out"], Float[Tensor, "group out"]]:
    """Return the packed code of each weight's nearest level, and each group's largest magnitude in 16 bits."""
    groups = split_into_groups(weight.float(), GROUP_SIZE)
    absmax = groups.abs().amax(dim=-1).clamp(min=MIN_SCALE).half()
    levels = groups.new_tensor(LEVELS)
    midpoints = (levels[:-1] + levels[1:]) / 2
    codes = torch.bucketize((groups / absmax[..., None]).contiguous(), midpoints)
    return pack(join_groups(codes, weight.shape[1]).T, bits=4), absmax.T


def dequantize(
    words: Int[Tensor, "word out"], absmax: Float[Tensor, "group out"], levels: Float[Tensor, " 16"], inputs: int
) -> Float[Tensor, "out in"]:
    """Return fp32 weights. `levels` is LEVELS, on the device."""
    codes = unpack(words, bits=4)[:inputs].T
    groups = split_into_groups(levels[codes], GROUP_SIZE) * absmax.T[..., None].float()
    return join_groups(groups, inputs)
