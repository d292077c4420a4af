"""A CUDA graph or, on a CPU, a stand-in that obeys the same rules."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from helpers.course.on_the_gpu.operations import Call, record_calls


class Graph:
    """Captures `function(**inputs)`. `replay()` runs the same kernels again, on the same addresses."""

    def __init__(self, function: Callable[..., Tensor], inputs: dict[str, Tensor]) -> None:
        self.inputs = dict(inputs)
        self._action = partial(function, **inputs)  # This keeps alive the tensors whose addresses the graph holds.
        is_on_gpu = next(iter(inputs.values())).is_cuda
        self.replay, self.output = (_capture if is_on_gpu else _capture_on_cpu)(self._action)


def _capture(action: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()  # A first call may compile a kernel or set a library up, and neither can be captured.
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        output = action()
    return graph.replay, output


def _capture_on_cpu(action: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    calls, output = record_calls(action)
    return partial(_replay_on_cpu, calls), output


@torch.no_grad()
def _replay_on_cpu(calls: list[Call]) -> None:
    for call in calls:
        call.result.copy_(call.function(*call.args, **call.kwargs))
