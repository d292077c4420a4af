"""A stand-in for a CUDA device. Its tensors hold real values on the CPU, and it counts what a real one would do."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
READS = {"cpu", "tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class OnGpu(Tensor):
    """An op on one of these tensors returns another."""

    device, is_cpu, is_cuda = CUDA, False, True


class Pinned(Tensor):
    pass


class Generator(torch.Generator):
    device = CUDA

    def __new__(cls, device):
        return super().__new__(cls)


class Transfers(TorchFunctionMode):
    """Counts copies to the device, and waits. A copy that is not queued from pinned memory is also a wait."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "pin_memory":
            return args[0].as_subclass(Pinned)
        if kwargs.get("device") == CUDA:
            if name in ("tensor", "as_tensor"):
                self.counts.update(["copies", "waits"])
            return func(*args, **kwargs | {"device": "cpu"}).as_subclass(OnGpu)
        if name == "to" and not isinstance(args[1], torch.dtype) and getattr(args[1], "device", args[1]) == CUDA:
            if not isinstance(args[0], OnGpu):
                is_queued = isinstance(args[0], Pinned) and kwargs.get("non_blocking")
                self.counts.update(["copies"] if is_queued else ["copies", "waits"])
            return args[0].as_subclass(OnGpu)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(isinstance(tensor, OnGpu) for tensor in tensors):
            assert all(isinstance(tensor, OnGpu) for tensor in tensors), f"{name} mixes devices"
            if name in READS or (name == "__getitem__" and index_waits(args[1])):
                self.counts["waits"] += 1
            if name in ("new_tensor", "__setitem__"):
                self.counts.update(["copies", "waits"])
        result = func(*args, **kwargs)
        return result.as_subclass(Tensor) if name == "cpu" else result


def index_waits(index):
    """torch copies a list to the device, and reads a mask or a single number back from it."""
    parts = index if isinstance(index, tuple) else [index]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    return any(isinstance(part, list) for part in parts) or any(t.dtype == torch.bool or not t.dim() for t in tensors)


class Launches(TorchDispatchMode):
    """Counts every op that is not a view. Drawing a request's noise is counted apart."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.counts["noise" if func.overloadpacket is torch.ops.aten.rand else "launches"] += 1
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs or {})


@contextmanager
def stand_in_gpu():
    """Yield the counts of copies, waits, launches and noise. `tensor.as_subclass(OnGpu)` is on the device."""
    counts = Counter()
    with mock.patch("torch.Generator", Generator), Launches(counts), Transfers(counts):
        yield counts
