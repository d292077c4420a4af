"""A second device that computes on the CPU, and that refuses to mix its tensors with the CPU's as CUDA would.

Meta tensors can't do this job: `generate` and bitsandbytes need values.
"""

from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cpu:0")  # A real tensor's device has no index.
MAY_MIX = {"copy_", "to", "__getitem__", "__set__", "_has_compatible_shallow_copy_type"}


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.memory = WeakSet()
        self.linear_calls = 0
        self.is_paused = False

    @contextmanager
    def paused(self):
        """Turn off only this mode. transformers needs torch's meta device mode to initialize RoPE's frequencies."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def hold(self, tree):
        self.memory.update(leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))

    def holds(self, tensor):
        return tensor.untyped_storage() in self.memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if self.is_paused:
            return result
        leaves = tree_leaves([args, kwargs])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [torch.device("cpu")] if function is Tensor.cpu else [x for x in leaves if type(x) is torch.device]
        on_gpu = any(map(self.holds, tensors))

        if function == Tensor.device.__get__:
            return GPU if on_gpu else result
        if on_gpu and function.__name__ not in MAY_MIX:
            strays = [tensor for tensor in tensors if tensor.ndim and not self.holds(tensor)]
            assert not strays, f"{function.__name__} mixes devices"
        self.linear_calls += on_gpu and function.__name__ in ("linear", "addmm")
        if devices and isinstance(result, Tensor) and (devices[0] == GPU) != on_gpu:
            result, on_gpu = result.clone(), not on_gpu
        if on_gpu and function.__name__ != "copy_":
            self.hold(result)
        return result
