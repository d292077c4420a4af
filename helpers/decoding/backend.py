"""What the engine needs from a model.

The caller owns a cache, and names each *sequence* in it with a number of the caller's choosing. Padding, masks,
positions and the layout in memory are the backend's business.

One cache is for one thread at a time. One backend serves any number of caches, from any number of threads.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor

from helpers.axes import Float


class KVCache(Protocol):
    """The keys and values of some sequences. It also knows the token ids that they were computed from."""

    def reuse_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        """Make `sequence` hold the longest start of `tokens` that is already computed, and return its length.

        That start comes from what the sequence holds now, or from a prefix that another sequence left behind. The
        last token is never reused, because the caller needs its logits. The caller then feeds the rest of `tokens`.
        """

    def fork(self, parent: int, child: int) -> int:
        """Start the new sequence `child` with as many of `parent`'s tokens as it can share, and return that number."""

    def num_reused(self, sequence: int) -> int:
        """Count the tokens from the latest `reuse_prefix` that `forward` really did not compute again."""

    def fits(self, lengths: Mapping[int, int]) -> bool:
        """Can these sequences, new or not, grow to these lengths side by side? One alone can always be fed."""

    def crop(self, sequence: int, length: int) -> int:
        """Keep at most `length` tokens of a sequence, and return how many are kept. The caller feeds the rest again.

        Cropping, like `reuse_prefix`, also undoes a `forward` that was interrupted.
        """

    def free(self, sequence: int, keep_prefix: bool = True) -> None:
        """End a sequence. Unless `keep_prefix` is False, any cache of the same backend may still reuse its tokens."""

    def count_blocks(self) -> tuple[int, int]:
        """The blocks in use and the evictable blocks, in all of the backend's caches. Any thread may ask."""


Cache = TypeVar("Cache", bound=KVCache)


class Backend(Protocol[Cache]):
    context_length: int
    """The most tokens that one sequence can hold."""
    short_context: int | None
    """Under LongRoPE, the length past which a sequence uses other frequencies for all its tokens. Otherwise None."""
    vocab_size: int
    end_ids: frozenset[int]
    """The tokens that the checkpoint's own configuration says end a reply."""
    block_size: int | None
    """The size of a paged cache's blocks. None means static batches, whose sequences start together, each with its
    whole prompt, and then advance by the same number of tokens."""
    prefix_tokens: int
    """How many tokens of ended sequences to keep for later requests. 0 keeps none."""

    def new_cache(self) -> Cache:
        """Make a cache that holds no sequences. Dropping the cache frees its sequences."""

    def forward(
        self, cache: Cache, feeds: Mapping[int, Sequence[int]], last: int = 1
    ) -> Float[Tensor, "sequence last vocab"]:
        """Append tokens to sequences. Return fp32 logits for the `last` positions of each, in the order of `feeds`."""

    def forget_prefixes(self) -> None:
        """Drop what ended sequences left behind, so that the next request computes its whole prompt."""

    def as_transformers(self) -> Any:
        """Return an object that transformers' own `generate()` can drive."""


DEFAULT_PREFIX_TOKENS = 8192
