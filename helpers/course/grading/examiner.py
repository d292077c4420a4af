"""Judging a notebook's answers from inside its process, without relying on anything that the notebook can name.

The grader says which exercise to judge and holds the seed, so the notebook's own `check` decides no mark.
"""

from collections.abc import Mapping
from typing import Any

from helpers.course.checking.checker import PUBLIC_SEED, Checker
from helpers.course.checking.exercise import Exercise
from helpers.course.checking.judge import Verdict, judge
from helpers.course.grading.originals import Originals

OVERWRITES = "Your code overwrites `check`, or a part of it. Remove that line."
PATCHES = "Your answer replaces a library's function, or changes the model's weights. Remove that line."


class Examiner:
    """Make it before any of the notebook has run."""

    def __init__(self, exercises: Mapping[str, Exercise], namespace: dict[str, Any]) -> None:
        self._exercises, self._namespace = exercises, namespace
        self._originals = Originals(exercises.values())
        self._last_check: object = None

    def examine(self, name: str, private_seed: str | None) -> Verdict:
        """Undo the notebook's patches and judge its answer. A right answer passes, whatever had been patched."""
        patched = self._originals.restore()
        tampered = self._check_was_replaced() or any(map(_is_part_of_check, patched))
        verdict = self._judge(name, private_seed)
        if self._originals.restore() and verdict.passed:
            # Something was patched during the trial. An import does that only once, and an answer does it every time.
            verdict = self._judge(name, private_seed)
            if self._originals.restore():
                return Verdict(name, "not allowed", PATCHES)
        return Verdict(name, "not allowed", OVERWRITES) if tampered and not verdict.passed else verdict

    def _judge(self, name: str, private_seed: str | None) -> Verdict:
        if name not in self._namespace:
            raise NameError(f"name {name!r} is not defined")
        answer = self._namespace[name]
        for seed in [private_seed] if private_seed else [None, PUBLIC_SEED]:
            verdict = judge(self._exercises[name], answer, self._exercises, self._namespace, seed)
            if not verdict.passed:
                break
        return verdict

    def _check_was_replaced(self) -> bool:
        """Since the last trial. A mere variable named `check` doesn't count."""
        before, found = self._last_check, self._namespace.get("check")
        self._last_check = found
        return found is not before and callable(found) and type(found) is not Checker


def _is_part_of_check(module: str) -> bool:
    return module.startswith(("helpers.course.checking.", "helpers.course.checks."))
