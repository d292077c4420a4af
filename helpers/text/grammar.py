"""From `schema=`, `regex=`, `choices=` and the tools to a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from helpers.errors import UsageError
from helpers.text.call_grammar import call_rules
from helpers.text.grammar_tokens import grammar_tokens
from helpers.text.lark import ANY_TEXT, string, symbols
from helpers.text.messages import check_text
from helpers.text.replies import Preamble
from helpers.text.schemas import read_schema
from helpers.text.tool_choice import HeldCalls

MAX_CHARACTERS = 1_000_000
LIMITS = LLParserLimits(verbose_errors=False)
OUR_SOURCE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>", re.DOTALL)
"""The parts of llguidance's message that point into our Lark source, which the caller never saw."""
REWORDINGS = {
    "NoExtensionBias": "no text can match it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Write anyOf, if a value may fit two branches.",
}


class Grammar:
    """The constraint of one call, compiled for one model. Each reply then gets a matcher of its own."""

    def __init__(
        self, name: str, value: Any, tokenizer: Any, vocab_size: int, end_ids: frozenset[int], calls: HeldCalls | None
    ) -> None:
        """`name` is the option: "schema", "regex" or "choices", or "tools" if only the `calls` are constrained."""
        self.name, self._calls = name, calls
        answer_rule = RULES[name](value) if name in RULES else None
        self._tokens, self.blank_ids = grammar_tokens(tokenizer, vocab_size, end_ids)
        added = tokenizer.added_tokens_encoder.items()
        self._control_ids = {text: token for text, token in added if self._tokens.is_special_token(token)}
        rules = call_rules(calls, answer_rule, self._control_ids) if calls else [f"reply: {answer_rule}"]
        self._rules = "\n".join(rules)
        check_text(self._rules, name)
        if len(self._rules) > MAX_CHARACTERS:
            raise UsageError(f"{name} has {len(self._rules):,} characters; shorten it to {MAX_CHARACTERS:,}.")
        self._compiled: dict[Preamble, LLMatcher] = {}

    def compiled(self, preamble: Preamble) -> LLMatcher:
        """Give the parser of a reply that starts with `preamble`. A reply advances a copy of that parser."""
        if preamble not in self._compiled:
            matcher = self._compile("\n".join([*self._preamble_rules(preamble), self._rules]))
            if matcher.is_error():
                self._blame_a_tool()
                raise self.refusal(matcher)
            self._compiled[preamble] = matcher
        return self._compiled[preamble]

    def refusal(self, matcher: LLMatcher, culprit: str = "") -> UsageError:
        cause = OUR_SOURCE.sub("", matcher.get_error()).strip()
        for theirs, ours in REWORDINGS.items():
            cause = cause.replace(theirs, ours)
        return UsageError(
            f"The {culprit or self.name} can't be enforced: {cause:.400}\n"
            "Remove or simplify that part, and check it yourself in the reply."
        )

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some faults, such as a regex that matches nothing, appear with the first mask.
        return matcher

    def _blame_a_tool(self) -> None:
        for name, schema in self._calls.schemas.items() if self._calls else ():
            matcher = self._compile(f"start: {schema_rule(schema)}")
            if matcher.is_error():
                raise self.refusal(matcher, f"parameters of {name}")

    def _preamble_rules(self, preamble: Preamble) -> list[str]:
        write = partial(symbols, control_ids=self._control_ids)
        reply = f"{write(preamble.open_answer)} reply"
        if preamble.open_reasoning is None:
            return [f"start: {reply}"]
        closing = write(preamble.close_reasoning)
        thoughts = f"thoughts: {ANY_TEXT}"  # A control token ends the thoughts.
        if closing.startswith('"'):  # A tag that has no token of its own ends the thoughts at its first spelling.
            tag = preamble.close_reasoning.rstrip()
            thoughts = f"thoughts[lazy]: {ANY_TEXT} {string(tag)}"
            closing = write(preamble.close_reasoning.removeprefix(tag))
        optional = "?" if preamble.open_reasoning else ""  # The prompt may have opened the reasoning already.
        return [f"start: ({write(preamble.open_reasoning)} thoughts {closing}){optional} {reply}", thoughts]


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
    return "CHOICE\nCHOICE: " + " | ".join(map(string, listed))  # As one terminal, thousands of choices stay quick.


RULES = {"schema": schema_rule, "regex": regex_rule, "choices": choices_rule}
