"""The timers of the GPU demos. This file imports nothing that `pytest -m gpu` may lack."""

import pytest
import torch

from helpers.bench import timing
from helpers.course import measuring


def test_a_time_is_the_median_of_warm_calls_with_their_queued_work(monkeypatch):
    costs, queue, finished = iter([30, 2, 10, 3]), [], []

    def synchronize():
        finished.extend(queue)
        queue.clear()

    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "synchronize", synchronize)
        patch.setattr(timing.time, "perf_counter", lambda: sum(finished))
        assert measuring.warm_seconds(lambda: queue.append(next(costs))) == 3


def test_the_rates_are_the_work_over_the_best_time(monkeypatch):
    times = iter([9, 4, 2, 4, 4, 4, 4])
    monkeypatch.setattr(measuring, "seconds", lambda action: next(times))
    monkeypatch.setattr(measuring, "bandwidth", lambda device, megabytes: [3, 5, 4])
    assert measuring.peak_rates(torch.device("cpu"), torch.float32, megabytes=1, side=10) == (5e9, 1000)


@pytest.mark.gpu
def test_a_timed_call_has_finished_on_the_gpu():
    square = torch.ones(4096, 4096, device="cuda")
    measuring.warm_seconds(lambda: square @ square)
    assert torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_measuring_a_gpu_leaves_none_of_its_memory_taken(device):
    def reserved_after(megabytes):
        assert min(measuring.peak_rates(device, torch.float16, megabytes, side=64)) > 0
        measuring.free_gpu_memory()
        return torch.cuda.memory_reserved()

    with_workspace = reserved_after(1)  # cuBLAS keeps the workspace of its first product.
    assert reserved_after(64) <= with_workspace
