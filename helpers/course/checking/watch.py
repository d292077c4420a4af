"""Noticing when an answer hands its work to `helpers`, or to a built-in that would miss the point.

This keeps an honest learner on the path. It is no defence against one who sets out to defeat it.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, update_wrapper
from types import CodeType, FrameType
from typing import Any

_HARNESS = {f"helpers.course.checking.{name}" for name in ("watch", "attempt")}  # Where `print` goes, for one.


@contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous)


def unwatched() -> Any:
    """A context for tracing and compiling, which make too many calls to watch. Pass them `inspect.unwrap(answer)`."""
    return _profiling(None)


class Watch:
    """Records the first forbidden call made on behalf of the code in `namespace`."""

    def __init__(
        self, namespace: dict[str, Any], forbids: Sequence[str], allowed: Iterable[Any], references: Iterable[Any]
    ) -> None:
        self._namespace, self._forbids = namespace, {*forbids, "setprofile"}
        self._allowed = {code for thing in allowed for code in _code_of(thing)}
        self._references = {code for thing in references for code in _code_of(thing, inherited=False)}
        self._entry: CodeType | None = None
        self.culprit = ""

    def wrap(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Return `answer` behind a frame that counts as the learner's, since it may be a bare alias of a reference."""
        if inspect.isclass(answer):
            borrowed = [base for base in answer.__mro__ if self._references & _code_of(base, inherited=False)]
            self.culprit = self.culprit or next((f"{base.__module__}.{base.__name__}" for base in borrowed), "")
            return answer

        def enter(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                self._allowed |= _code_of(argument if inspect.isroutine(argument) else type(argument))
            result = answer(*args, **kwargs)
            if inspect.isgenerator(result) and result.gi_code in self._references:  # It has yet to make any call.
                self.culprit = self.culprit or f"the reference {result.__name__}"
            return result

        self._entry = enter.__code__
        return update_wrapper(enter, answer)

    def running(self) -> Any:
        return _profiling(self._notice)

    def _notice(self, frame: FrameType, event: str, function: Any) -> None:
        if self.culprit:
            return
        if event == "c_call":
            if frame.f_globals is self._namespace and function.__name__ in self._forbids:
                self.culprit = function.__name__
        elif event == "call" and frame.f_globals is not self._namespace:
            code, module = frame.f_code, _module(frame)
            if code.co_qualname in self._forbids and self._for_learner(frame):
                self.culprit = code.co_qualname
            elif _is_ours(module) and not self._is_lent(code, module) and self._for_learner(frame):
                self.culprit = f"{module}.{code.co_qualname}"

    def _is_lent(self, code: CodeType, module: str) -> bool:
        """The methods and closures of a check's own module are its props: spies, hooks and fake clocks."""
        is_prop = module.startswith("helpers.course.checks.") and "." in code.co_qualname
        return code in self._allowed or module in _HARNESS or (is_prop and code not in self._references)

    def _for_learner(self, frame: FrameType) -> bool:
        """Looking past third-party frames, was it the learner's code that made this call, rather than ours?"""
        caller = frame.f_back
        while caller is not None:
            if caller.f_globals is self._namespace or caller.f_code is self._entry:
                return True
            if _is_ours(_module(caller)):
                return False
            caller = caller.f_back
        return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "helpers"


def _code_of(thing: Any, inherited: bool = True) -> frozenset[CodeType]:
    """The code of a function, or of a class's methods and properties."""
    if inspect.isclass(thing):
        return frozenset().union(*map(_own_code, thing.__mro__ if inherited else [thing]))
    function = inspect.unwrap(getattr(thing, "fget", thing))
    return frozenset({function.__code__} if inspect.isfunction(function) or inspect.ismethod(function) else ())


@cache
def _own_code(cls: type) -> frozenset[CodeType]:
    members = (
        m for m in vars(cls).values() if inspect.isfunction(m) or isinstance(m, property | classmethod | staticmethod)
    )
    return frozenset().union(*map(_code_of, members))
