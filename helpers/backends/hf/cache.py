"""The sequences of one caller: their tokens, and the batch that holds each one's keys and values.

Cropping and reusing only change the tokens. The next forward pass makes the tensors match, and computes again
whatever it can't take over.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from helpers.backends.hf import layers
from helpers.backends.hf.batch import Batch, Source, copy_rows
from helpers.backends.hf.fingerprint import Fingerprint
from helpers.backends.hf.passes import Feed
from helpers.backends.hf.prefixes import PrefixStore
from helpers.backends.hf.traits import Traits
from helpers.decoding.prefix import reusable_prefix


@dataclass(eq=False)
class CachedSequence:
    tokens: list[int] = field(default_factory=list)
    batch: Batch | None = None
    """The batch that has computed at least `tokens`, if there is one."""
    row: int = 0
    is_starting: bool = True
    """Whether the next feed is a prompt. The backend then checks that the model has not changed."""
    num_reused: int = 0
    prompt_length: int = 0
    settings: list[Any] | None = None
    """The model's settings when the prompt was computed."""
    fingerprint: Fingerprint | None = None
    """The model's fingerprint when the prompt was computed. Without one, the prompt is not kept as a prefix."""


class PaddedCache:
    def __init__(self, traits: Traits, prefixes: PrefixStore) -> None:
        self.traits = traits
        self.prefixes = prefixes
        self.sequences: dict[int, CachedSequence] = {}

    def reuse_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        held = self.sequences.get(sequence, CachedSequence())
        length = reusable_prefix(held.tokens, tokens)
        if length:
            self.crop(sequence, length)
            held.is_starting = True
        else:
            held = self.sequences[sequence] = CachedSequence()
            # A sequence that arrives after the batch has started has to wait, so don't search for it on every step.
            prefix, length = self.prefixes.find(list(tokens)) if self.fits({sequence: len(tokens)}) else (None, 0)
            if prefix is not None:
                held.tokens, held.batch, held.fingerprint = prefix.tokens[:length], prefix.batch, prefix.fingerprint
        held.num_reused = length
        return length

    def fork(self, parent: int, child: int) -> int:
        """The child points at the parent's row, and `line_up` copies that row before either sequence writes to it."""
        held = self.sequences[parent]
        batch = None if self.traits.has_own_cache else held.batch  # A model's own kind of cache can't be copied.
        self.sequences[child] = replace(held, tokens=list(held.tokens), batch=batch, fingerprint=None)
        return len(held.tokens)

    def num_reused(self, sequence: int) -> int:
        return self.sequences[sequence].num_reused if sequence in self.sequences else 0

    def fits(self, lengths: Mapping[int, int]) -> bool:
        started = {sequence for sequence, held in self.sequences.items() if not held.is_starting}
        return not started or lengths.keys() <= started

    def crop(self, sequence: int, length: int) -> int:
        held = self.sequences.get(sequence, CachedSequence())
        del held.tokens[length:]
        held.prompt_length = min(held.prompt_length, length)
        return len(held.tokens)

    def free(self, sequence: int, keep_prefix: bool = True) -> None:
        """Only the prompt is kept. The model is not checked between the tokens of a reply, and may have changed."""
        held = self.sequences.pop(sequence, CachedSequence())
        if keep_prefix and held.fingerprint and held.batch and not held.batch.is_dirty:
            with suppress(torch.OutOfMemoryError):
                self.prefixes.keep(held.tokens[: held.prompt_length], held.batch, held.row, held.fingerprint)

    def count_blocks(self) -> tuple[int, int]:
        return 0, 0

    @property
    def tensors(self) -> Any:
        """transformers' cache object for the first sequence's batch."""
        return next(held.batch.tensors for held in self.sequences.values() if held.batch)

    def nbytes(self) -> int:
        """The memory that the keys, values and states really occupy, spare capacity included."""
        return sum(batch.nbytes() for batch in {held.batch for held in self.sequences.values()} if batch)

    def plan_feed(self, sequence: int, new_tokens: Sequence[int]) -> Feed:
        """Work out how many of the sequence's tokens the next pass can really skip."""
        held = self.sequences[sequence]
        tokens = [*held.tokens, *new_tokens]
        num_cached = 0
        if held.batch and held.batch.is_long == self.traits.is_long(len(tokens)):
            num_cached = held.batch.usable_length(held.row, len(held.tokens))
        if len(tokens) - num_cached > 1 and not self.traits.takes_chunks:
            num_cached = 0
        return Feed(sequence, tokens, num_cached)

    def line_up(self, feeds: Sequence[Feed]) -> Batch:
        """Return a batch with a row for each feed, which lacks only as many columns as the widest feed has tokens."""
        num_new = max(feed.num_new for feed in feeds)
        width = max(len(feed.tokens) for feed in feeds)
        padding = [width - len(feed.tokens) for feed in feeds]
        members = [self.sequences[feed.sequence] for feed in feeds]

        batch = members[0].batch
        is_unchanged = all(held.batch is batch and held.row == row for row, held in enumerate(members))
        num_holders = sum(held.batch is batch for held in self.sequences.values())
        is_shared = num_holders > len(members) or (batch and batch.is_prefix)  # With a fork, or with later requests.
        if batch and is_unchanged and not is_shared and batch.padding == padding and width > num_new:
            batch.rewind(width - num_new)
            return batch

        sources = []
        for held, feed in zip(members, feeds, strict=True):
            length = len(feed.tokens) - num_new
            sources.append(Source(held.batch, held.row, length) if held.batch and length > 0 else None)
            held.batch = None
        in_use = {held.batch for held in self.sequences.values()}
        spent = {source.batch for source in sources if source and not source.batch.is_prefix} - in_use
        batch = Batch(self.traits, layers.new_transformers_cache(self.traits), padding, self.traits.is_long(width))
        copy_rows(batch, sources, spent)
        return batch

    def record(self, feeds: Sequence[Feed], batch: Batch, num_new: int) -> None:
        """Note that `batch` now holds the feeds, after passes over the last `num_new` tokens of each."""
        for row, feed in enumerate(feeds):
            held = self.sequences[feed.sequence]
            held.batch, held.row, held.tokens = batch, row, feed.tokens
            num_skipped = max(len(feed.tokens) - num_new, 0)
            if held.is_starting:
                held.num_reused, held.is_starting = num_skipped, False
            elif num_skipped < held.prompt_length:
                held.fingerprint = None  # The prompt was computed again, and the model was not checked.
