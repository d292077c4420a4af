"""Token ids that a caller passes in place of text."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from helpers.errors import UsageError


def as_token_ids(value: Any) -> list[int] | None:
    """Return a list, an array or a tensor of token ids as a list. Return None for anything else, such as messages."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], Integral)):
        return None
    for token in value:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise UsageError(f"a list of token ids holds {token!r:.60}; pass whole numbers only.")
    return [int(token) for token in value]


def check_token_ids(ids: Sequence[int], vocab_size: int, what: str) -> None:
    if min(ids) < 0:
        raise UsageError(f"{what} holds {min(ids)}, and no token id is negative; leave out any labels or padding.")
    if max(ids) >= vocab_size:
        raise UsageError(
            f"{what} holds token {max(ids)}, and the model knows only {vocab_size}; "
            "use the model's own tokenizer, with no tokens added."
        )
