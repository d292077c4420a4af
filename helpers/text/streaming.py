"""Tokens in, one at a time; text out, as soon as it is certain."""

from collections.abc import Sequence
from typing import Any

from helpers.text.stops import cut_at_stop, safe_to_show

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.


class Detokenizer:
    """Decodes each token beside the ones before it, since they decide its spacing and may hold half its character."""

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._restart(list(context))

    def _restart(self, context: list[int]) -> None:
        self._context = context
        self._fresh: list[int] = []
        self._given = len(self._decode())

    def _decode(self) -> str:
        ids = self._context + self._fresh
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int) -> str:
        """Return the whole characters that this token completes."""
        self._fresh.append(token)
        text = self._decode()
        piece = text.rstrip(UNFINISHED)[self._given :]
        self._given += len(piece)
        if piece and self._given == len(text):
            self._restart(self._fresh)  # A short context keeps the cost of a token constant.
        return piece

    def rest(self) -> str:
        """Return the character that the last token left unfinished, if any."""
        return self._decode()[self._given :]


class ReplyText:
    """The text of one reply, cut at its first stop string.

    `separator` is dropped from its start. `stubs` are beginnings of stop strings that are dropped from its end.
    """

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], separator: str = "", stubs: Sequence[str] = ()
    ) -> None:
        self._detokenizer, self._stops, self._separator, self._stubs = detokenizer, stops, separator, stubs
        self._held = ""
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Return the text that can now be shown and will never be taken back."""
        self._held, self.stopped = cut_at_stop(self._held + self._detokenizer.add(token), self._stops)
        return self._release(self._held if self.stopped else safe_to_show(self._held, self._stops))

    def finish(self) -> str:
        """Return what was held back for a stop string or a character that never came."""
        rest = self._held + self._detokenizer.rest()
        return "" if self.stopped or rest in self._stubs else self._release(rest)

    def _release(self, piece: str) -> str:
        self._held = self._held[len(piece) :]
        if piece:
            piece, self._separator = piece.removeprefix(self._separator), ""
        self.text += piece
        return piece
