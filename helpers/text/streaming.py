"""A reply's tokens go in one at a time, and its text comes out as soon as that text is certain."""

from collections.abc import Mapping, Sequence
from typing import Any

from helpers.text.parsing import Parser
from helpers.text.stops import cut_at_stop, safe_to_show
from helpers.text.tags import PrefixDropper

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.
TOKENS_PER_CHARACTER = 4  # At most, since UTF-8 gives a character up to four bytes.
FIRST_MARKER = 0xD800  # Surrogates start here. Decoded text never holds one.


class Detokenizer:
    """Decodes each token together with the tokens before it, which decide its spacing and may start its character.

    Only the last few tokens are kept, so the cost of a token does not grow with the reply.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._restart(list(context))

    def _restart(self, context: list[int]) -> None:
        self._context = context
        self._pending: list[int] = []  # The tokens since the text last ended on a whole character.
        self._returned = len(self._decode(context))  # How many characters of these two lists the caller already has.

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int) -> str:
        """Return the whole characters that this token completes."""
        if not self._decode([token, token]):  # A special token has no text. Twice, as a first space may be stripped.
            return ""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        piece = text.rstrip(UNFINISHED)[self._returned :]
        self._returned += len(piece)
        if piece and self._returned == len(text):
            self._restart(self._pending)
        elif len(self._pending) > 2 * TOKENS_PER_CHARACTER:
            piece += self._release_old_tokens(text)
        return piece

    def _release_old_tokens(self, text: str) -> str:
        """Stop waiting on a long run of invalid bytes: only the last few tokens can still become a character."""
        recent = self._pending[-TOKENS_PER_CHARACTER:]
        old_text = self._decode(self._context + self._pending[:-TOKENS_PER_CHARACTER])
        if old_text + self._decode(recent) != text:  # The split is inside a character, so try after the next token.
            return ""
        piece = old_text[self._returned :]
        self._context, self._pending = [], recent
        self._returned = max(self._returned - len(old_text), 0)
        return piece

    def rest(self) -> str:
        """Return the character that the last token left unfinished, if any."""
        return self._decode(self._context + self._pending)[self._returned :]


class ReplyText:
    """The text of one reply, cut at its first stop string.

    `separator` is dropped from the reply's start. `stubs` are beginnings of stop strings, dropped from its end.

    `special_tokens` maps spellings to ids. A special token has no text, yet a stop string may hold one. Such a token
    is written as a marker character, both in the stop string and in the held text, and markers are never shown.

    `parser` takes out the reasoning and the tool calls first. A stop string ends those only if it is one of their tags.
    With `one_call`, the reply ends at its first call.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        separator: str = "",
        stubs: Sequence[str] = (),
        special_tokens: Mapping[str, int] | None = None,
        parser: Parser | None = None,
        one_call: bool = False,
    ) -> None:
        self._detokenizer, self._separator, self._stubs = detokenizer, PrefixDropper(separator), stubs
        self._parser, self._one_call = parser, one_call
        self.reasoning = parser.reasoning if parser else []
        """In pieces."""
        self.tool_calls = parser.tool_calls if parser else []
        self._markers, marked_stops = _mark_special_tokens(stops, special_tokens or {})
        self._stops = [*stops, *marked_stops]  # A model can also spell a special token out in ordinary tokens.
        self._held = ""
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Return the text that can now be shown and will never be taken back."""
        piece = self._markers.get(token) or self._detokenizer.add(token)
        if self._parser:
            piece = self._parser.add(token, piece)
        self._held, self.stopped = cut_at_stop(self._held + piece, self._stops)
        if self._parser and self._parser.last_tag in self._stops:
            self.stopped = True
        if self._one_call and self.tool_calls:
            self.stopped = True
            del self.tool_calls[1:]  # Some families write their calls as one list.
        return self._release(self._held if self.stopped else safe_to_show(self._held, self._stops))

    def finish(self, end_token: int | None = None) -> str:
        """Return the text held for a stop string or a character that never came.

        `end_token` is the stop id that ended the reply, if one did. It is never shown, but may complete a stop string.
        """
        if self.stopped:
            return ""
        rest = self._detokenizer.rest()
        if self._parser:
            rest = self._parser.finish(rest, cut_off=end_token is None)
        if self._one_call:
            del self.tool_calls[1:]
        if end_token in self._markers:
            rest += self._markers[end_token]
        rest, self.stopped = cut_at_stop(self._held + rest, self._stops)
        return "" if rest in self._stubs else self._release(rest)

    def _release(self, piece: str) -> str:
        self._held = self._held[len(piece) :]
        for marker in self._markers.values():
            piece = piece.replace(marker, "")
        piece = self._separator.add(piece)
        self.text += piece
        return piece


def _mark_special_tokens(stops: Sequence[str], special_tokens: Mapping[str, int]) -> tuple[dict[int, str], list[str]]:
    """Give a marker to each special token in `stops`. Return the markers by id, and the stops written with them."""
    markers: dict[int, str] = {}
    marked = list(stops)
    for spelling in sorted(special_tokens, key=len, reverse=True):  # One spelling may hold a shorter one.
        if any(spelling in stop for stop in marked):
            marker = chr(FIRST_MARKER + len(markers))
            markers[special_tokens[spelling]] = marker
            marked = [stop.replace(spelling, marker) for stop in marked]
    return markers, marked
