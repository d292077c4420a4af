"""What the model has computed for some sequences, as one rectangle that is padded on the left."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from helpers.backends.hf import layers
from helpers.backends.hf.traits import Traits


@dataclass(eq=False)
class Batch:
    traits: Traits
    tensors: Any
    """The cache object that transformers reads and writes."""
    padding: list[int]
    """For each row, the number of columns before its first token."""
    is_long: bool
    """Whether the keys were computed with LongRoPE's frequencies for long sequences."""
    width: int = 0
    """The number of columns that every layer has computed."""
    is_dirty: bool = False
    """True during a forward pass, and after a pass that was interrupted: some layers are then ahead of `width`."""
    is_prefix: bool = False
    """True if the batch is a kept prefix, which many sequences copy and none may change."""
    checkpoint_width: int = 0
    checkpoint: dict[int, Any] = field(default_factory=dict)
    """The layers with states, by index, as they were at `checkpoint_width`. Only a batch of one row has these."""

    def usable_length(self, row: int, length: int) -> int:
        """Return how many of the row's first `length` tokens need not be computed again."""
        computed = max(self.width - self.padding[row], 0)
        if not self.traits.has_states:
            return min(length, computed)
        if length == computed and not self.is_dirty:
            return length
        return self.checkpoint_width if self.checkpoint_width <= length else 0

    def save_checkpoint(self) -> None:
        """Remember the states, which can't be cropped, so that `rewind` can return to this width."""
        indexed = enumerate(self.tensors.layers)
        checkpoint = {index: layers.snapshot(layer) for index, layer in indexed if layers.has_state(layer)}
        self.checkpoint, self.checkpoint_width = checkpoint, self.width

    def rewind(self, width: int) -> None:
        """Return to an earlier width. If the model has states, that must be the width of the checkpoint."""
        if width == self.width and not self.is_dirty:
            return
        self.is_dirty = True
        for index, saved in self.checkpoint.items():
            self.tensors.layers[index] = layers.snapshot(saved)
        for layer in self.tensors.layers:
            layers.crop(layer, width)
        self.width, self.is_dirty = width, False

    def needs_mask(self) -> bool:
        """Models with states never get padding in their input, so they need a mask only to hide padded keys."""
        if not self.traits.has_states:
            return True
        return any(self.padding) and any(map(layers.has_keys, self.tensors.layers))

    def nbytes(self) -> int:
        every_layer = [*getattr(self.tensors, "layers", ()), *self.checkpoint.values()]
        storages = [tensor.untyped_storage() for layer in every_layer for tensor in layers.tensors(layer)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Source(NamedTuple):
    """The first `length` tokens of one row of a batch."""

    batch: Batch
    row: int
    length: int

    @property
    def end(self) -> int:
        """The column after those tokens."""
        return self.batch.padding[self.row] + self.length


def copy_rows(target: Batch, sources: Sequence[Source | None], spent: Collection[Batch] = ()) -> None:
    """Fill an empty batch, a source for each row. A row with no source gets only padding.

    The `spent` batches are emptied a layer at a time, so that the memory never holds two copies of a whole batch.
    """
    parts = []  # Neighbouring rows that come from the same columns of one batch are copied together.
    for _, neighbours in groupby(enumerate(sources), lambda item: _place(item[1])):
        run = list(neighbours)
        offset, first = run[0]
        if first is not None:
            rows = [source.row for _, source in run if source is not None]
            parts.append((first.batch, layers.Rows(rows, first.end, offset)))
    if not parts:
        return

    if target.traits.has_states:
        for batch, part in parts:
            batch.rewind(part.end)
    width = max(source.length for source in sources if source is not None)
    stacked = []
    for index in range(len(parts[0][0].tensors.layers)):
        layer_parts = [(batch.tensors.layers[index], part) for batch, part in parts]
        stacked.append(layers.stack(layer_parts, len(sources), width))
        for batch in spent:
            batch.tensors.layers[index] = None
    target.tensors.layers, target.width = stacked, width


def _place(source: Source | None) -> tuple[Batch, int] | None:
    return None if source is None else (source.batch, source.end)
