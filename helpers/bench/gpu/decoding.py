"""Decode steps of the real engine, with scheduling and sampling but with no prefill, and where a step's time goes."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch.profiler import ProfilerActivity

from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.bench.contenders import BASELINE
from helpers.bench.gpu.contenders import DENSE, build, what_ran
from helpers.bench.gpu.workload import Workload
from helpers.bench.random_models import random_model
from helpers.bench.subject import transformers_generate
from helpers.bench.timing import Figure, seconds
from helpers.decoding.engine import Engine
from helpers.decoding.request import Request

PROFILED_KERNELS = 16


class SteadyEngine(Engine):
    """An engine whose rows are all prefilled and warmed up. Every further step decodes one token for each row."""

    def __init__(self, backend: FastBackend, rows: int, workload: Workload) -> None:
        self.rows = rows
        prompt_length = workload.prompt_length
        new_tokens = workload.steps + workload.timed_steps + 2  # The prefill makes one token, and no row may finish.
        backend.cache_tokens = rows * (prompt_length + new_tokens + BLOCK_SIZE)
        super().__init__(backend, batch_size=rows, token_budget=rows * prompt_length)
        for prompt in random_prompts(rows, workload):
            self.add(Request(prompt, new_tokens))
        self.decode(1 + workload.steps)

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            outputs = self.step()
            for output in outputs:
                if output.request.error:
                    raise output.request.error
            if len(outputs) != self.rows:
                raise RuntimeError(f"A step decoded {len(outputs)} of the {self.rows} rows.")

    def _isolate(self, error: Exception, requests: list[Request]) -> NoReturn:
        raise error  # The engine would go on with a smaller batch, and that batch must not be timed.


def random_prompts(rows: int, workload: Workload) -> list[list[int]]:
    """The prompts differ, since rows that shared their blocks would read less memory."""
    rng = random.Random(0)
    return [rng.choices(range(workload.sizes.vocab_size), k=workload.prompt_length) for _ in range(rows)]


def speed(contender: str, rows: int, workload: Workload) -> Iterator[Figure]:
    backend = build(contender, workload)
    engine = SteadyEngine(backend, rows, workload)
    samples = [rows * workload.steps / seconds(engine.decode, workload.steps) for _ in range(workload.repeats)]
    bytes_per_token = (backend.bytes_read() + workload.cache_bytes(rows)) / rows
    peer = BASELINE if contender == DENSE else DENSE
    yield Figure(contender, workload.title(rows), "tok/s", samples, peer, bytes_per_token, what_ran(contender, backend))


class TokenTimes(list[float]):
    """A streamer for transformers' `generate`, which notes when each token arrives."""

    def put(self, _tokens: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def baseline_speed(workload: Workload) -> Iterator[Figure]:
    """Time the same steps in transformers' `generate`, on one row."""
    model = random_model(workload.sizes, workload.device, workload.dtype)
    prompts = random_prompts(1, workload)
    for _ in range(2):  # Only the second call counts, since cuDNN's attention makes a plan for each new length.
        times = TokenTimes()
        transformers_generate(model, prompts, 1 + workload.steps + workload.timed_steps, streamer=times)
    marks = times[-workload.timed_steps - 1 :: workload.steps]
    samples = [workload.steps / (end - start) for start, end in pairwise(marks)]
    yield Figure(BASELINE, workload.title(1), "tok/s", samples)


def profile(contender: str, rows: int, workload: Workload) -> Iterator[Figure]:
    """Add up one step's time for each kernel. The profiler can slow its process for good, so run this last."""
    backend = build(contender, workload)
    engine = SteadyEngine(backend, rows, workload)
    activity = ProfilerActivity.CUDA if workload.device.type == "cuda" else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        seconds(engine.decode, 1)
    launches = _launches(profiler.events(), workload.device)
    if not launches:
        raise RuntimeError("torch's profiler recorded no kernel. It needs CUPTI, and permission to trace this GPU.")

    names = sorted(launches, key=lambda name: -sum(launches[name]))
    groups = {"all kernels": names} | {name: [name] for name in names[:PROFILED_KERNELS]}
    title = f"profile of one step: {contender}, {workload.title(rows)}"
    for label, group in groups.items():
        ops = what_ran(contender, backend) if group is names else None
        durations = [duration for name in group for duration in launches[name]]
        short_label = label.removeprefix("void ").replace("at::native::", "")[:90]
        yield Figure(f"{short_label} ({len(durations)} launches)", title, "µs", [sum(durations)], ops=ops)


def _launches(events: Any, device: torch.device) -> dict[str, list[float]]:
    """Return the microseconds of each launch, by the kernel's name. On a CPU, torch's outermost ops are the kernels."""
    launches = defaultdict(list)
    for event in events:
        if event.device_type.name == device.type.upper() and event.cpu_parent is None:
            launches[event.name].append(event.time_range.elapsed_us())
    return launches
