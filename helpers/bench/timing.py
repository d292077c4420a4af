"""Measurements are repeated in turn with their peers, and reported with their spread."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")
Result = TypeVar("Result")
Trial = Callable[[], float]
"""Takes one sample."""
NAP_SECONDS, MAX_NAPS = 0.01, 30
"""LLVM's OpenMP threads spin for 0.2 s, and GCC's for a few milliseconds."""


@dataclass(frozen=True)
class Figure:
    """One measured quantity of one contender."""

    contender: str
    quantity: str
    unit: str
    samples: Sequence[float]
    peer: str | None = None
    """The contender that this one is compared with."""
    least_bytes: float | None = None
    """What must be read from memory for one token, or for one call of a kernel."""
    ops: str | None = None
    """Which of the fast decoder's ops really ran, or which of a peer's settings was the fastest."""
    median: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "median", statistics.median(self.samples))


def seconds(action: Callable[..., object], /, *args: Any, **options: Any) -> float:
    _synchronize()
    start = time.perf_counter()
    action(*args, **options)
    _synchronize()
    return time.perf_counter() - start


def time_on(device: torch.device) -> None:
    """Choose which of several GPUs `seconds` waits for, in this process."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def _synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def wait_for_idle_threads() -> None:
    """An engine's threads spin for a while after their work, and would take cores from the next engine's turn."""
    for _ in range(MAX_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 4:
            return


def in_turn(trials: Mapping[Key, Callable[[], Result]], repeats: int, quiet: bool = False) -> dict[Key, list[Result]]:
    """Run every trial once, then every trial again, so that a drift in the machine's speed affects all of them."""
    samples: dict[Key, list[Result]] = {name: [] for name in trials}
    for repeat in range(1, repeats + 1):
        for name, trial in trials.items():
            label = ", ".join(filter(None, name)) if isinstance(name, tuple) else name
            if not quiet:
                progress(f"{label} ({repeat} of {repeats})")
            wait_for_idle_threads()
            samples[name].append(trial())
    return samples


def best_setting(samples: Mapping[tuple[str, str], list[float]], name: str) -> tuple[str, list[float]]:
    """Choose by the median. Taking the best of each round would count noise in favour of whoever has more settings."""
    settings = {setting: rates for (contender, setting), rates in samples.items() if contender == name}
    return max(settings.items(), key=lambda item: statistics.median(item[1]))


def speeds(trials: Mapping[str, Trial], num_tokens: int, repeats: int) -> dict[str, list[float]]:
    """Return tokens a second, for trials that each make `num_tokens` tokens and return the seconds taken."""
    timed = in_turn(trials, repeats)
    return {name: [num_tokens / taken for taken in samples] for name, samples in timed.items()}


def in_fresh_process(function: Callable[..., Result], *args: Any) -> Result:
    """Measure start-up time or memory in a process that holds no other model."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)
