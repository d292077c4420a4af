"""A model and the cache of one sequence, with the two moves that speculative decoding needs."""

from jaxtyping import Float
from torch import Tensor

from helpers.decoding.backend import Backend
from helpers.errors import UsageError


class CachedModel:
    """Starts with an empty cache of its own, so make one for each reply. The weights are the backend's."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._cache = backend, backend.new_cache()
        self.ids: list[int] = []
        """The ids that the cache holds."""
        self.fed: list[list[int]] = []
        """The ids of each forward pass so far."""

    def feed(self, ids: list[int], last: int = 1) -> Float[Tensor, "last vocab"]:
        """Add `ids` to the cache in one forward pass, and return the logits after each of the `last` of them."""
        if not 1 <= last <= len(ids):
            raise UsageError(f"feed got {len(ids)} ids and last={last}; make last at least 1, and at most that many.")
        ids = [int(token) for token in ids]
        logits = self._backend.forward(self._cache, {0: ids}, last)[0]
        self.ids = self.ids + ids
        self.fed.append(ids)
        return logits.clone()  # A backend's own tensor is made in inference mode, and can't be changed in place.

    def crop(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if length < 0:
            raise UsageError(f"crop got {length}; pass the number of tokens to keep, and not the number to remove.")
        self.ids = self.ids[: self._cache.crop(0, length)]
