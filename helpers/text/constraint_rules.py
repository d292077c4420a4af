"""From `schema=`, `regex=` or `choices=` to one rule in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from helpers.errors import UsageError
from helpers.text.lark import string
from helpers.text.messages import check_text
from helpers.text.schemas import STRICT, read_schema


def schema_rule(schema: Any) -> str:
    checked = read_schema(schema)
    rule = f"%json {json.dumps(checked, ensure_ascii=False)}"
    if checked["x-guidance"] == STRICT:
        return rule
    # With no optional whitespace, nested arrays can force gigabytes of text, which llguidance would write in one step.
    return rule + '\n%llguidance {"no_forcing": true}'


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
