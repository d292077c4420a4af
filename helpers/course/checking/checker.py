"""`check`, as a notebook sees it."""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import wraps
from importlib import import_module
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

from helpers.course.checking.exercise import PUBLIC_SEED, Exercise
from helpers.course.checking.judge import Verdict, judge, rebound
from helpers.course.checking.report import last_line
from helpers.course.checking.settings import standard_settings
from helpers.course.lessons import lesson_slug
from helpers.course.notebook.outline import Outline
from helpers.course.notice import Notice
from helpers.course.repairs import is_repair

SEED_VARIABLE = "DECODELAB_SEED"


class CheckFailed(Notice, AssertionError):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict


@standard_settings()  # A lesson's checks make tensors as they are imported.
def exercises_of(lesson: str) -> dict[str, Exercise]:
    module = import_module(f"helpers.course.checks.{lesson_slug(lesson)}")
    exercises = {exercise.name: exercise for exercise in module.EXERCISES}
    for cell in Outline.of(lesson).cells:
        if cell.exercise in exercises and is_repair(cell.source):
            exercises[cell.exercise] = replace(exercises[cell.exercise], broken=cell.source)
    return exercises


class Checker:
    def __init__(self, lesson: str) -> None:
        self.exercises = exercises_of(lesson)
        self._interrupted: dict[str, object] = {}  # The answers whose last check had to be interrupted.

    def __call__(self, answer: Callable[..., Any], hidden: bool = False) -> None:
        """Raise, with a counterexample, unless `answer` solves its exercise. `hidden` tries it on more inputs."""
        caller = sys._getframe(1)
        verdict = self.verdict(self._name_of(answer, caller), answer, caller.f_globals, hidden)
        if not verdict.passed:
            raise CheckFailed(verdict)
        print(f"{verdict.exercise}: passed{' on the hidden inputs too' if hidden else ''}.")

    def verdict(self, name: str, answer: Callable[..., Any], namespace: dict[str, Any], hidden: bool) -> Verdict:
        seed = (os.environ.get(SEED_VARIABLE) or PUBLIC_SEED) if hidden else None
        verdict = self._judge(name, answer, namespace, seed)
        if verdict.passed or seed in (None, PUBLIC_SEED):
            return verdict
        public = self._judge(name, answer, namespace, PUBLIC_SEED)  # Only a public input may be shown.
        return verdict if public.passed else public

    def _judge(
        self, name: str, answer: Callable[..., Any], namespace: dict[str, Any], seed: str | None, explain: bool = True
    ) -> Verdict:
        self._interrupted.pop(name, None)
        try:
            return judge(self.exercises[name], answer, self.exercises, namespace, seed, explain)
        except KeyboardInterrupt as interrupt:
            line = last_line(interrupt, namespace)
        if line is None:
            raise Notice(f"The check of {name} was interrupted. Run the cell again when you are ready.")
        self._interrupted[name] = answer
        detail = (
            f"Your code was still running at line {line.lineno}:\n  {line.line}\n\n"
            "If that line is in a loop, see whether the loop's condition can ever become false. "
            "Until you run your answer's cell or its check again, the demos use the reference in its place."
        )
        raise CheckFailed(Verdict(name, "stopped", detail))

    def _is_solved(self, name: str, namespace: dict[str, Any]) -> bool:
        if name not in namespace or (name in self._interrupted and self._interrupted[name] is namespace[name]):
            return False
        return self._judge(name, namespace[name], namespace, seed=None, explain=False).passed

    def best(self, *names: str, earlier: object = None) -> SimpleNamespace:
        """For a demo: the learner's function for each name where it passes, and otherwise the reference.

        `earlier` has, as its attributes, the functions to use for those that are borrowed from other lessons.
        """
        chosen, solved = self.choose(names, sys._getframe(1).f_globals, earlier)
        if solved:
            print(f"Running your {', '.join(solved)}.")
        if unsolved := [name for name in chosen if name not in solved]:
            print(f"Running the reference for {', '.join(unsolved)}, until yours passes.")
        return SimpleNamespace(**chosen)

    def choose(
        self, names: Collection[str], namespace: dict[str, Any], earlier: object = None
    ) -> tuple[dict[str, Any], list[str]]:
        """Return a function for each name and for all that it uses, and the names of those that are the learner's."""
        chosen: dict[str, Any] = {}
        solved = []
        for name, exercise in self.exercises.items():  # In lesson order, so that what a function uses comes first.
            if name not in self._with_dependencies(names):
                continue
            stand_ins = exercise.stand_ins(self.exercises)
            parts = {used: chosen.get(used) or getattr(earlier, used, part) for used, part in stand_ins.items()}
            if self._is_solved(name, namespace):
                chosen[name] = _using(namespace[name], namespace, parts)
                solved.append(name)
            else:
                home = vars(sys.modules[exercise.reference.__module__])
                theirs = {used: part for used, part in parts.items() if part is not stand_ins[used]}
                chosen[name] = _using(exercise.reference, home, theirs)
        return chosen, solved

    def _with_dependencies(self, names: Collection[str]) -> set[str]:
        return {found for name in names for found in (name, *self._with_dependencies(self.exercises[name].uses))}

    def _name_of(self, answer: object, caller: FrameType) -> str:
        """Go by the name that the call spells out. The answer may be another exercise's function, or have its name."""
        namespace = caller.f_globals
        bound = [name for name in self.exercises if name in namespace and namespace[name] is answer]
        if written := [name for name in _names_read(caller) if name in bound]:
            return written[-1]
        own = getattr(answer, "__name__", None)  # The call is indirect, as in `check(answers[0])`.
        if own in self.exercises and (own in bound or not bound):
            return own
        if not bound:
            raise Notice(f"check takes one of this lesson's functions, uncalled: {', '.join(self.exercises)}.")
        return bound[0]


def _names_read(frame: FrameType) -> list[str]:
    """The global names in a frame's code, in order, up to the call that the frame is making."""
    steps = (step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti)
    return [step.argval for step in steps if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")]


def _using(function: Callable[..., Any], namespace: dict[str, Any], parts: dict[str, Any]) -> Callable[..., Any]:
    """Return `function`, which finds `parts` among the names of its `namespace` whenever it runs."""
    if not parts or inspect.isclass(function):
        return function

    def resume(generator: Iterator[Any]) -> Iterator[Any]:
        while True:
            with rebound(namespace, parts):
                following = list(islice(generator, 1))
            if not following:
                return
            yield from following

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with rebound(namespace, parts):
            result = function(*args, **kwargs)
        return resume(result) if inspect.isgenerator(result) else result

    return call
