"""Profiler traces: a real one from torch's profiler, or one from a model of a GPU."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

from helpers.course.on_the_gpu.operations import Operation, kernel_bytes

Event = dict[str, Any]

# The imaginary GPU. These are round numbers of a plausible size, and none was measured.
BANDWIDTH = 2.7e6  # Bytes a microsecond, which is 2,700 GB a second.
LAUNCH = 10.0  # Microseconds of the CPU's time for each launch.
START_UP = 1.0  # Microseconds of the GPU's time for each kernel, besides moving its bytes.

CATEGORIES = ("cpu_op", "cuda_runtime", "cuda_driver", "kernel")


def profiled_trace(action: Callable[[], Any]) -> list[Event]:
    """The events of one warm call. torch's profiler records the GPU too, if there is one."""
    action()
    _synchronize()
    with profile() as profiler:
        action()
        _synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
    timed = [event for event in events if event.get("cat") in CATEGORIES and "dur" in event]
    return [{key: event[key] for key in ("name", "cat", "ts", "dur")} for event in timed]


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def modelled_work(nbytes: int) -> float:
    """The microseconds that the imaginary GPU takes for a kernel that moves this many bytes."""
    return START_UP + nbytes / BANDWIDTH


def modelled_trace(operations: Sequence[Operation], sizes: dict[str, int]) -> list[Event]:
    """The trace that the imaginary GPU would give, with one kernel for each operation."""
    work = [modelled_work(kernel_bytes([operation], sizes, {operation.output})) for operation in operations]
    return queued([operation.name for operation in operations], work, LAUNCH)


def queued(names: Sequence[str], work: Sequence[float], launch: float, as_graph: bool = False) -> list[Event]:
    """The events of kernels that the CPU launches one by one or, as a graph, all at once."""
    launches = ["graph"] if as_graph else names
    events = [{"name": name, "cat": "cpu_op", "ts": at * launch, "dur": launch} for at, name in enumerate(launches)]
    free = 0.0
    for count, (name, duration) in enumerate(zip(names, work, strict=True), 1):
        start = max(free, launch if as_graph else count * launch)
        events.append({"name": name, "cat": "kernel", "ts": start, "dur": duration})
        free = start + duration
    return events
