"""Timing kernels that take microseconds, and the memory bandwidth that limits them."""

from collections.abc import Callable, Iterator

import torch

from helpers.bench.gpu.workload import Workload
from helpers.bench.timing import Figure, seconds

FLUSH_BYTES = 2**29
"""Several times the largest L2 cache."""


@torch.inference_mode()
def graph_seconds(action: Callable[[], object], workload: Workload) -> list[float]:
    """Time replays of a CUDA graph of `action`, so that no launch counts. Each replay starts on a cold L2 cache."""
    action()  # Compiling can't be recorded.
    if workload.device.type != "cuda":
        return [seconds(action) for _ in range(workload.repeats)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    graph.replay()  # The first replay uploads the graph.
    other_data = torch.ones(FLUSH_BYTES // 4, device=workload.device)
    samples = []
    for _ in range(workload.repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        other_data.sum()  # Writing would leave lines in the cache that the timed kernels had to write back.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3)
    return samples


def bandwidth(workload: Workload) -> Iterator[Figure]:
    """Time a read and a copy of a tensor as large as the batch's KV cache, up to 2 GB. The higher rate is the limit."""
    nbytes = min(workload.cache_bytes(workload.many_rows), 2 * 10**9)
    source = torch.rand(nbytes // 4, device=workload.device)
    target = torch.empty_like(source)
    reads = graph_seconds(source.sum, workload)
    yield Figure("read", "bandwidth", "GB/s", [nbytes / taken / 1e9 for taken in reads])
    copies = graph_seconds(lambda: target.copy_(source), workload)
    yield Figure("copy, counting both ways", "bandwidth", "GB/s", [2 * nbytes / taken / 1e9 for taken in copies])
