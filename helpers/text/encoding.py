"""Text to token ids, from any thread, without changing the tokenizer."""

from typing import Any
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer

PIECE_LENGTH = 2**16
"""A long text is measured this many characters at a time, since encoding takes over 100 bytes for each character."""
TOKENS_PER_CUT = 8
"""Cutting a text can split a word, which adds a few tokens."""
BOUNDARY = "\0"
"""A character that tokenizers almost never join to the text after it."""

_COPIES: WeakKeyDictionary[Any, tuple[object, dict[bool, Tokenizer]]] = WeakKeyDictionary()
"""For each tokenizer: its settings when it was copied, and its copies by their `split_special_tokens`."""


class Encoder:
    """Encodes as `tokenizer.encode` does, but on private copies of the Rust tokenizer.

    `tokenizer.encode` first writes its options (special tokens, truncation, padding) into the Rust tokenizer that
    every caller shares. One thread can therefore encode with another thread's options.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.added_tokens: dict[int, Any] = tokenizer.added_tokens_decoder
        is_rust = hasattr(tokenizer, "backend_tokenizer")
        self._copies = _private_copies(tokenizer, self.added_tokens) if is_rust else None

    def encode(self, text: str, *, split_special_tokens: bool = False, add_special_tokens: bool = False) -> list[int]:
        """With `split_special_tokens`, a special token in `text` is spelt out in ordinary tokens."""
        if self._copies is None:  # A tokenizer written in Python keeps no options between calls.
            return self._tokenizer.encode(
                text, add_special_tokens=add_special_tokens, split_special_tokens=split_special_tokens, verbose=False
            )
        copy = self._copies[split_special_tokens]
        return copy.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids  # A batch releases the GIL.

    def encode_inside(self, text: str) -> list[int]:
        """Encode text that follows other tokens, without the space that SentencePiece puts at a text's start."""
        marker = self.encode(BOUNDARY)
        marked = self.encode(BOUNDARY + text)
        return marked[len(marker) :] if marked[: len(marker)] == marker else self.encode(text)

    def automatic_prefix(self) -> list[int]:
        """The ids that `add_special_tokens` puts before any text."""
        decorated = self.encode("a", add_special_tokens=True)
        first_of_text = self.encode("a")[0]
        return decorated[: decorated.index(first_of_text)]

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether `text` has far more than `limit` tokens, found without encoding all of a huge text.

        Counting characters would not do: one token may cover any number of them, and a normalizer may drop them.
        """
        count = 0
        for end in range(PIECE_LENGTH, len(text), PIECE_LENGTH):
            piece = text[end - PIECE_LENGTH : end]
            if any(token.lstrip or token.rstrip for token in self.added_tokens.values()):
                piece = piece.strip()  # A token in a neighbouring piece may swallow this whitespace.
            count += len(self.encode(piece)) - TOKENS_PER_CUT
            if count > 2 * limit:  # The margin is for a cut that regroups all the text after it, as in a long number.
                return True
        return False


def _private_copies(tokenizer: Any, added_tokens: dict[int, Any]) -> dict[bool, Tokenizer]:
    """Copy a tokenizer once, and again only after its owner has changed it, such as by adding tokens."""
    shared = tokenizer.backend_tokenizer
    try:
        settings: object = added_tokens, repr([shared.normalizer, shared.pre_tokenizer, shared.post_processor])
    except Exception:  # A step written in Python has no repr, so such a tokenizer is copied every time.
        settings = object()
    copied_settings, copies = _COPIES.get(tokenizer, (None, {}))
    if settings != copied_settings:
        copies = {split: _copy(shared, added_tokens, split) for split in (False, True)}
        _COPIES[tokenizer] = settings, copies
    return copies


def _copy(shared: Tokenizer, added_tokens: dict[int, Any], split_special_tokens: bool) -> Tokenizer:
    """The copy has no truncation or padding. It shares the vocabulary and the merges, so it takes little memory."""
    copy = Tokenizer(shared.model)
    copy.normalizer = shared.normalizer
    copy.pre_tokenizer = shared.pre_tokenizer
    copy.post_processor = shared.post_processor
    copy.add_tokens([added_tokens[index] for index in sorted(added_tokens)])  # The same order gives the same ids.
    copy.encode_special_tokens = split_special_tokens
    return copy
