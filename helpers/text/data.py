"""Nested data from a caller, such as a schema, a tool or a message."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from helpers.errors import UsageError

MAX_DEPTH = 120
"""Copying, escaping and rendering are recursive, and Python allows about 1,000 nested calls."""


def nested_values(value: Any) -> Iterator[tuple[Any, int]]:
    """Yield a value and every value inside it, each with its depth."""
    pending = [(value, 0)]
    while pending:
        value, depth = pending.pop()
        yield value, depth
        if isinstance(value, Mapping | list | tuple):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]


def check_depth(value: Any, what: str) -> None:
    if any(depth > MAX_DEPTH for _, depth in nested_values(value)):
        raise UsageError(f"{what} is nested over {MAX_DEPTH} levels deep; flatten it.")


def plain_data(value: Any, what: str) -> Any:
    """Copy a value as JSON's types. A template could print any other object, with its control tokens unescaped."""
    check_depth(value, what)
    try:
        return json.loads(json.dumps(value, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} can't be written as JSON ({error}); use strings, numbers, lists and dicts.") from None
