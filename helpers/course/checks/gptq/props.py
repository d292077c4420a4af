"""What lesson 08's cases and mistakes both use."""

import torch
from torch import Tensor

from helpers.quant.gptq.rounding import round_to_nearest


def compensate(
    weight: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, bits: int, clamped: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the codes, and the weights as they stood when each was rounded."""
    weight, codes = weight.clone(), []
    for i, row in enumerate(weight):
        codes.append(round_to_nearest(row, scale, zero, bits) if clamped else (row / scale).round() + zero)
        weight[i + 1 :] -= torch.outer(factor[i, i + 1 :] / factor[i, i], row - scale * (codes[-1] - zero))
    return torch.stack(codes), weight
