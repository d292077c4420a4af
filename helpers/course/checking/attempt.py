"""Running one function on one case, so that nothing it prints, warns or raises escapes."""

import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

from helpers.course.checking.compare import same
from helpers.course.checking.exercise import Case, Exercise
from helpers.course.checking.settings import standard_settings

PRINT_LIMIT = 600  # Characters of an answer's own printing that are shown with its counterexample.


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None
    printed: str = ""

    def matches(self, other: "Outcome", tolerance: float) -> bool:
        if self.error is None and other.error is None:
            return same(self.value, other.value, tolerance)
        return _gist(self.error) == _gist(other.error)

    def line_in(self, namespace: dict[str, Any] | None) -> str | None:
        """The learner's last line on the way to the error, if it passed through their code."""
        trace = self.error.__traceback__ if self.error else None
        frames = [(frame, line) for frame, line in traceback.walk_tb(trace) if frame.f_globals is namespace]
        return str(traceback.StackSummary.extract(iter(frames))[-1].line) if frames else None


def attempt(exercise: Exercise, function: Callable[..., Any], case: Case) -> Outcome:
    arguments = _copy(case)
    with _isolated() as printed:
        try:
            outcome = Outcome(exercise.run(function, *arguments) if exercise.run else function(*arguments))
        except (Exception, SystemExit) as error:
            outcome = Outcome(error=error)
    outcome.printed = printed.getvalue()
    return outcome


def _gist(error: BaseException | None) -> tuple[type, str]:
    return type(error), re.sub(r"[\d-]+", "", str(error))[:40]


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return value


class Printed(io.StringIO):
    """Keeps only the start of what is written."""

    def write(self, text: str) -> int:
        super().write(text[: max(0, PRINT_LIMIT - self.tell())])
        return len(text)


@contextmanager
def without_logging() -> Iterator[None]:
    """Each switch visits every logger, which costs more than a small case does. A nested use switches nothing."""
    before = logging.root.manager.disable
    if before < logging.CRITICAL:
        logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        if logging.root.manager.disable != before:
            logging.disable(before)


@contextmanager
def _isolated() -> Iterator[io.StringIO]:
    printed = Printed()
    with (
        redirect_stdout(printed),
        redirect_stderr(printed),
        warnings.catch_warnings(action="ignore"),
        without_logging(),
        torch.random.fork_rng(devices=[]),
        standard_settings(),  # An answer may change a setting, and the next call must not find it changed.
    ):
        torch.default_generator.manual_seed(0)
        yield printed
