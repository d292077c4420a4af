"""CUDA graphs on a CPU. As a real graph does, a replay repeats each op on the memory that it was recorded with.

No Python of the step runs again, so a number or a tensor that the host made during the recording stays as it was.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

WAITS = ("item", "is_nonzero", "nonzero", "equal", "lift_fresh")  # The last is torch.tensor(...), which is a copy.


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions, self.memory_pool = [], None

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.overloadpacket.__name__ in WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        call = partial(op, *arguments, **options or {})
        result = call()
        if "empty" not in op.__name__:
            self.actions.append(partial(repeat, call, result))
        return result

    def replay(self):
        for action in self.actions:
            action()

    def pool(self):
        return self.memory_pool


class FakeStream:
    def wait_stream(self, other):
        assert isinstance(other, FakeStream)


def repeat(call, recorded):
    for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def recording_kernels(graph):
    if not find_spec("triton"):
        return nullcontext()
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def record(*arguments, **options):
        graph.actions.append(partial(launch, *arguments, **options))
        with _disable_current_modes():
            launch(*arguments, **options)

    return mock.patch.object(GridExecutor, "__call__", record)


@contextmanager
def capture(graph, pool, stream, *, capture_error_mode):
    graph.memory_pool = pool or object()
    with recording_kernels(graph), graph:
        yield


def fake_graphs():
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=FakeGraph,
        graph=capture,
        Stream=FakeStream,
        current_stream=FakeStream,
        stream=nullcontext,
    )
