"""The grammar of a whole reply: any reasoning, and then an answer that fits its constraint, or valid tool calls."""

import re
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from helpers.errors import UsageError, blaming
from helpers.text.call_grammar import call_rules
from helpers.text.constraint_rules import RULES, schema_rule
from helpers.text.grammar_tokens import grammar_tokens
from helpers.text.lark import ANY_TEXT, string, symbols
from helpers.text.messages import check_text
from helpers.text.replies import Preamble
from helpers.text.tool_choice import HeldCalls
from helpers.text.trial_compile import MAX_CPU_SECONDS, MAX_MEGABYTES, is_affordable

MAX_CHARACTERS = 1_000_000
LIMITS = LLParserLimits(verbose_errors=False)
OUR_SOURCE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>|<backtrace>.*", re.DOTALL
)
"""The parts of llguidance's message that point into our Lark source or its own, which the caller never saw."""
REWORDINGS = {
    "panic: assertion failed: grammar.symbols.len() < u16::MAX as usize - 10": "its grammar is too large",
    "NoExtensionBias": "no text can match it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Write anyOf, if a value may fit two branches.",
}


class Grammar:
    """The constraint of one call, compiled for one model. Each reply then gets a matcher of its own."""

    def __init__(
        self, name: str, value: Any, tokenizer: Any, vocab_size: int, end_ids: frozenset[int], calls: HeldCalls | None
    ) -> None:
        """`name` is the option: "schema", "regex" or "choices", or "tools" if only the `calls` are constrained."""
        self.name = name
        answer_rule = RULES[name](value) if name in RULES else ""
        self._argument_rules = {}
        for tool, schema in calls.schemas.items() if calls else ():
            with blaming(f"The parameters of {tool}"):
                self._argument_rules[tool] = schema_rule(schema)
        _check_size(name, [rule for rule in (answer_rule, *self._argument_rules.values()) if rule])

        self._tokens, self.blank_ids = grammar_tokens(tokenizer, vocab_size, end_ids)
        added = tokenizer.added_tokens_encoder.items()
        self._control_ids = {text: token for text, token in added if self._tokens.is_special_token(token)}
        self._rules = [f"reply: {answer_rule}"]
        if calls:
            self._rules = call_rules(calls, self._argument_rules, answer_rule, self._control_ids)
        self._compiled: dict[Preamble, LLMatcher] = {}

    def compiled(self, preamble: Preamble) -> LLMatcher:
        """Give the parser of a reply that starts with `preamble`. A reply advances a copy of that parser."""
        if preamble not in self._compiled:
            matcher = self._compile("\n".join([*self._preamble_rules(preamble), *self._rules]))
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
        for name, rule in self._argument_rules.items():
            matcher = self._compile(f"start: {rule}")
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


def _check_size(name: str, rules: list[str]) -> None:
    """Refuse the rules that the caller supplied, if compiling them would endanger this process."""
    size = sum(map(len, rules))
    if size > MAX_CHARACTERS:
        raise UsageError(f"{name} has {size:,} characters; shorten it to {MAX_CHARACTERS:,}.")
    named = {f"rule_{number}": rule for number, rule in enumerate(rules)}
    source = "\n".join(["start: " + " | ".join(named), *(f"{label}: {rule}" for label, rule in named.items())])
    check_text(source, name)
    if not is_affordable(source):
        raise UsageError(
            f"The {name} can't be enforced: compiling takes over {MAX_CPU_SECONDS} seconds or {MAX_MEGABYTES} MB, "
            "or nests too deeply.\nUse fewer properties, alternatives, repeats or chained $refs."
        )
