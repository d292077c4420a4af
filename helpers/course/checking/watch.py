"""Noticing when an answer hands its work to `helpers`, or to a built-in that would miss the point.

This keeps an honest learner on the path. It is no defence against one who sets out to defeat it.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import update_wrapper
from types import CodeType, FrameType
from typing import Any

from helpers.course.checking.attempt import Printed
from helpers.course.checking.endless import no_line_limit
from helpers.course.checking.origin import code_of, full_name, is_ours, names_in, runs_ours

_running: list["Watch"] = []


@contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous)


@contextmanager
def unwatched() -> Iterator[None]:
    """A context for tracing and compiling, which make too many calls to watch. Pass them `inspect.unwrap(answer)`."""
    with _profiling(None), no_line_limit():
        yield


def watch_new_threads() -> None:
    """Make every thread that starts from now on report its calls to whichever watch is running at the time."""
    threading.setprofile(_notice_in_thread)


def _notice_in_thread(frame: FrameType, event: str, function: Any) -> None:
    for watch in _running:
        watch.notice(frame, event, function)


class Watch:
    """Records the first forbidden call made on behalf of the code in `namespace`."""

    def __init__(
        self, namespace: dict[str, Any], forbids: Sequence[str], allowed: Iterable[Any], references: Iterable[Any]
    ) -> None:
        self._namespace, self._forbids = namespace, {*forbids, "setprofile"}
        harness = (Printed, code_of)  # `print` writes to the first, and the frame around the answer calls the second.
        self._allowed = {code for thing in (*allowed, *harness) for code in code_of(thing)}
        self._references = {code for thing in references for code in code_of(thing, inherited=False)}
        # In a notebook, an answer is typed into a cell. Elsewhere, as in a test, `exec` is an ordinary way to make one.
        in_notebook = "get_ipython" in namespace
        self._sources = {names_in(code): code for code in self._references if in_notebook and is_ours(code)}
        self._entries: set[CodeType] = set()
        self.culprit = ""
        self.was_switched_off = False

    def wrap(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Return `answer` behind a frame that counts as the learner's, since it may be a bare alias of a reference."""
        # A check calls a class's methods, and the function inside a decorated one, with no such frame between.
        borrowed = (code_of(answer) & self._references) - self._allowed
        self.culprit = min((full_name(code) for code in borrowed if is_ours(code)), default="")
        if inspect.isclass(answer):
            return answer

        def resume(iterator: Iterator[Any]) -> Iterator[Any]:
            return (yield from iterator)

        def enter(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                self._allowed |= code_of(argument if inspect.isroutine(argument) else type(argument))
            result = answer(*args, **kwargs)
            # A generator, a `map` or a `chain` makes its calls later, when the check reads from it.
            is_lazy = type(result).__module__ in ("builtins", "itertools") and hasattr(result, "__next__")
            return resume(result) if is_lazy else result

        self._entries = {enter.__code__, resume.__code__}
        self._allowed |= self._entries
        return update_wrapper(enter, answer)

    @contextmanager
    def running(self) -> Iterator[None]:
        hook, thread_hook = self.notice, threading.getprofile()
        watch_new_threads()
        _running.append(self)
        try:
            with _profiling(hook):
                yield
                self.was_switched_off = sys.getprofile() is not hook
        finally:
            _running.remove(self)
            threading.setprofile(thread_hook)

    def notice(self, frame: FrameType, event: str, function: Any) -> None:
        if self.culprit:
            return
        if event == "c_call":
            if frame.f_globals is self._namespace and function.__name__ in self._forbids:
                self.culprit = function.__name__
        elif event == "call":
            code = frame.f_code
            if code.co_filename == "<string>" and (original := self._sources.get(names_in(code))):
                self.culprit = f"a copy of {full_name(original)} that `exec` made"
            elif self._is_forbidden(frame, code) and self._for_learner(frame):
                self.culprit = full_name(code)

    def _is_forbidden(self, frame: FrameType, code: CodeType) -> bool:
        if frame.f_globals is self._namespace:
            return is_ours(code) and code not in self._allowed
        return code.co_qualname in self._forbids or (runs_ours(frame) and not self._is_lent(frame, code))

    def _is_lent(self, frame: FrameType, code: CodeType) -> bool:
        """The methods and closures of a check's own module are its props: spies, hooks and fake clocks."""
        is_prop = str(frame.f_globals.get("__name__")).startswith("helpers.course.checks.") and "." in code.co_qualname
        return code in self._allowed or (is_prop and code not in self._references)

    def _for_learner(self, frame: FrameType) -> bool:
        """Looking past third-party frames, was it the learner's code that made this call, rather than ours?"""
        caller = frame.f_back
        while caller is not None:
            if caller.f_globals is self._namespace:
                return True
            if runs_ours(caller):
                return caller.f_code in self._entries
            caller = caller.f_back
        return frame.f_code in self._references  # Another thread was handed this function to run.
