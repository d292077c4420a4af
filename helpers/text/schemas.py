"""A JSON Schema in the forms that callers have one, and the settings with which llguidance compiles it."""

import json
from typing import Any

from jsonschema import Draft202012Validator

from helpers.errors import UsageError

EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
KEYWORDS = {*Draft202012Validator.VALIDATORS, "$schema", "$id", "$defs", "definitions"}
STRICT = {"lenient": False, "coerce_one_of": False}

LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
DATE = rf"(\d{{4}}-(0[13-9]-\d\d|1\d-\d\d|02-[01]\d|02-2[0-8])|({LEAP_YEAR})-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
FORMAT_PATTERNS = {"date": f"^{DATE}", "time": f"^{TIME}", "date-time": f"^{DATE}.{TIME}"}
"""llguidance's own formats allow February 29 in any year, and a leap second in any minute."""
DATA_KEYWORDS = {"const", "enum", "default", "examples"}
NAMING_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}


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
    _tighten_formats(copy)
    own_settings = copy.get("x-guidance")
    settings = own_settings if isinstance(own_settings, dict) else {}
    return copy | {"x-guidance": settings | STRICT}


def _tighten_formats(schema: dict[str, Any]) -> None:
    """Add a pattern to each date and time in a schema, however deeply it is nested."""
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            for keyword, value in node.items():
                if keyword in NAMING_KEYWORDS and isinstance(value, dict):
                    pending += value.values()  # Here a key such as "enum" is only a name.
                elif keyword not in DATA_KEYWORDS:
                    pending.append(value)
            pattern = FORMAT_PATTERNS.get(str(node.get("format")))
            if pattern and isinstance(node.setdefault("allOf", []), list):
                node["allOf"].append({"pattern": pattern})
