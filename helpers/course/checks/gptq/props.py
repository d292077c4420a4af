"""What lesson 08's cases and mistakes both use."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from helpers.course.checks import props
from helpers.quant.gptq.rounding import round_to_nearest

LINEARS = [name for name, layer in props.model().named_modules() if isinstance(layer, nn.Linear)]


def compensate(
    weight: Tensor,
    factor: Tensor,
    scale: Tensor,
    zero: Tensor,
    bits: int,
    clamped: bool = True,
    aim: Callable[[int, Tensor], Tensor] = lambda i, row: row,
) -> tuple[Tensor, Tensor]:
    """Return the codes, and the weights as they stood when each was rounded. Errors are measured from `aim`."""
    weight, rows = weight.clone(), []
    for i, row in enumerate(weight):
        rows.append(round_to_nearest(row, scale, zero, bits) if clamped else (row / scale).round() + zero)
        weight[i + 1 :] -= torch.outer(factor[i, i + 1 :] / factor[i, i], aim(i, row) - scale * (rows[-1] - zero))
    return torch.stack(rows), weight
