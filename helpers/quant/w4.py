"""w4, the fast decoder's 4-bit weights: levels from -8 to 7, and a 16-bit scale for each group of inputs.

These are the numbers that a Q4_0 block of llama.cpp's holds. w4 chooses them with more care.
"""

import torch
from torch import Tensor

from helpers.axes import Float, Int8
from helpers.quant.groups import MIN_SCALE, join_groups, split_into_groups
from helpers.quant.w8 import GROUP_SIZE

PEAK_LEVELS = (-8.0, -7.5, -8.5, -7.0, -9.0)
"""Where to try putting a group's largest weight. Beyond -8 that weight is clipped, but the others get finer steps."""


def importance_of(groups: Float[Tensor, "out group in"]) -> Float[Tensor, "out group in"]:
    """How much each weight's squared error counts. A model depends most on its large weights.

    If all errors counted alike, the search would clip those weights too readily, and could lose to Q4_0 in KL.
    """
    squares = groups.square()
    return (squares + squares.mean(dim=-1, keepdim=True)).sqrt()


def quantize(weight: Float[Tensor, "out in"]) -> tuple[Int8[Tensor, "out in"], Float[Tensor, "out group"]]:
    """Round each group in several ways, and keep the way with the least weighted error. `w8.dequantize` undoes it."""
    groups = split_into_groups(weight.float(), GROUP_SIZE)
    highest, lowest = groups.amax(dim=-1, keepdim=True), groups.amin(dim=-1, keepdim=True)
    # The peak keeps its sign, so that it always gets the longer, negative side of the range.
    peak = torch.where(highest > -lowest, highest, lowest)
    relative = groups / torch.where(peak == 0, MIN_SCALE, peak)
    importance = importance_of(groups)
    weighted = importance * groups

    def round_with(peak_level: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the levels, the scale that fits them best (least squares), and the squared error that it removes."""
        levels = (relative * peak_level).round_().clamp_(-8, 7)
        overlap = (levels * weighted).sum(dim=-1)
        scales = overlap / (importance * levels.square()).sum(dim=-1).clamp_(min=1e-30)
        return levels, scales, scales * overlap

    gains = torch.stack([round_with(peak_level)[2] for peak_level in PEAK_LEVELS], dim=-1)
    levels, scales, _ = round_with(groups.new_tensor(PEAK_LEVELS)[gains.argmax(dim=-1, keepdim=True)])
    return join_groups(levels, weight.shape[1]).to(torch.int8), scales.half()
