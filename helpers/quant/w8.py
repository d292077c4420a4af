"""w8, the fast decoder's int8 weights: each group of neighbouring inputs shares a 16-bit scale."""

import torch
from torch import Tensor

from helpers.axes import Float, Int8
from helpers.quant.groups import MIN_SCALE, join_groups, split_into_groups

GROUP_SIZE = 32


def quantize(weight: Float[Tensor, "out in"]) -> tuple[Int8[Tensor, "out in"], Float[Tensor, "out group"]]:
    """Round to int8. Each group's scale takes its largest weight to 127."""
    groups = split_into_groups(weight.float(), GROUP_SIZE)
    scales = (groups.abs().amax(dim=-1) / 127).clamp(min=MIN_SCALE).half()
    levels = (groups / scales[..., None]).round_().clamp_(-127, 127)
    return join_groups(levels, weight.shape[1]).to(torch.int8), scales


def dequantize(levels: Int8[Tensor, "out in"], scales: Float[Tensor, "out group"]) -> Float[Tensor, "out in"]:
    """Return fp32 weights."""
    groups = split_into_groups(levels, GROUP_SIZE) * scales[..., None].float()
    return join_groups(groups, levels.shape[1])
