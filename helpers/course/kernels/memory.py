"""The memory that an interpreted kernel sees. Its addresses are made up, so no pointer can reach the real process."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from helpers.course.notice import Notice

SPACING = 2**44  # Bytes between two tensors. A stray pointer is still nearest to the tensor that it came from.
OUT_OF_BOUNDS = (
    "Program {program} {verb} element {offset} of `{pointer}`, whose elements are 0 to {last}. A GPU would {harm}, "
    "with no error message. Either the offsets are wrong, or this `tl.{call}` needs a `mask=` that is false for the "
    "offsets beyond the data."
)


class Fault(Notice):
    """A mistake that any kernel can make."""

    def __init__(self, name: str, explanation: str) -> None:
        super().__init__(f"Mistake: {name}.\n{explanation}")
        self.name = name


@dataclass(frozen=True)
class Access:
    """One `tl.load` or `tl.store`, without the offsets that its mask switched off."""

    program: tuple[int, ...]
    is_store: bool
    pointer: str
    offsets: list[int]
    nbytes: int


class Memory:
    def __init__(self, tensors: Mapping[str, Tensor], outputs: Collection[str] | None) -> None:
        """With `outputs`, the kernel must fill those tensors, and may write to no other."""
        self.program: tuple[int, ...] = ()
        self.accesses: list[Access] = []
        self._tensors, self._outputs = dict(tensors), outputs

    def address(self, pointer: str) -> int:
        return SPACING * (1 + list(self._tensors).index(pointer))

    def load(self, addresses: Any, dtype: Any) -> Any:
        elements, offsets = self._find(addresses, dtype, is_store=False)
        return elements[offsets]

    def store(self, addresses: Any, values: Any) -> None:
        elements, offsets = self._find(addresses, values.dtype, is_store=True)
        elements[offsets] = values

    def require_outputs(self) -> None:
        for pointer in self._outputs or ():
            stores = [access for access in self.accesses if access.is_store and access.pointer == pointer]
            size = self._tensors[pointer].numel()
            missed = set(range(size)).difference(*(access.offsets for access in stores))
            if not stores:
                cure = "A kernel returns nothing: it hands over each result with `tl.store`."
                raise Fault("output not written", f"No program wrote to `{pointer}`. {cure}")
            if missed:
                raise Fault(
                    "output not written",
                    f"No program wrote {len(missed)} of the {size} elements of `{pointer}`, first element "
                    f"{min(missed)}. They keep whatever that memory held before. Every program runs the same code, so "
                    "the offsets of a store must depend on `tl.program_id`, and its mask must let the data through.",
                )

    def _find(self, addresses: Any, dtype: Any, is_store: bool) -> tuple[Any, Any]:
        """Return the elements of the tensor that the addresses point into, and the offset of each address."""
        addresses = addresses.astype(numpy.int64)
        nearest = round(int(addresses[0]) / SPACING) - 1
        pointer = list(self._tensors)[min(max(nearest, 0), len(self._tensors) - 1)]
        elements = _bytes_of(self._tensors[pointer]).view(dtype)
        offsets = (addresses - self.address(pointer)) // elements.itemsize

        outside = offsets[(offsets < 0) | (offsets >= len(elements))]
        if len(outside):
            program = self.program[0] if len(self.program) == 1 else self.program
            facts = {"program": program, "offset": outside[0], "pointer": pointer, "last": len(elements) - 1}
            if is_store:
                words = {"verb": "wrote", "harm": "overwrite another tensor", "call": "store"}
                raise Fault("write out of bounds", OUT_OF_BOUNDS.format(**facts, **words))
            words = {"verb": "read", "harm": "read another tensor's numbers", "call": "load"}
            raise Fault("read out of bounds", OUT_OF_BOUNDS.format(**facts, **words))
        if is_store and self._outputs is not None and pointer not in self._outputs:
            outputs = " and ".join(f"`{name}`" for name in self._outputs)
            raise Fault("input overwritten", f"The caller goes on using `{pointer}`. Write only to {outputs}.")
        self.accesses.append(
            Access(self.program, is_store, pointer, offsets.tolist(), len(offsets) * elements.itemsize)
        )
        return elements, offsets


def _bytes_of(tensor: Tensor) -> Any:
    """A view of the memory from a tensor's first element to its last, whatever its strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1]).view(torch.uint8).numpy()
