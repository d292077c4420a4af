"""Kernels in plain torch: programs that see memory only through masked loads and stores of one tile."""

from collections.abc import Callable

import torch
from torch import Tensor

from helpers.course.checking import Unmet, require, require_tensor


class Pointer:
    """A tensor as a program sees it: one long line of numbers, of which it loads or stores a tile at a time."""

    def __init__(self, tensor: Tensor, tile: int, name: str = "the tensor") -> None:
        self.moved = 0
        """How many numbers have been loaded or stored."""
        self._numbers, self._tile, self._name = tensor.detach().view(-1), tile, name

    def load(self, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the number at each offset, and 0 where the mask is false."""
        mask = self._checked(offsets, mask, "load")
        values = self._numbers.new_zeros(self._tile)
        values[mask] = self._numbers[offsets[mask]]
        return values

    def store(self, offsets: Tensor, values: Tensor, mask: Tensor | None = None) -> None:
        """Write each value at its offset, except where the mask is false."""
        mask = self._checked(offsets, mask, "store")
        require_tensor(values, [self._tile], "The tile of values to store")
        self._numbers[offsets[mask]] = values[mask].to(self._numbers.dtype)

    def _checked(self, offsets: Tensor, mask: Tensor | None, call: str) -> Tensor:
        require_tensor(offsets, [self._tile], f"A program works on whole tiles, so the tensor of offsets for a {call}")
        mask = torch.ones(self._tile, dtype=torch.bool) if mask is None else mask
        require_tensor(mask, [self._tile], f"The mask of a {call}")
        require(mask.dtype == torch.bool, f"The mask of a {call} should hold True or False, as a comparison gives.")
        last = len(self._numbers) - 1
        if outside := offsets[mask & ((offsets < 0) | (offsets > last))].tolist():
            harm = "read" if call == "load" else "overwrite"
            raise Unmet(
                f"This {call} reaches offset {outside[0]} of {self._name}, whose offsets are 0 to {last}. A GPU would "
                f"{harm} another tensor's numbers. Either the offsets are wrong, or the mask must switch that one off."
            )
        self.moved += int(mask.sum())
        return mask


def tile_for(width: int) -> int:
    """The smallest power of two that holds a row."""
    return 1 << (width - 1).bit_length()


def launch_norm(
    program: Callable[..., None], x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, int]:
    """Run `program` for each row of `x`. Return the sum, its norm, and how many numbers were loaded or stored."""
    rows, width = x.shape
    summed, out = torch.full_like(x, torch.nan), torch.full_like(x, torch.nan)
    tensors = {"x": x.clone(), "residual": residual.clone(), "weight": weight.clone(), "summed": summed, "out": out}
    pointers = [Pointer(tensor, tile_for(width), f"`{name}`") for name, tensor in tensors.items()]
    for row in range(rows):
        program(row, *pointers, width, eps, tile_for(width))
    return summed, out, sum(pointer.moved for pointer in pointers)
