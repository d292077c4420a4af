"""Stopping an answer that never ends. The limit is on lines run, so that a slow machine changes no verdict."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from helpers.course.checking.source import FILENAME

MOST_LINES = 1_000_000  # Of the learner's own code, on one input.
EXPERIMENT_LINES = 20_000  # An experiment, which looks for a failure's cause, is given up sooner.
EXPERIMENT_BYTES = 2**20  # Of one variable. A changed line can double a list at each turn of a loop.


class Endless(BaseException):
    """Like KeyboardInterrupt, it passes through an answer's `except Exception`."""


@contextmanager
def line_limit(namespace: dict[str, Any] | None, is_experiment: bool) -> Iterator[None]:
    """Raise Endless inside the code of `namespace`, or a copy of that code, once it has run too many lines."""
    left = EXPERIMENT_LINES if is_experiment else MOST_LINES

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        return on_line if frame.f_globals is namespace or frame.f_code.co_filename == FILENAME else None

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or (is_experiment and left % 4 == 0 and _largest_variable(frame) > EXPERIMENT_BYTES):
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


def _largest_variable(frame: FrameType) -> int:
    """In bytes. The fields of an object, such as a request's table, count as variables."""
    values = list(frame.f_locals.values())
    values += [field for value in values for field in getattr(value, "__dict__", {}).values()]
    return max((value.nbytes if type(value) is Tensor else sys.getsizeof(value) for value in values), default=0)


@contextmanager
def no_line_limit() -> Iterator[None]:
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
