"""Timing that can be believed: warmed up, repeated in turn, and reported with its spread."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

Key = TypeVar("Key")


@dataclass(frozen=True)
class Figure:
    """One measured quantity of one contender."""

    contender: str
    quantity: str
    unit: str
    samples: Sequence[float]
    peer: str | None = None
    """The contender that this one is compared with."""
    median: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "median", statistics.median(self.samples))


def seconds(action: Callable[[], object]) -> float:
    _wait_for_device()
    start = time.perf_counter()
    action()
    _wait_for_device()
    return time.perf_counter() - start


def time_on(device: torch.device) -> None:
    """Choose which of several GPUs `seconds` waits for, in this process."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def in_turn(trials: Mapping[Key, Callable[[], float]], repeats: int) -> dict[Key, list[float]]:
    """Run every trial once, then every trial again, so that a slow spell of the machine falls on all alike."""
    samples: dict[Key, list[float]] = {name: [] for name in trials}
    for round_ in range(repeats):
        for name, trial in trials.items():
            progress(f"{', '.join(name) if isinstance(name, tuple) else name} ({round_ + 1} of {repeats})")
            samples[name].append(trial())
    return samples


def speeds(actions: Mapping[str, Callable[[], object]], tokens: int, repeats: int) -> dict[str, list[float]]:
    """Tokens a second, for actions that all make the same number of tokens."""
    timed = in_turn({name: partial(seconds, action) for name, action in actions.items()}, repeats)
    return {name: [tokens / taken for taken in samples] for name, samples in timed.items()}


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)
