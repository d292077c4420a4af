"""Peak memory while loading and while prefilling. Each figure comes from a fresh process."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from helpers.backends.fast.memory import return_freed_memory
from helpers.bench.machine import peak_megabytes, reset_peak_memory
from helpers.bench.prompts import fitted, prose
from helpers.bench.subject import BACKENDS, Subject
from helpers.bench.timing import Figure, in_fresh_process, progress, time_on
from helpers.errors import UsageError
from helpers.loader import load
from helpers.loading.checkpoint import Checkpoint


def measure(subject: Subject) -> Iterator[Figure]:
    if subject.device.type != "cuda" and (subject.device.type, sys.platform) != ("cpu", "linux"):
        raise UsageError("The memory section resets the peak, which needs Linux or CUDA; choose another section.")
    subject = subject.on_disk()
    yield from _loading(subject)
    for backend, fast in BACKENDS.items():
        for workload, count in {"one prompt": 1, "eight unequal prompts": 8}.items():
            progress(f"prefill of {workload}, {backend}")
            peaks = dict(in_fresh_process(_prefill_peak, subject, fast, count, factor) for factor in (1, 10))
            for length, peak in peaks.items():
                quantity = f"peak while prefilling {workload}, {backend}"
                yield Figure(f"{length:,} tokens", quantity, "MB", [peak], f"{min(peaks):,} tokens")


def _loading(subject: Subject) -> Iterator[Figure]:
    modules = in_fresh_process(_modules_for_loading, subject)
    for name, quant in {"fast": None, "fast w8": "w8"}.items():
        progress(f"loading {name}")
        peak, weights = in_fresh_process(_loading_peak, subject, modules, quant, True)
        model_peak, _ = in_fresh_process(_loading_peak, subject, modules, quant, False)
        sizes = {
            "weights kept": weights,
            "peak": peak,
            "peak with the tokenizer already loaded": model_peak,
            "the tokenizer's share": peak - model_peak,
        }
        for part, size in sizes.items():
            yield Figure(part, f"loading {name}, beyond the imports", "MB", [size], "weights kept")


def _modules_for_loading(subject: Subject) -> list[str]:
    """List the modules that loading needs, many of which are imported only on first use."""
    subject.load(fast=True)
    return list(sys.modules)


def _import_all(modules: list[str]) -> None:
    for module in modules:
        with suppress(ImportError):  # Some entries of sys.modules are made at run time, and have no file.
            import_module(module)


def _reset_peak(subject: Subject) -> float:
    """Release unused memory, so that reusing it counts as growth. Return the megabytes still in use."""
    time_on(subject.device)
    gc.collect()
    return_freed_memory()
    reset_peak_memory(subject.device)
    return peak_megabytes(subject.device)


def _loading_peak(subject: Subject, modules: list[str], quant: str | None, with_tokenizer: bool) -> tuple[float, float]:
    """Return the peak of `load`, and the size of the weights that it keeps, in megabytes."""
    _import_all(modules)
    tokenizer = None if with_tokenizer else Checkpoint.find(subject.model).load_tokenizer()
    before = _reset_peak(subject)
    backend: Any = load(subject.model, quant, device=subject.device, fast=True, tokenizer=tokenizer).backend
    return peak_megabytes(subject.device) - before, backend.weight_bytes() / 1e6


def _prefill_peak(subject: Subject, fast: bool, count: int, factor: int) -> tuple[int, float]:
    """Return the longest prompt's length, and the peak megabytes beyond the loaded model. The KV cache is included."""
    lm = subject.load(fast=fast)
    short_length = subject.scaled(fitted(5000, lm.backend.context_length) // 10)
    longest = factor * short_length
    prompts = [prose(lm.tokenizer, longest * (16 - index) // 16, start=100 * index) for index in range(count)]
    lm.generate([prose(lm.tokenizer, 8)], 2)  # The first call reads memory-mapped weights into memory.
    lm.backend.forget_prefixes()
    before = _reset_peak(subject)
    lm.generate(prompts, 1)
    return longest, peak_megabytes(subject.device) - before
