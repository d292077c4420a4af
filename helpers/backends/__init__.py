"""What the decoding loop needs from a model.

The caller owns the cache, and names its sequences by *row*, a number of its own choosing.
Padding, masks, positions and memory layout are the backend's business.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from helpers.axes import Float


class Backend(Protocol):
    context_length: int
    """The most tokens that one row can hold."""
    vocab_size: int
    block_size: int | None
    """Rows share tokens in multiples of this, or not at all if it is None."""
    end_ids: frozenset[int]
    """The tokens that the checkpoint's own configuration says end a reply."""

    def new_cache(self) -> Any:
        """Make an empty cache. Caches are independent of each other."""

    def fits(self, cache: Any, lengths: Mapping[int, int]) -> bool:
        """Can the next `forward` bring these rows, new or not, to these lengths?"""

    def share(self, cache: Any, row: int, source: int, length: int) -> int:
        """Start a new row on at most `length` tokens of `source`, with no copy, and return how many it now holds."""

    def forward(self, cache: Any, feeds: Mapping[int, Sequence[int]], last: int = 1) -> Float[Tensor, "row last vocab"]:
        """Append tokens to rows, and return fp32 logits for the `last` positions of each, in the order of `feeds`."""

    def crop(self, cache: Any, row: int, length: int) -> int:
        """Keep at most `length` tokens of a row, and return how many are kept: the caller feeds the rest again.

        A row that the cache doesn't hold keeps 0. Cropping also undoes a `forward` that was interrupted.
        """

    def free(self, cache: Any, row: int) -> None:
        """Forget a row."""

    def as_transformers(self) -> Any:
        """Return an object that transformers' own `generate()` can drive."""
