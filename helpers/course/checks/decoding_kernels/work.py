"""The rule of tiles: read one tile at a time, never go back to a tile, and keep nothing that grows with the input."""

import inspect
import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import require, unwatched
from helpers.course.checking.compare import same
from helpers.course.traffic import Operations, Read, address

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Tiling:
    tensors: Sequence[Tensor]
    """The arguments that must be read by tiles. Row i of each belongs to the same tile."""
    rows: int
    """How many rows a tile has."""
    largest: int
    """The most numbers in a tensor that the answer may make. It is generous, and the same for any number of tiles."""
    needed: Sequence[int] | None = None
    """The tiles that may be read, if not all."""


class _Referee:
    """Stops an answer at the operation that breaks the rule."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.row_sizes = {address(tensor): tensor[0].numel() for tensor in tiling.tensors}
        self.visited: list[int] = []
        self.numbers: dict[int, Tensor] = {}

    def notice(self, reads: list[Read], written: list[Tensor]) -> None:
        tiles = {tile for read in reads for tile in self.tiles_of(read)}
        require(len(tiles) <= 1, "Your values are right, but that line reads several tiles in one operation.")
        for tile in tiles - set(self.visited[-1:]):
            require(tile not in self.visited, "Your values are right, but that line goes back to an earlier tile.")
            is_needed = self.tiling.needed is None or tile in self.tiling.needed
            require(is_needed, "Your values are right, but that line reads a block with none of the request's tokens.")
            self.visited.append(tile)
        sizes = [tensor.numel() for tensor in written if tensor.dtype != torch.int64]  # Indices are let off.
        is_small = max(sizes, default=0) <= self.tiling.largest
        require(is_small, "Your values are right, but that line makes a tensor that is far larger than a tile.")

    def tiles_of(self, read: Read) -> list[int]:
        view = read.tensor
        if address(view) not in self.row_sizes or id(view) in self.numbers:
            return []
        if view.ndim == 0:  # Python's `max` may keep one entry as the running maximum. Only its first use is a read.
            self.numbers[id(view)] = view
        entries = torch.arange(view.untyped_storage().nbytes() // view.element_size())
        entries = read.part(entries.as_strided(view.shape, view.stride(), view.storage_offset()))
        return (entries // (self.row_sizes[address(view)] * self.tiling.rows)).unique().tolist()


def by_tiles(reference: Callable[..., Any], tiling: Callable[..., Tiling]) -> Callable[..., Any]:
    """Make an exercise's `run`. An answer whose values are right is run once more, to see how it reads its inputs."""

    def run(answer: Callable[..., Any], *case: Any) -> Any:
        expected, result = reference(*case), answer(*case)
        if same(expected, result, TOLERANCE):
            with unwatched(), redirect_stdout(io.StringIO()), Operations(_Referee(tiling(*case)).notice):
                inspect.unwrap(answer)(*case)
        return result

    return run
