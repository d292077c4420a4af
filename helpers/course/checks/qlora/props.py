"""What lesson 07's cases and mistakes both use."""

from torch import Tensor

Pair = tuple[Tensor, Tensor]
