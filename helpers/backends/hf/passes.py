"""Which sequences share a forward pass, and where a long feed is cut into chunks. There are no tensors here."""

from collections.abc import Sequence
from typing import NamedTuple

from helpers.backends.hf.traits import Traits

MAX_PASS_TOKENS = 1024
"""The attention mask has a value for each new token and each key, so a bound on the new tokens keeps it linear."""
MAX_PADDING = 64
"""The most columns that a sequence wastes in order to share a pass."""
CHECKPOINT_MARGIN = 16
"""States are saved this many tokens before a prompt ends, because the next prompt often differs in its last few."""


class Feed(NamedTuple):
    sequence: int
    tokens: list[int]
    """All the tokens of the sequence, old and new."""
    num_cached: int

    @property
    def num_new(self) -> int:
        return len(self.tokens) - self.num_cached


def group_feeds(feeds: Sequence[Feed], traits: Traits) -> list[list[Feed]]:
    """Sort feeds into groups that can run as one batch. A decode step usually makes a single group."""
    groups: list[list[Feed]] = []
    for feed in sorted(feeds, key=lambda feed: -feed.num_new):
        group = next((group for group in groups if _can_join(group, feed, traits)), None)
        if group is None:
            groups.append([feed])
        else:
            group.append(feed)
    return groups


def _can_join(group: list[Feed], feed: Feed, traits: Traits) -> bool:
    widest = group[0]
    is_full = widest.num_new > 1 and widest.num_new * (len(group) + 1) > MAX_PASS_TOKENS
    if is_full or traits.has_own_cache:
        return False
    if len(feed.tokens) == len(widest.tokens) and feed.num_new == widest.num_new:
        return True  # The two need no padding.
    if traits.is_long(len(feed.tokens)) != traits.is_long(len(widest.tokens)):
        return False  # The longest sequence would choose the frequencies for all.
    if max(len(feed.tokens), len(widest.tokens)) > traits.max_padded_length:
        return False
    if traits.has_states:  # Padding in the input would enter the states. So prefill apart, and decode together.
        return widest.num_new == 1 and widest.num_cached > 0 and feed.num_cached > 0
    return widest.num_new - feed.num_new <= MAX_PADDING


def chunk_ends(start: int, end: int, traits: Traits, settled: int | None) -> list[int]:
    """Cut the columns from `start` to `end` into passes, and return the column at which each pass ends.

    If the states are to be saved before the last pass, `settled` is the column after which the caller may crop.
    """
    if not traits.takes_chunks:
        return [end]
    # LongRoPE chooses its frequencies by the last position of a pass, so every pass must end on the same side.
    earliest = traits.short_context + 1 if traits.short_context and traits.is_long(end) else 0
    tail = [end]
    if settled is not None and settled - CHECKPOINT_MARGIN >= max(start + CHECKPOINT_MARGIN, earliest):
        tail = [settled - CHECKPOINT_MARGIN, end]
    return [*range(max(start + MAX_PASS_TOKENS, earliest), tail[0], MAX_PASS_TOKENS), *tail]
