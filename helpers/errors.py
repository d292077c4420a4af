"""The one error that the library raises on purpose, and its warning of a slower path."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral


class UsageError(ValueError):
    """Something that the caller can put right. The message gives the cause and the cure."""


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Say which of many inputs a UsageError is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{culprit}: {error}") from None


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number from `minimum` up."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} is {value!r}; pass a whole number, {minimum} or more.")


@cache
def warn_once(message: str) -> None:
    """Say that the library has fallen back on something slower, the first time that it does."""
    logging.getLogger(__package__).warning(message)
