"""The tensor operations that a function really runs, and the bytes that they read and write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.course.traffic import address, tensors_in


class Operation(NamedTuple):
    """One tensor operation. Each tensor is given by its name."""

    name: str
    inputs: list[str]
    output: str


@dataclass(frozen=True)
class Call:
    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {address(tensor) for tensor in tensors_in(args)}
        is_view = not function._schema.is_mutable and all(address(tensor) in given for tensor in tensors_in(result))
        if not is_view:
            self.calls.append(Call(function, args, kwargs or {}, result))
        return result


def record_calls(action: Callable[[], Any]) -> tuple[list[Call], Any]:
    """Run `action`, and return its calls and its result. A view, such as a reshape, does no work and is left out."""
    with _Recorder() as recorder:
        result = action()
    return recorder.calls, result


def operations_of(action: Callable[[], Any]) -> tuple[list[Operation], dict[str, int]]:
    """Run `action`, and return its operations, and the size in bytes of each tensor that they name."""
    operations, sizes, names = [], {}, dict[tuple[int, ...], str]()

    def named(tensor: Tensor, nbytes: int | None = None) -> str:
        nbytes = nbytes or min(tensor.nbytes, tensor.untyped_storage().nbytes())  # An expanded tensor repeats itself.
        name = names.setdefault((tensor.data_ptr(), nbytes), f"t{len(names)}")
        sizes[name] = nbytes
        return name

    for call in record_calls(action)[0]:  # The calls keep every tensor alive, so no two tensors share an address.
        name, inputs = call.function.overloadpacket.__name__, tensors_in([call.args, call.kwargs])
        if name in ("embedding", "index_select"):  # These read only the rows that they pick.
            operation = Operation(name, [named(inputs[0], call.result.nbytes), named(inputs[1])], named(call.result))
        elif name == "index_copy_":  # This writes only the rows that it is given.
            operation = Operation(name, [*map(named, inputs[1:])], named(call.result, inputs[2].nbytes))
        else:
            operation = Operation(name, [*map(named, inputs)], named(call.result))
        operations.append(operation)
    return operations, sizes


def kernel_bytes(operations: list[Operation], sizes: dict[str, int], needed: set[str]) -> int:
    """The bytes that one kernel reads and writes, if it does all the operations and later code uses `needed`."""
    made = {operation.output for operation in operations}
    used = {name for operation in operations for name in operation.inputs}
    return sum(sizes[name] for name in (used - made) | (made & needed))


def needed_after(groups: Sequence[Sequence[Operation]]) -> list[set[str]]:
    """For each group, its tensors that must reach memory: those that a later group reads, and its last result."""
    last_reader = {name: index for index, group in enumerate(groups) for one in group for name in one.inputs}
    return [
        {one.output for one in group if last_reader.get(one.output) != index} | {group[-1].output}
        for index, group in enumerate(groups)
    ]
