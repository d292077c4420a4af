"""The prompts of ended sequences, kept for later requests that start the same way."""

from threading import Lock
from typing import Any, NamedTuple

from helpers.backends.hf import layers
from helpers.backends.hf.batch import Batch, Source, copy_rows
from helpers.backends.hf.fingerprint import Fingerprint
from helpers.backends.hf.traits import Traits
from helpers.decoding.prefix import reusable_prefix

MIN_PREFIX = 64
"""A shorter prefix would save less time than it takes to check that the weights have not changed."""
MAX_PREFIXES_WITH_STATES = 4
"""One sequence's states can take as much memory as the keys and values of thousands of tokens."""


class Prefix(NamedTuple):
    tokens: list[int]
    batch: Batch
    fingerprint: Fingerprint


class PrefixStore:
    """All the caches of one backend share one store, from any thread."""

    def __init__(self, traits: Traits, max_tokens: int) -> None:
        self.traits = traits
        self.max_tokens = max_tokens
        self._prefixes: list[Prefix] = []  # The least recently used is first.
        self._fingerprint: Fingerprint | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model starts with an empty store."""
        return PrefixStore, (self.traits, self.max_tokens)

    def find(self, tokens: list[int]) -> tuple[Prefix | None, int]:
        """Return the prefix that saves the most of `tokens`, and how many tokens it saves."""
        with self._lock:
            best, saved = None, 0
            for prefix in self._prefixes:
                length = prefix.batch.usable_length(0, reusable_prefix(prefix.tokens, tokens))
                if length >= max(saved, MIN_PREFIX) and prefix.batch.is_long == self.traits.is_long(len(tokens)):
                    best, saved = prefix, length
            if best is not None:
                self._mark_used(best)
            return best, saved

    def keep(self, tokens: list[int], batch: Batch, row: int, fingerprint: Fingerprint) -> None:
        """Copy the start of a row, which was computed from `tokens` by the model with this fingerprint."""
        length = batch.usable_length(row, min(len(tokens), self.max_tokens))
        with self._lock:
            if length < MIN_PREFIX or fingerprint is not self._fingerprint:
                return
            prefix = Prefix(tokens[:length], Batch(self.traits, None, [0], batch.is_long, is_prefix=True), fingerprint)
            for other in self._prefixes:
                if self._covers(other, prefix):
                    self._mark_used(other)
                    return
            self._prefixes = [other for other in self._prefixes if not self._covers(prefix, other)]
            self._evict(self.max_tokens - length)
            prefix.batch.tensors = layers.new_transformers_cache(self.traits)
            copy_rows(prefix.batch, [Source(batch, row, length)])
            self._prefixes.append(prefix)
            if self.traits.has_states:
                del self._prefixes[:-MAX_PREFIXES_WITH_STATES]

    def update(self, fingerprint: Fingerprint | None) -> Fingerprint | None:
        """Drop every prefix if the model has changed. Return the one object that stands for the model as it is now."""
        with self._lock:
            if not (fingerprint and self._fingerprint and fingerprint.matches(self._fingerprint)):
                self._prefixes, self._fingerprint = [], fingerprint
            return self._fingerprint

    def resize(self, max_tokens: int) -> None:
        with self._lock:
            self.max_tokens = max_tokens
            self._evict(max_tokens)

    def _covers(self, longer: Prefix, shorter: Prefix) -> bool:
        """Does `longer` serve every request that `shorter` serves? A state serves only its own length."""
        start = longer.tokens if self.traits.has_states else longer.tokens[: len(shorter.tokens)]
        return start == shorter.tokens and longer.batch.is_long == shorter.batch.is_long

    def _mark_used(self, prefix: Prefix) -> None:
        self._prefixes.sort(key=lambda other: other is prefix)

    def _evict(self, max_tokens: int) -> None:
        while sum(len(prefix.tokens) for prefix in self._prefixes) > max_tokens:
            del self._prefixes[0]
