"""Checksums of a package's files. Damaged machine code kills the process, and damaged weights write other text."""

from collections.abc import Mapping

import torch
from torch import Tensor


def weights_checksum(weights: Mapping[str, Tensor]) -> str:
    """Add up the weights' bytes as 64-bit integers, which wrap around.

    A sum finds zeroed ranges and flipped bits, and it runs as fast as memory does. SHA-256 would double the load time.
    """
    total = 0
    for weight in weights.values():
        raw = weight.flatten().view(torch.uint8)
        whole_words = len(raw) // 8 * 8
        total += int(raw[:whole_words].view(torch.int64).sum()) + int(raw[whole_words:].sum())
    return f"{total % 2**64:016x}"
