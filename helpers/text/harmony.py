"""gpt-oss's replies. Each is a series of messages, and a message's header says which part of the reply it holds.

<|channel|>analysis<|message|>Be brief.<|end|><|start|>assistant<|channel|>final<|message|>Paris.
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

import json
import re
from collections.abc import Mapping

from helpers.text.call_syntax import as_call
from helpers.text.parsing import Parser, Start
from helpers.text.tags import Part, PrefixDropper

ENDS = ("<|end|>", "<|call|>", "<|start|>")
RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonyParser(Parser):
    def __init__(self, added_tokens: Mapping[str, int], start: Start, reads_calls: bool) -> None:
        super().__init__(["<|channel|>", "<|constrain|>", "<|message|>", *ENDS], added_tokens)
        self._reads_calls = reads_calls
        self._place: str = "header" if start.place == "anywhere" else start.place
        self._written: list[str] = []  # The message's header, and its text too if it is a call.
        self._prefix = PrefixDropper(start.trimmed if start.place == "reasoning" else "")
        self._has_answer = False
        self._separator = ""  # Goes before a message's text, if an earlier message was of the same kind.

    def _take(self, part: Part) -> str:
        if part.tag in ENDS:
            return self._end(cut_off=False)
        if self._place in ("header", "call"):
            self._written.append(part.spelling)
            if self._place == "header" and part.tag == "<|message|>":
                self._read_header()
        elif self._place == "answer":
            return self._show(part.text)
        elif text := self._prefix.add(part.spelling):
            self.reasoning.append(self._separator + text)
            self._separator = ""
        return ""

    def _read_header(self) -> None:
        header = "".join(self._written)
        if RECIPIENT.search(header):
            self._place = "call"
            return
        self._place = "reasoning" if "<|channel|>analysis" in header else "answer"
        self._written = []
        has_earlier = self.reasoning if self._place == "reasoning" else self._has_answer
        self._separator = "\n\n" if has_earlier else ""

    def _show(self, text: str) -> str:
        if not text:
            return ""
        text, self._separator, self._has_answer = self._separator + text, "", True
        return text

    def _end(self, cut_off: bool) -> str:
        """End a message. A call that can't be read is shown as it was written, and so is text that had no header."""
        written = "".join(self._written).removeprefix("assistant")
        self._place, self._written, self._separator = "header", [], ""
        header, _, body = written.partition("<|message|>")
        if recipient := RECIPIENT.search(header):
            if not self._reads_calls:
                return self._show(written)
            try:
                self.tool_calls.append(as_call({"name": recipient[1], "arguments": json.loads(body)}))
            except (ValueError, RecursionError):
                return self._show(written)
            return ""
        is_cut_header = cut_off and (written.startswith("<|channel|>") or "assistant".startswith(written))
        return "" if is_cut_header else self._show(written)
