"""From `schema=`, `regex=` or `choices=` to a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from helpers.errors import UsageError
from helpers.text.grammar_tokens import grammar_tokens
from helpers.text.messages import check_text
from helpers.text.replies import Preamble
from helpers.text.schemas import read_schema

MAX_CHARACTERS = 1_000_000
LIMITS = LLParserLimits(verbose_errors=False)
ANY_TEXT = "/(?s:.*)/"
OUR_SOURCE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>", re.DOTALL)
"""The parts of llguidance's message that point into our Lark source, which the caller never saw."""
REWORDINGS = {
    "NoExtensionBias": "no text can match it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Write anyOf, if a value may fit two branches.",
}


class Grammar:
    """One constraint, compiled for one model. Each reply then gets a matcher of its own."""

    def __init__(self, name: str, value: Any, tokenizer: Any, vocab_size: int, end_ids: frozenset[int]) -> None:
        """`name` is the option: "schema", "regex" or "choices"."""
        self.name = name
        self._answer_rule = RULES[name](value)
        check_text(self._answer_rule, name)
        if len(self._answer_rule) > MAX_CHARACTERS:
            raise UsageError(f"{name} has {len(self._answer_rule):,} characters; shorten it to {MAX_CHARACTERS:,}.")
        self._tokens, self.blank_ids = grammar_tokens(tokenizer, vocab_size, end_ids)
        self._added_tokens: dict[str, int] = tokenizer.added_tokens_encoder
        self._compiled = {Preamble(): self._compile(Preamble())}

    def matcher(self, preamble: Preamble) -> LLMatcher:
        """Make the parser of one reply, which writes `preamble` and then the answer."""
        if preamble not in self._compiled:
            self._compiled[preamble] = self._compile(preamble)
        return self._compiled[preamble].deep_copy()

    def refusal(self, matcher: LLMatcher) -> UsageError:
        cause = OUR_SOURCE.sub("", matcher.get_error()).strip()
        for theirs, ours in REWORDINGS.items():
            cause = cause.replace(theirs, ours)
        return UsageError(
            f"The {self.name} can't be enforced: {cause:.400}\n"
            "Remove or simplify that part, and check it yourself in the reply."
        )

    def _compile(self, preamble: Preamble) -> LLMatcher:
        rules = [*self._preamble_rules(preamble), f"answer: {self._answer_rule}"]
        matcher = LLMatcher(self._tokens, "\n".join(rules), log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some faults, such as a regex that matches nothing, appear with the first mask.
        if matcher.is_error():
            raise self.refusal(matcher)
        return matcher

    def _preamble_rules(self, preamble: Preamble) -> list[str]:
        answer = " ".join([*self._symbols(preamble.open_answer), "answer"])
        if preamble.open_reasoning is None:
            return [f"start: {answer}"]
        closing = self._symbols(preamble.close_reasoning)
        thoughts = f"thoughts: {ANY_TEXT}"  # ANY_TEXT matches no control token, so a control token ends the thoughts.
        if closing[0].startswith('"'):  # A tag that has no token of its own ends the thoughts at its first spelling.
            tag = preamble.close_reasoning.rstrip()
            thoughts = f"thoughts[lazy]: {ANY_TEXT} {_string(tag)}"
            closing = self._symbols(preamble.close_reasoning.removeprefix(tag))
        reasoning = " ".join([*self._symbols(preamble.open_reasoning), "thoughts", *closing])
        optional = "?" if preamble.open_reasoning else ""  # The prompt may have opened the reasoning already.
        return [f"start: ({reasoning}){optional} {answer}", thoughts]

    def _symbols(self, text: str) -> list[str]:
        """Write a template's own text in Lark: its control tokens by id, and the rest as strings."""
        controls = {
            spelling: token
            for spelling, token in self._added_tokens.items()
            if spelling in text and self._tokens.is_special_token(token)
        }
        parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
        return [f"<[{controls[part]}]>" if part in controls else _string(part) for part in parts if part]


def schema_rule(schema: Any) -> str:
    return f"%json {json.dumps(read_schema(schema), ensure_ascii=False)}"


def regex_rule(regex: Any) -> str:
    if isinstance(regex, re.Pattern):
        if regex.flags & ~re.UNICODE:
            raise UsageError("regex was compiled with flags; pass a string, with flags such as (?i) at its start.")
        regex = regex.pattern
    if not isinstance(regex, str) or not regex:
        raise UsageError(f"regex is {regex!r:.60}; pass a regular expression as a string, such as r'\\d+'.")
    check_text(regex, "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would silently drop a last backslash.
        raise UsageError("regex ends with a lone backslash; remove it, or write two to match one.")
    return f"/{regex_to_lark(regex, use_ascii='d')}/"  # Otherwise \d would allow the digits of every script.


def choices_rule(choices: Any) -> str:
    is_collection = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping)
    listed = list(choices) if is_collection else []
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise UsageError(f"choices is {choices!r:.60}; pass a list of strings, none empty, such as ['yes', 'no'].")
    return "CHOICE\nCHOICE: " + " | ".join(map(_string, listed))  # As one terminal, thousands of choices stay quick.


def _string(text: str) -> str:
    """A Lark string is a JSON string, in which the DEL character must be escaped too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


RULES = {"schema": schema_rule, "regex": regex_rule, "choices": choices_rule}
