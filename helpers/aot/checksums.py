"""The checksum of a package's weights. With damaged weights, a model raises no error but writes other text."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sum_of_words(weight: Tensor) -> int:
    """Add up a tensor's bytes as 64-bit integers, which wrap around.

    A sum finds zeroed ranges and flipped bits, and it runs as fast as memory does. SHA-256 would double the load time.
    """
    raw = weight.flatten().view(torch.uint8)
    words, rest = raw.tensor_split([len(raw) // 8 * 8])
    return int(words.view(torch.int64).sum()) + sum(rest.tolist())


def weights_checksum(sums: Iterable[int]) -> str:
    """Combine every weight's `sum_of_words`."""
    return f"{sum(sums) % 2**64:016x}"
