"""A JSON Schema in the forms that callers have one, and the settings with which llguidance compiles it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator

from helpers.errors import UsageError
from helpers.text.data import check_depth, nested_values

EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
KEYWORDS = {*Draft202012Validator.VALIDATORS, "$schema", "$id", "$defs", "definitions"}
STRICT = {"lenient": False, "coerce_one_of": False}

LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
DATE = rf"(\d{{4}}-(0[13-9]-\d\d|1\d-\d\d|02-[01]\d|02-2[0-8])|({LEAP_YEAR})-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
FORMAT_PATTERNS = {"date": f"^{DATE}", "time": f"^{TIME}", "date-time": f"^{DATE}.{TIME}"}
"""llguidance's own formats allow February 29 in any year, and a leap second in any minute."""
MAX_ITEMS, MAX_ITEMS_IN_ALL = 10_000, 200_000
"""llguidance 1.6 makes a rule for each item that a bound counts, so a bound of 2**31 takes all the memory."""
DATA_KEYWORDS = {"const", "enum", "default", "examples"}
NAMING_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
ESCAPED = re.compile(rb'["\\\x00-\x1f\x7f]')
"""The characters that JSON escapes. llguidance 1.6 loses the text after one, except in a constant's last 31 bytes."""
PATTERN_PART = re.compile(r"\[(?:\\.|[^]\\]){2,}+]?|\\?.", re.DOTALL)
"""A class of several characters, an escape, or a character."""
ESCAPED_IN_PATTERN = re.compile(r'\\?["\x00-\x1f]|\\[\\nrtf]')


def read_schema(schema: Any) -> dict[str, Any]:
    """Take a dict, JSON text or a pydantic model's class. Return a copy that holds llguidance's settings."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        copy = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"schema is not JSON ({error}); pass a pydantic class, or a dict such as {EXAMPLE}.") from None
    if not isinstance(copy, dict):
        raise UsageError(f"schema is {copy!r:.60}; pass a pydantic class, or a dict such as {EXAMPLE}.")
    if copy and KEYWORDS.isdisjoint(copy):  # JSON Schema ignores unknown keys, so an example would constrain nothing.
        raise UsageError(f"schema has only the keys {list(copy)!r:.60}, which allow any JSON; write it as {EXAMPLE}.")
    check_depth(copy, "schema")
    parts = list(_subschemas(copy))
    _refuse_escapes_that_cut_text(parts)
    _tighten_formats(parts)
    _limit_arrays(parts)
    own_settings = copy.get("x-guidance")
    settings = own_settings if isinstance(own_settings, dict) else {}
    return copy | {"x-guidance": settings | STRICT}


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a schema and every schema inside it."""
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in NAMING_KEYWORDS and isinstance(value, dict):
                    pending += value.values()  # Here a key such as "enum" is only a name.
                elif keyword not in DATA_KEYWORDS:
                    pending.append(value)


def _refuse_escapes_that_cut_text(parts: list[dict[str, Any]]) -> None:
    for part in parts:
        constants = [value for value, _ in nested_values([part.get("const"), part.get("enum")])]
        at_risk = [
            text for text in constants if isinstance(text, str) and ESCAPED.search(text.encode(errors="replace")[:-31])
        ]
        pattern = part.get("pattern")
        if isinstance(pattern, str) and any(map(ESCAPED_IN_PATTERN.fullmatch, PATTERN_PART.findall(pattern))):
            at_risk.append(pattern)
        if at_risk:
            raise UsageError(
                f"The schema can't be enforced: {at_risk[0]!r:.60} has a quote, a backslash or a control character, "
                "after which llguidance may lose text. Remove that constant or pattern, and check it in the reply."
            )


def _tighten_formats(parts: list[dict[str, Any]]) -> None:
    for part in parts:
        pattern = FORMAT_PATTERNS.get(str(part.get("format")))
        if pattern and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append({"pattern": pattern})


def _limit_arrays(parts: list[dict[str, Any]]) -> None:
    """Lower a huge maxItems, which keeps every reply valid. Refuse the bounds that are still too large."""
    num_items: float = 0
    for part in parts:
        if isinstance(part.get("maxItems"), int | float):
            part["maxItems"] = min(part["maxItems"], MAX_ITEMS)
        bounds = [part.get("minItems"), part.get("maxItems")]
        largest = max((bound for bound in bounds if isinstance(bound, int | float)), default=0)
        num_items += max(largest, 0)
        if largest > MAX_ITEMS or num_items > MAX_ITEMS_IN_ALL:
            raise UsageError(
                f"The schema can't be enforced: minItems and maxItems are too large. Keep each to {MAX_ITEMS:,}, "
                f"and their sum to {MAX_ITEMS_IN_ALL:,}, or remove them."
            )
