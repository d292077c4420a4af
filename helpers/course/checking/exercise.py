"""What an author writes to define an exercise."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

PUBLIC_SEED = "public"
"""Draws the hidden inputs that learners can try. An instructor's own seed draws others."""

Case = tuple[Any, ...]
"""The arguments of one call. Tensors and containers are copied for each call; other objects are shared."""


@dataclass(frozen=True)
class Mistake:
    name: str
    explanation: str
    """What was done, and what it would do to a real model."""
    function: Callable[..., Any]
    """An answer that makes this mistake and no other. A learner's is recognised by behaving like it."""


def mistake(name: str) -> Callable[[Callable[..., Any]], Mistake]:
    """Decorate a wrong answer whose docstring explains it to the learner."""
    return lambda function: Mistake(name, " ".join(str(function.__doc__).split()), function)


class Mistakes(list[Mistake]):
    """One exercise's mistakes, in the order in which they are written. Call it as you would `mistake`, to add one."""

    def __call__(self, name: str) -> Callable[[Callable[..., Any]], Mistake]:
        def add(function: Callable[..., Any]) -> Mistake:
            self.append(mistake(name)(function))
            return self[-1]

        return add


@dataclass(frozen=True, kw_only=True)
class Exercise:
    reference: Callable[..., Any]
    """The right answer. Its name is the exercise's."""
    examples: Sequence[Case]
    """Chosen cases, smallest first: a learner is shown the first that fails."""
    draw: Callable[[random.Random], Case]
    """Makes a random case. Every right answer must agree on it, so it stays clear of rounding ties."""
    mistakes: Sequence[Mistake]
    draws: int = 16
    """How many cases the hidden check draws. The visible one draws a quarter as many."""
    run: Callable[..., Any] | None = None
    """`run(answer, *case)` returns what is compared, if not simply `answer(*case)`. A dict names its parts."""
    shown: Callable[..., Mapping[str, Any]] | None = None
    """`shown(*case)` returns the inputs as the learner should see them, when that is not simply by argument."""
    note: str = ""
    """A line that helps to read the counterexample."""
    tolerance: float = 1e-4
    uses: Sequence[str] = ()
    """Earlier exercises that the answer may call. They are rebound to their references while it is checked."""
    borrows: Sequence[Callable[..., Any]] = ()
    """References from earlier lessons that the answer may call, by their own names. They are rebound likewise."""
    forbids: Sequence[str] = ()
    """Built-ins that would miss the point: a C function's name, or a Python function's qualified name."""
    lends: Sequence[Any] = field(default=())
    """Classes and functions of `helpers` that the answer may call, besides its arguments."""
    strict: bool = False
    """Whether the answer must also return the reference's types, and change no argument that the reference doesn't."""
    broken: str = ""
    """For a repair, the answer cell as the learner gets it. `exercises_of` reads it from the notebook."""

    @property
    def name(self) -> str:
        return self.reference.__name__

    def stand_ins(self, lesson: Mapping[str, "Exercise"]) -> dict[str, Any]:
        """The reference for each name that the answer may call."""
        return {part.__name__: part for part in self.borrows} | {name: lesson[name].reference for name in self.uses}

    def cases(self, hidden_seed: str | None = None) -> list[Case]:
        """The visible cases or, given a seed, the hidden ones."""
        rng = random.Random(f"{self.name}/{hidden_seed}")
        if hidden_seed is None:
            return [*self.examples, *(self.draw(rng) for _ in range(self.draws // 4))]
        return [self.draw(rng) for _ in range(self.draws)]

    def inputs(self, case: Case) -> Mapping[str, Any]:
        if self.shown:
            return self.shown(*case)
        names = list(inspect.signature(self.run or self.reference).parameters)
        return dict(zip(names[1:] if self.run else names, case, strict=False))


def strictly(*exercises: Exercise) -> list[Exercise]:
    """Make each of a lesson's exercises `strict`."""
    return [replace(exercise, strict=True) for exercise in exercises]


class Unmet(Exception):
    """Raised by a `run`, or by an object that it lends, to tell the learner directly what is wrong."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Unmet(complaint)


def require_tensor(value: object, shape: Sequence[int], what: str = "The result") -> Tensor:
    """For a `run` that must look inside a result before it can be compared."""
    if not isinstance(value, Tensor):
        raise Unmet(f"{what} should be a tensor, and is {'None' if value is None else 'a ' + type(value).__name__}.")
    require(value.shape == tuple(shape), f"{what} should have shape {list(shape)}, and has {list(value.shape)}.")
    return value
