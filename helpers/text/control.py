"""Control tokens, such as <|im_start|>: a template may write them, and a message may only mention them.

transformers has `sanitize_control_tokens` for this, but not in 5.17, the oldest version that we support.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from helpers.text.encoding import Encoder
from helpers.text.messages import Message

NEVER = "(?!)"  # A regular expression that matches nothing.


def encode_as_text(tokenizer: Any, text: str) -> list[int]:
    """Encode `text` with ordinary tokens only, even where it spells a control token."""
    return Encoder(tokenizer).encode(text, split_special_tokens=True)


def encode_with_controls(tokenizer: Any, text: str) -> list[int]:
    """Encode `text` as it stands: a control token in it becomes that token's id, and no token is added."""
    return Encoder(tokenizer).encode(text)


class ControlTokens:
    """The special tokens, and the other added tokens in `sample`, a conversation that the template has rendered.

    Not every tokenizer marks its turns' tokens as special: DeepSeek's doesn't.
    """

    def __init__(self, encoder: Encoder, sample: str = "") -> None:
        self._encoder = encoder
        added = encoder.added_tokens
        self.special = {token.content: index for index, token in added.items() if token.special}
        unmarked = {
            token.content: index
            for index, token in added.items()
            if not token.special and len(token.content.strip()) > 1 and token.content in sample
        }
        self.ids = self.special | unmarked
        self._special_pattern, self._control_pattern = _pattern(self.special), _pattern(self.ids)
        # A tokenizer spells out special tokens only. To spell out an unmarked one, cut it after its first character.
        cuts = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in unmarked]
        self._cut_pattern = re.compile("|".join(cuts) or NEVER)

    def encode(self, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> list[int]:
        """Encode `render(messages)` so that only the template's own control tokens become control ids.

        A control token in a message is escaped while the template runs, and is then spelt out in ordinary tokens.
        """
        mark = secrets.token_hex(8)
        text = render([self._escape(message, mark) for message in messages])
        if mark not in text:
            return self._encoder.encode(text)

        ids: list[int] = []
        for piece in self._control_pattern.split(text):
            if piece in self.ids:
                ids.append(self.ids[piece])
                continue
            for part in self._cut_pattern.split(_unescape(piece, mark)):
                ids += self._encode_continuation(part) if ids else self._encode_text(part)
        return ids

    def _escape(self, message: Message, mark: str) -> Message:
        """Rewrite the message's control tokens in hexadecimal, between two marks.

        A reply keeps unmarked tokens such as </think>: the model wrote them, and templates look for them.
        """
        pattern = self._special_pattern if message["role"] == "assistant" else self._control_pattern

        def in_hexadecimal(match: re.Match[str]) -> str:
            return mark + match[0].encode().hex() + mark

        return _map_strings(message, lambda text: pattern.sub(in_hexadecimal, text))

    def _encode_text(self, text: str) -> list[int]:
        return self._encoder.encode(text, split_special_tokens=True)

    def _encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows a control token, without the space that SentencePiece puts at a text's start."""
        if not self._start_is_different:
            return self._encode_text(text)
        newline = self._encode_text("\n")
        return self._encode_text("\n" + text)[len(newline) :]

    @cached_property
    def _start_is_different(self) -> bool:
        """Whether a word gets other tokens at the start of a text than after a control token."""
        control = next(iter(self.ids))
        return self._encoder.encode(control + "a")[1:] != self._encode_text("a")


def _pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match any of the tokens, the longest first, in a group so that `split` returns the tokens too."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or NEVER) + ")")


def _unescape(text: str, mark: str) -> str:
    return re.sub(f"{mark}(.*?){mark}", lambda match: bytes.fromhex(match[1]).decode(), text)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in a message, those in tool calls included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if hasattr(value, "items"):
        return {key: _map_strings(item, change) for key, item in value.items()}
    return value
