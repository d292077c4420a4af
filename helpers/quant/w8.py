"""w8, the fast decoder's int8 weights: each group of neighbouring inputs shares a 16-bit scale."""

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Float, Int8

GROUP_SIZE = 32
MIN_SCALE = 2**-24  # The smallest positive float16. A group of zeros would otherwise divide by 0.


def quantize(weight: Float[Tensor, "out in"]) -> tuple[Int8[Tensor, "out in"], Float[Tensor, "out group"]]:
    """Round to int8. Each group's scale takes its largest weight to 127."""
    groups = _split_into_groups(weight.float())
    scales = (groups.abs().amax(dim=-1) / 127).clamp(min=MIN_SCALE).half()
    levels = (groups / scales[..., None]).round_().clamp_(-127, 127)
    return _join_groups(levels, weight.shape[1]).to(torch.int8), scales


def dequantize(levels: Int8[Tensor, "out in"], scales: Float[Tensor, "out group"]) -> Float[Tensor, "out in"]:
    """Return fp32 weights."""
    groups = _split_into_groups(levels) * scales[..., None].float()
    return _join_groups(groups, levels.shape[1])


def _split_into_groups(matrix: Tensor) -> Tensor:
    padded = F.pad(matrix, (0, -matrix.shape[1] % GROUP_SIZE))
    return padded.unflatten(1, (-1, GROUP_SIZE))


def _join_groups(groups: Tensor, inputs: int) -> Tensor:
    return groups.flatten(1)[:, :inputs]
