"""What a model will ask of the kernels. It is known before any weight is copied, and decides which ops are chosen."""

from dataclasses import dataclass
from typing import NamedTuple

from helpers.backends.fast.config import ModelConfig


class Format(NamedTuple):
    """A way to pack a matrix: "w8", "nf4" or "gptq". Only GPTQ uses the two numbers."""

    name: str
    bits: int = 0
    group_size: int = 0


@dataclass(frozen=True)
class Workload:
    config: ModelConfig
    num_pairs: frozenset[int]
    """How many pairs of a head RoPE turns, in each kind of layer. A layer with no RoPE turns 0."""
    formats: frozenset[Format]
