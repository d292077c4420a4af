"""Reading a setting or a conversation that a table holds as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from helpers.errors import UsageError

MISSING = ("", "na", "nan", "null")
LIST_OF_STRINGS = re.compile(r"""\s*\[\s*(["'].*)?\]\s*""", re.DOTALL)
FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]00?)?")
"""pandas writes 20 as 20.0 in a column that has a gap. 1.000 and 1,000 may mean a thousand, so they don't match."""


def read_cell(name: str, text: str) -> Any:
    """Return the value of the field `name`, or None if the cell sets nothing."""
    if name in ("prompt", "regex") or (name == "stop" and not LIST_OF_STRINGS.fullmatch(text)):
        return text or None
    text = text.strip()
    if text.lower() in MISSING:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if name in FRACTIONS:
        with suppress(ValueError):
            return float(text.replace(",", "."))
    if whole := WHOLE_NUMBER.fullmatch(text):
        return int(whole[1])
    if text.startswith(("[", "{")):
        return _parse(name, text)
    return text  # The check of that setting refuses it by name.


def _parse(name: str, text: str) -> Any:
    """Parse JSON, or the Python literal that pandas writes for a list or a dict."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # Only Python's own spelling is trusted: NumPy prints ['a' 'b'], which Python reads as ['ab'].
            if repr(value := ast.literal_eval(text)) == text:
                return value
        raise UsageError(f"the cell of {name} is not JSON ({error}); write it with json.dumps.") from None
