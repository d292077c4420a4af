"""A record of the functions and data that a verdict rests on, so that a notebook's patches to them can be undone."""

import builtins
import math
import random
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from helpers.course.checking.exercise import Exercise

_LIBRARIES = (builtins, math, sys, torch, torch.nn.functional)
_LIBRARY_CLASSES = (torch.Tensor, random.Random)
_MISSING = object()


@dataclass
class _Attributes:
    """What one module, class or object held."""

    owner: Any
    module: str
    values: dict[str, Any]
    parents: Sequence[Any] = ()
    """Where a name that the owner lacks is looked up: `builtins` for a module, and its bases for a class."""

    def restore(self) -> bool:
        """Put back replaced attributes, and remove new ones that hide an inherited name. Return whether any were."""
        now: Any = vars(self.owner)
        replaced = [name for name, value in self.values.items() if now.get(name, _MISSING) is not value]
        added = now.keys() - self.values.keys() if self.parents else ()
        hiding = [name for name in added if self._hides(name, now[name])]
        for name in replaced:
            if isinstance(self.owner, type):
                setattr(self.owner, name, self.values[name])
            else:
                now[name] = self.values[name]  # An exercise is frozen against `setattr`.
        for name in hiding:
            delattr(self.owner, name)
        return bool(replaced or hiding)

    def _hides(self, name: str, value: Any) -> bool:
        inherited = next((vars(parent)[name] for parent in self.parents if name in vars(parent)), None)
        return callable(inherited) and inherited is not value


class Originals:
    """Covers the loaded modules of `helpers`, a lesson's exercises and models, and the libraries that checks use."""

    def __init__(self, exercises: Collection[Exercise]) -> None:
        arguments = (argument for exercise in exercises for case in exercise.examples for argument in case)
        models = {argument for argument in arguments if isinstance(argument, torch.nn.Module)}
        self._weights = [(w, w.detach().clone()) for model in models for w in model.parameters() if w.is_cpu]
        self._attributes: list[_Attributes] = []
        self._code: list[tuple[FunctionType, Any]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        for module in _LIBRARIES:  # These come first, since restoring the rest relies on the built-ins.
            functions = {name: value for name, value in vars(module).items() if callable(value)}
            self._attributes.append(_Attributes(module, module.__name__, functions))
        for cls in _LIBRARY_CLASSES:
            self._record_class(cls)
        for name, module in list(sys.modules.items()):
            if name.startswith("helpers."):
                self._record_ours(module)
        for exercise in exercises:
            self._attributes.append(_Attributes(exercise, Exercise.__module__, dict(vars(exercise))))
            self._lists += [(field, list(field)) for field in vars(exercise).values() if isinstance(field, list)]

    def restore(self) -> set[str]:
        """Undo every patch, and return the names of the modules whose parts had been patched."""
        patched = {attributes.module for attributes in self._attributes if attributes.restore()}
        for function, code in self._code:
            if function.__code__ is not code:
                function.__code__ = code
                patched.add(function.__module__)
        for items, original in self._lists:
            if list(map(id, items)) != list(map(id, original)):
                items[:] = original
                patched.add(Exercise.__module__)
        for weight, values in self._weights:  # An answer and its reference are handed the same model.
            if not torch.allclose(weight.data, values.to(weight.dtype), rtol=0, atol=0, equal_nan=True):
                weight.data.copy_(values)
                patched.add(Exercise.__module__)
        return patched

    def _record_ours(self, module: ModuleType) -> None:
        self._attributes.append(_Attributes(module, module.__name__, dict(vars(module)), [builtins]))
        for value in vars(module).values():
            if type(value) is FunctionType and value.__module__ == module.__name__:
                self._code.append((value, value.__code__))
            elif isinstance(value, type) and value.__module__ == module.__name__:
                self._record_class(value)

    def _record_class(self, cls: type) -> None:
        self._attributes.append(_Attributes(cls, cls.__module__, dict(vars(cls)), cls.__mro__[1:]))
