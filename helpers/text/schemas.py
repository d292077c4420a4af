"""A JSON Schema in the forms that callers have one, and the settings with which llguidance compiles it."""

import json
from typing import Any

from jsonschema import Draft202012Validator

from helpers.errors import UsageError

EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
KEYWORDS = {*Draft202012Validator.VALIDATORS, "$schema", "$id", "$defs", "definitions"}
WHITESPACE = r" |\n[ \t]{0,32}"
"""Between two parts of the JSON comes a space, or a new line and its indent. With no bound, a model that wants to write
something else can write spaces until it reaches the limit."""
STRICT = {"lenient": False, "coerce_one_of": False}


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
    own_settings = copy.get("x-guidance")
    settings = own_settings if isinstance(own_settings, dict) else {"whitespace_pattern": WHITESPACE}
    return copy | {"x-guidance": settings | STRICT}
