"""Control tokens, such as <|im_start|>: a template may write them, and a message may only mention them."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from helpers.text.messages import Message

NEVER = "(?!)"  # A regular expression that matches nothing.


def encode_as_text(tokenizer: Any, text: str) -> list[int]:
    """Encode `text` with ordinary tokens only, even where it spells a control token."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def encode_with_controls(tokenizer: Any, text: str) -> list[int]:
    """Encode `text` as it stands: control tokens count as such, and none is added."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)


class ControlTokens:
    """The special tokens, and the other added tokens in `sample`, a conversation that the template has rendered.

    Not every tokenizer marks its turns' tokens as special: DeepSeek's doesn't.
    """

    def __init__(self, tokenizer: Any, sample: str = "") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {token.content: index for index, token in added.items() if token.special}
        unmarked = {
            token.content: index
            for index, token in added.items()
            if not token.special and len(token.content.strip()) > 1 and token.content in sample
        }
        self.ids = special | unmarked
        self._special, self._any = _pattern(special), _pattern(self.ids)
        # A tokenizer can be told to spell out special tokens only. The others are cut after their first character.
        self._cuts = re.compile("|".join(f"(?<={re.escape(t[0])})(?={re.escape(t[1:])})" for t in unmarked) or NEVER)

    def encode(self, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> list[int]:
        """Encode `render(messages)` so that only the template's own control tokens become control ids.

        The ones in messages go through the template in disguise, and are then spelt out.
        """
        mark = secrets.token_hex(8)
        text = render([self._disguise(message, mark) for message in messages])
        if mark not in text:
            return encode_with_controls(self._tokenizer, text)

        ids: list[int] = []
        for piece in self._any.split(text):
            if piece in self.ids:
                ids.append(self.ids[piece])
                continue
            for part in self._cuts.split(_reveal(piece, mark)):
                ids += self._continue(part) if ids else encode_as_text(self._tokenizer, part)
        return ids

    def _disguise(self, message: Message, mark: str) -> Message:
        """Rewrite control tokens in hexadecimal, between two marks.

        A reply keeps the ones that are not special, such as </think>: the model said them, and templates look for them.
        """
        tokens = self._special if message["role"] == "assistant" else self._any
        return _map_strings(message, lambda text: tokens.sub(lambda m: mark + m[0].encode().hex() + mark, text))

    def _continue(self, text: str) -> list[int]:
        """Encode text that follows a control token. SentencePiece would take it for a start, and add a space."""
        control = next(iter(self.ids))
        if encode_with_controls(self._tokenizer, control + "a")[1:] == encode_as_text(self._tokenizer, "a"):
            return encode_as_text(self._tokenizer, text)
        return encode_as_text(self._tokenizer, "\n" + text)[len(encode_as_text(self._tokenizer, "\n")) :]


def _pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match any of the tokens, the longest first, such that `split` returns them too."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or NEVER) + ")")


def _reveal(text: str, mark: str) -> str:
    return re.sub(f"{mark}(.*?){mark}", lambda m: bytes.fromhex(m[1]).decode(), text)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in a message, those in tool calls included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if hasattr(value, "items"):
        return {key: _map_strings(item, change) for key, item in value.items()}
    return value
