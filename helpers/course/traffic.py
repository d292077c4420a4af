"""What each call of torch reads and writes, and the bytes that this adds up to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_LOOKUPS = {"__getitem__", "index_select", "gather", "take", "take_along_dim"}
_TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__"}


@dataclass(frozen=True)
class Read:
    tensor: Tensor
    part: Callable[[Tensor], Tensor] = lambda whole: whole
    """Picks the entries that were read, from any tensor of the same shape."""


class Operations(TorchFunctionMode):
    """Tells `notice` what each call of torch has read and written. A call that only makes a view is left out."""

    def __init__(self, notice: Callable[[list[Read], list[Tensor]], None]) -> None:
        super().__init__()
        self.notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        inputs = tensors_in([args, kwargs])
        given = {address(tensor) for tensor in inputs}
        written = [tensor for tensor in tensors_in(result) if address(tensor) not in given]
        if name == "__setitem__":
            written, inputs = [args[0][args[1]]], inputs[1:]
        elif name.endswith("_") and not name.endswith("__"):  # It works in place.
            written = inputs[:1]

        reads = [Read(tensor) for tensor in inputs]
        if name in _LOOKUPS and args:
            reads[0] = Read(args[0], lambda whole: func(whole, *args[1:], **kwargs))
        elif name.startswith("new_") or name.endswith("_like"):  # It takes only a shape or a dtype.
            reads = []
        elif name == "to" or name.endswith("_as"):  # Its second tensor gives only a shape or a dtype.
            reads = reads[:1]
        if written or name in _TO_PYTHON:
            self.notice(reads, written)
        return result


def address(tensor: Tensor) -> int:
    """A tensor and all of its views have the same address."""
    return tensor.untyped_storage().data_ptr()


def tensors_in(value: Any) -> list[Tensor]:
    """Find the tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def bytes_moved(function: Callable[..., Any], *arguments: Any, on_chip: int = 0) -> int:
    """Call `function`, and add up the bytes that its calls of torch read and write.

    `on_chip` makes the count a model of a fused kernel. A tensor that `function` makes for its own use then costs
    nothing if it has at most that many bytes.
    """
    kept: dict[int, Tensor] = {}  # Holding each tensor keeps its address from being used again.
    counts: list[int] = []

    def count(reads: list[Read], written: list[Tensor]) -> None:
        made = [tensor for tensor in written if tensor.untyped_storage().nbytes() <= on_chip]
        kept.update({address(tensor): tensor for tensor in made})
        counts.extend(read.part(read.tensor).nbytes for read in reads if address(read.tensor) not in kept)
        counts.extend(tensor.nbytes for tensor in written if address(tensor) not in kept)

    with torch.no_grad(), Operations(count):
        result = function(*arguments)
    return sum(counts) + sum(tensor.nbytes for tensor in tensors_in(result) if address(tensor) in kept)
