"""What a model will ask of the kernels. It is known before any weight is copied, and decides which ops are chosen."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from helpers.backends.fast.config import ModelConfig


class Format(NamedTuple):
    """A way to pack a matrix: "w8", "integer", "nf4" or "gptq". `linear.py` has a class for each."""

    name: str
    bits: int = 0
    """For "integer" and "gptq"."""
    group_size: int = 0
    """For "gptq"."""
    scale_dtype: torch.dtype = torch.float16


@dataclass(frozen=True)
class Workload:
    config: ModelConfig
    num_pairs: frozenset[int]
    """How many pairs of a head RoPE turns, in each kind of layer. A layer with no RoPE turns 0."""
    formats: frozenset[Format]

    @property
    def has_integers(self) -> bool:
        """Whether some matrix is in a format whose activations a CPU rounds to int8."""
        return any(each.name == "integer" for each in self.formats)
