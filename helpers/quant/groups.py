"""Groups of neighbouring inputs, each of which shares one 16-bit scale."""

from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Float

MIN_SCALE = 2**-24  # The smallest positive float16. A group of zeros would otherwise divide by 0.


def split_into_groups(matrix: Float[Tensor, "out in"], group_size: int) -> Float[Tensor, "out group group_size"]:
    """A last group that is not full is filled with zeros."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % group_size))
    return padded.unflatten(1, (-1, group_size))


def join_groups(groups: Float[Tensor, "out group group_size"], inputs: int) -> Float[Tensor, "out in"]:
    return groups.flatten(1)[:, :inputs]
