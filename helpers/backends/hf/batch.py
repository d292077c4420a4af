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
    runs = []  # Neighbouring rows that come from the same columns of one batch are copied together.
    offset = 0
    for place, run in groupby(sources, lambda source: source and (source.batch, source.end)):
        members = list(run)
        if place:
            batch, end = place
            runs.append((batch, [source.row for source in members if source], end, offset))
        offset += len(members)
    if not runs:
        return

    for batch, _, end, _ in runs:
        if batch.traits.has_states:
            batch.rewind(end)
    width = max(source.length for source in sources if source)
    stacked = []
    for index in range(len(runs[0][0].tensors.layers)):
        parts = [layers.Rows(batch.tensors.layers[index], rows, end, offset) for batch, rows, end, offset in runs]
        stacked.append(layers.stack(parts, len(sources), width))
        for batch in spent:
            batch.tensors.layers[index] = None
    target.tensors.layers, target.width = stacked, width
