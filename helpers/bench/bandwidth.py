"""How fast the device reads its memory, which is the limit of decoding one row.

A sum gives each thread one stream of addresses, and a core then keeps too few reads in flight to reach its limit.
A matrix-vector product reads several rows at once, as the fast decoder does. The faster of the two counts.
"""

import statistics
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from helpers.backends.fast.memory import WeightStore
from helpers.bench.timing import Figure, Trial, best_setting, in_turn, seconds

MEMORY = "memory"
ROW_LENGTH = 2**14
"""Each row has pages of its own, and the vector still fits the L2 cache."""


def trials(device: torch.device, megabytes: int = 1024) -> dict[tuple[str, str], Trial]:
    """Return a trial in GB/s for each way to read a tensor that is stored as the fast decoder's weights are."""
    data = WeightStore(device).copy(torch.ones(1).expand(megabytes * 2**18))
    matrix = data.view(-1, ROW_LENGTH)
    readers: dict[str, Callable[[], object]] = {"a sum": data.sum, "a product": partial(matrix.mv, matrix[0])}
    return {(MEMORY, name): partial(_rate, read, data) for name, read in readers.items()}


def _rate(read: Callable[[], object], data: Tensor) -> float:
    """One pass is so short that a single interruption would spoil it, so a reading is the median of three."""
    return data.nbytes / statistics.median(seconds(read) for _ in range(3)) / 1e9


def figure(measured: Mapping[tuple[str, str], list[float]]) -> Figure:
    """Pick the fastest way's readings from the results of `in_turn`."""
    reader, samples = best_setting(measured, MEMORY)
    return Figure(MEMORY, "read", "GB/s", samples, ops=reader)


def bandwidth(device: torch.device, megabytes: int = 1024, repeats: int = 7) -> list[float]:
    return list(figure(in_turn(trials(device, megabytes), repeats, quiet=True)).samples)
