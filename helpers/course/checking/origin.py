"""Telling the code of `helpers` from a learner's, however it has been renamed, wrapped or copied."""

import inspect
import os
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_PACKAGE = Path(__file__).parents[2]
_PREFIX = f"{_PACKAGE}{os.sep}"


def is_ours(code: CodeType) -> bool:
    """Go by the code's file. A function's name and its module's name are both easy to change."""
    return code.co_filename.startswith(_PREFIX)


def runs_ours(frame: FrameType) -> bool:
    """A method that `dataclass` writes has no file, so for a frame the module's name counts too."""
    return is_ours(frame.f_code) or str(frame.f_globals.get("__name__")).partition(".")[0] == "helpers"


def full_name(code: CodeType) -> str:
    """Such as "helpers.decoding.padding.left_pad"."""
    if not is_ours(code):
        return code.co_qualname
    return ".".join([*Path(code.co_filename).relative_to(_PACKAGE.parent).with_suffix("").parts, code.co_qualname])


def names_in(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The names that code uses, in order. They stay the same when its source is compiled again."""
    return code.co_varnames, code.co_names


def code_of(thing: Any, inherited: bool = True) -> frozenset[CodeType]:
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
    return frozenset().union(*map(code_of, members))
