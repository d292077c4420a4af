"""Sorts a reply into reasoning, tool calls and the answer, as its tokens arrive.

transformers' `ResponseParser` can't do this job: it raises on a malformed call, its pieces don't join to its final
text, and in 5.17 it can't tell a control token from the same characters spelt out.
"""

import re
from collections.abc import Collection, Mapping
from string import whitespace
from typing import Any, Literal, NamedTuple

from helpers.text.call_syntax import CallSyntax, Tools
from helpers.text.formats import ReasoningSyntax
from helpers.text.tags import Part, PrefixDropper, TagFinder, Trimmer


class Start(NamedTuple):
    """Where the prompt has left the reply."""

    place: Literal["anywhere", "reasoning", "answer"] = "anywhere"
    continued: bool = False
    """Whether the caller has written some of the text in that place."""
    trimmed: str = ""
    """Whitespace that the template cut from the end of the caller's text, and that the model will write again."""


class Parser:
    """`add` and `finish` return the answer's new text. The other parts of the reply grow in two lists."""

    def __init__(self, tags: Collection[str], added_tokens: Mapping[str, int]) -> None:
        self._finder = TagFinder(tags, added_tokens)
        self.reasoning: list[str] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.last_tag = ""

    def add(self, token: int, piece: str) -> str:
        parts = [part for part in self._finder.add(token, piece) if part.text or part.tag]
        self.last_tag = next((part.tag for part in reversed(parts) if part.tag), "")
        return "".join(map(self._take, parts))

    def finish(self, piece: str, cut_off: bool) -> str:
        return self._take(self._finder.finish(piece)) + self._end(cut_off)

    def _take(self, part: Part) -> str:
        raise NotImplementedError

    def _end(self, cut_off: bool) -> str:
        raise NotImplementedError


class TagParser(Parser):
    """Reads a reply whose reasoning and calls stand between tags. A `verbatim` answer keeps all its whitespace.

    With `json_calls`, a grammar holds the arguments to JSON, so a tag inside a string is part of that string.
    """

    def __init__(
        self,
        thinking: ReasoningSyntax | None,
        calls: CallSyntax | None,
        tools: Tools,
        added_tokens: Mapping[str, int],
        start: Start,
        verbatim: bool,
        json_calls: bool,
    ) -> None:
        tags = [thinking.open, thinking.close] if thinking else []
        tags += [calls.open, calls.close or "", *calls.inner_tokens] if calls else []
        super().__init__([tag for tag in tags if tag], added_tokens)
        self._thinking, self._calls, self._tools, self._verbatim = thinking, calls, tools, verbatim
        self._json_calls = json_calls
        self._is_reasoning = start.place == "reasoning"
        self._has_answer = start.continued and not self._is_reasoning
        self._call: list[str] | None = None  # The call being read: its opening tag, and then its text.
        self._follows_call = False
        padding = thinking.padding if thinking else ""
        self._prefix = PrefixDropper(start.trimmed if self._is_reasoning else "")
        self._thoughts = Trimmer("" if start.continued else padding, padding)
        self._answer = Trimmer(trailing="" if verbatim or (self._has_answer and not calls) else whitespace)

    def _take(self, part: Part) -> str:
        if self._thinking and self._is_reasoning:
            self._take_thought(part, self._thinking)
        elif self._calls and self._call is not None:
            tag = "" if part.tag and self._json_calls and _ends_in_a_string("".join(self._call)) else part.tag
            if tag == self._calls.open:
                return self._end_call(is_whole=not self._calls.close) + self._take(part)
            if tag == self._calls.close:
                return self._end_call(is_whole=True, closing=part.tag)
            self._call.append(part.spelling)
        elif self._thinking and part.tag == self._thinking.open and not (self._has_answer and part.text):
            self._open_reasoning(self._thinking)  # Within an answer, only a special token does this.
        elif self._calls and part.tag == self._calls.open:
            self._call = [part.tag]
        elif self._calls and self._calls.may_be_bare and not self._has_answer and part.text.lstrip().startswith("{"):
            self._call = ["", part.spelling]
        else:
            return self._show(self._prefix.add(part.text))
        return ""

    def _open_reasoning(self, thinking: ReasoningSyntax) -> None:
        self._is_reasoning = True
        self._prefix = PrefixDropper(thinking.label)
        self._thoughts = Trimmer(thinking.padding, thinking.padding, held="\n\n" if self.reasoning else "")

    def _take_thought(self, part: Part, thinking: ReasoningSyntax) -> None:
        if part.tag == thinking.close:
            self._is_reasoning = False
            self._prefix = PrefixDropper(thinking.gap if self._verbatim else "")
            if self._verbatim:
                self._has_answer = True
            elif not self._has_answer:
                self._answer = Trimmer(thinking.padding, whitespace)
        elif part.tag == thinking.open and not self.reasoning:  # The prompt and the model have both opened it.
            self._open_reasoning(thinking)
        elif text := self._thoughts.add(self._prefix.add(part.spelling)):
            self.reasoning.append(text)

    def _show(self, text: str) -> str:
        shown = self._answer.add(text)
        if shown:
            self._has_answer, self._follows_call = True, False
            if not self._calls:  # Whitespace was held only in case reasoning followed it.
                self._answer.trailing = ""
                shown += self._answer.take_held()
        return shown

    def _end_call(self, is_whole: bool, closing: str = "") -> str:
        """Record the call, without the whitespace before it. A call that can't be read is shown as it was written."""
        assert self._calls and self._call is not None
        opening, body, self._call = self._call[0], "".join(self._call[1:]), None
        if is_whole:
            try:
                calls, rest = self._calls.read(body, self._tools)
            except (ValueError, RecursionError):
                pass
            else:
                self.tool_calls += calls
                self._follows_call = True
                self._answer = Trimmer("" if self._has_answer else whitespace, whitespace)
                return self._show(rest)
        return self._show(opening + body + closing)

    def _end(self, cut_off: bool) -> str:
        text = ""
        if self._calls and self._call is not None:
            text = self._end_call(is_whole=not (cut_off and self._calls.close))
        return text if self._follows_call or self._is_reasoning else text + self._answer.take_held()


def _ends_in_a_string(json_text: str) -> bool:
    return re.sub(r"\\.", "", json_text).count('"') % 2 == 1
