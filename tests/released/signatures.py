"""Signatures as text without annotations, such as "(text, limit=256, *, seed=None)", and when a new one breaks."""

import ast
import inspect
from pathlib import PurePath


class Source(str):
    """Shown as it is, without quotes."""

    __repr__ = str.__str__


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _default(value):
    """A default that is a function, or that a dataclass makes afresh, is written `...`."""
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, PurePath):
        return value.as_posix()
    return Source("...") if repr(value).startswith("<") else value


def signature_in_source(definition):
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(definition.args)})"


def breaks(old, new):
    """Say how a call that fits the signature `old` could fail, or mean something else, under `new`."""
    old, new = (ast.parse(f"def function{text}: pass").body[0].args for text in (old, new))
    old_defaults, new_defaults = _defaults(old), _defaults(new)
    new_positions = _names(new.posonlyargs + new.args)
    problems = []
    for position, name in enumerate(_names(old.posonlyargs + old.args)):
        if new_positions[position : position + 1] != [name]:
            problems.append(f"{name} is no longer argument {position + 1}")
    for name in _names(old.args + old.kwonlyargs):
        if name not in _names(new.args + new.kwonlyargs):
            problems.append(f"{name} is no longer a keyword")
    for name, default in new_defaults.items():
        if name not in old_defaults and default is None:
            problems.append(f"{name} is new and required")
        elif old_defaults.get(name) not in (None, default):
            problems.append(f"the default of {name} was {old_defaults[name]}, and is {default or 'gone'}")
    if old.vararg and not (new.vararg and len(new_positions) == len(old.posonlyargs + old.args)):
        problems.append(f"*{old.vararg.arg} is gone or has moved")
    return problems  # **options may become named parameters: options.py holds what travels through it.


def _names(arguments):
    return [argument.arg for argument in arguments]


def _defaults(arguments):
    """The source of each parameter's default, or None if it is required."""
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = _names(positional + arguments.kwonlyargs)
    return {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
