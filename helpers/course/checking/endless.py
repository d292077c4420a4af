"""Stopping an answer that never ends. The limit is on lines run, so that a slow machine changes no verdict."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from helpers.course.checking.source import FILENAME

MOST_LINES = 1_000_000  # Of the learner's own code, on one input.


class Endless(BaseException):
    """Like KeyboardInterrupt, it passes through an answer's `except Exception`."""


@contextmanager
def line_limit(namespace: dict[str, Any] | None, most: int) -> Iterator[None]:
    """Raise Endless inside the code of `namespace`, or a copy of that code, once it has run `most` lines."""
    left = most

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        return on_line if frame.f_globals is namespace or frame.f_code.co_filename == FILENAME else None

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal left
        left -= 1
        if left < 0:
            raise Endless
        return on_line

    if namespace is None or sys.gettrace() is not None:  # A debugger is tracing, and Python allows only one tracer.
        yield
        return
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


@contextmanager
def no_line_limit() -> Iterator[None]:
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
