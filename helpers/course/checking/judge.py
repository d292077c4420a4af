"""From an answer to a verdict that a learner can act on."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from helpers.course.checking.attempt import Outcome, attempt, without_logging
from helpers.course.checking.drawing import clues, draw
from helpers.course.checking.exercise import Case, Exercise, Mistake, Unmet
from helpers.course.checking.settings import standard_settings
from helpers.course.checking.watch import Watch

RESEMBLANCE = 0.6  # A mistake is named when it behaves like the answer on this share of the cases that either fails.


@dataclass(frozen=True)
class Verdict:
    exercise: str
    status: Literal["passed", "not written yet", "not allowed", "not yet"]
    detail: str = ""
    mistake: str | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        return f"{self.exercise}: {self.status}.\n\n{self.detail}".strip()


@standard_settings()
@without_logging()
def judge(
    exercise: Exercise,
    answer: Callable[..., Any],
    lesson: Mapping[str, Exercise],
    namespace: dict[str, Any] | None = None,
    hidden_seed: str | None = None,
) -> Verdict:
    """Judge `answer` on the visible cases or, given a seed, the hidden ones. `namespace` holds the learner's code."""
    cases = exercise.cases(hidden_seed)
    earlier = exercise.stand_ins(lesson)
    references = [other.reference for other in lesson.values()]
    watch = Watch(namespace or {}, exercise.forbids, [*earlier.values(), *exercise.lends], references)
    watched = answer if namespace is None else watch.wrap(answer)
    with rebound(namespace or {}, earlier), watch.running():
        actual = [attempt(exercise, watched, case) for case in cases]

    if all(isinstance(outcome.error, NotImplementedError) for outcome in actual):
        cure = "Replace `raise NotImplementedError()` with your code, run that cell, and then this one."
        return Verdict(exercise.name, "not written yet", cure)
    if watch.culprit:
        reason = f"Your answer calls {watch.culprit}, which does the work that this exercise is about. Write that part."
        return Verdict(exercise.name, "not allowed", _wrap(reason))

    expected = [attempt(exercise, exercise.reference, case) for case in cases]
    for outcome in expected:
        if outcome.error is not None:
            raise RuntimeError(f"The reference for {exercise.name} fails on one of its own cases.") from outcome.error
    failing = _failing(exercise, expected, actual)
    if not failing and watch.was_switched_off:
        reason = "Your answer switches off Python's profiler, which this check uses. Take the profiling out of it."
        return Verdict(exercise.name, "not allowed", _wrap(reason))
    if not failing:
        return Verdict(exercise.name, "passed")
    found, index = _recognise(exercise, cases, expected, actual) or (None, min(failing))
    detail = _counterexample(exercise, cases[index], expected[index], actual[index], namespace)
    if found:
        detail += "\n\n" + _wrap(f"Mistake: {found.name}.") + "\n" + _wrap(found.explanation)
    elif actual[index].error is None:
        remarks = clues(expected[index].value, actual[index].value, exercise.tolerance)
        if right := len(cases) - len(failing):
            remarks.append(f"You are right on {right} of the {len(cases)} inputs. What is special about this one?")
        detail += "\n\n" * bool(remarks) + "\n".join(map(_wrap, remarks))
    return Verdict(exercise.name, "not yet", detail, found.name if found else None)


@contextmanager
def rebound(namespace: dict[str, Any], names: Mapping[str, Any]) -> Iterator[None]:
    """Bind some of the learner's names to other things for a while."""
    before = {name: namespace[name] for name in names if name in namespace}
    namespace.update(names)
    try:
        yield
    finally:
        for name in names:
            namespace.pop(name, None)
        namespace.update(before)


def _failing(exercise: Exercise, expected: list[Outcome], outcomes: list[Outcome]) -> set[int]:
    return {index for index, right in enumerate(expected) if not right.matches(outcomes[index], exercise.tolerance)}


def _recognise(
    exercise: Exercise, cases: list[Case], expected: list[Outcome], actual: list[Outcome]
) -> tuple[Mistake, int] | None:
    """Return the known mistake that behaves most like the answer, and the smallest case that shows it."""
    failing = _failing(exercise, expected, actual)
    candidates = []
    for known in exercise.mistakes:
        outcomes = [attempt(exercise, known.function, case) for case in cases]
        alike = failing - _failing(exercise, outcomes, actual)
        share = len(alike) / len(failing | _failing(exercise, expected, outcomes))
        if share >= RESEMBLANCE:
            candidates.append((share, known, min(alike)))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _counterexample(
    exercise: Exercise, case: Case, expected: Outcome, actual: Outcome, namespace: dict[str, Any] | None
) -> str:
    inputs, error = exercise.inputs(case), actual.error
    if error is None:
        lines = draw(inputs, (expected.value, actual.value), exercise.tolerance)
        lines += ["", _wrap(exercise.note)] if exercise.note else []
    elif isinstance(error, Unmet):
        lines = [*draw(inputs), "", _wrap(str(error))]
    else:
        summary, line = f"{type(error).__name__}: {str(error)[:400]}", actual.line_in(namespace)
        lead = "Calling your function, or using its result, raised" if line is None else "Your code raised"
        lines = [*draw(inputs), "", _wrap(f"{lead} {summary}"), *([f"  at: {line}"] if line else [])]
    if actual.printed.strip():
        lines += ["", "It printed:", textwrap.indent(actual.printed.rstrip(), "  ")]
    return "\n".join(lines)


def _wrap(text: str) -> str:
    return textwrap.fill(text, width=96, break_long_words=False, break_on_hyphens=False)
