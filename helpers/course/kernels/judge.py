"""From a kernel to a verdict, with no GPU."""

from functools import partial
from typing import Any

from triton.runtime.jit import JITFunction

from helpers.course.checking.attempt import attempt
from helpers.course.checking.diagnosis import recognise
from helpers.course.checking.drawing import clues, draw
from helpers.course.checking.evidence import Evidence
from helpers.course.checking.judge import Verdict
from helpers.course.checking.report import counterexample
from helpers.course.checking.settings import standard_settings
from helpers.course.kernels.compiler import Compiled
from helpers.course.kernels.crashes import PRINT, explain_crash, explain_refusal
from helpers.course.kernels.exercise import KernelExercise
from helpers.course.kernels.interpreter import Interpreted
from helpers.course.kernels.memory import Fault

NOT_WRITTEN = "It earns no points, so you can go on. To try it, replace `raise NotImplementedError()` with your code."
NO_OTHER = Fault(
    "masked load without other",
    "Where its mask is false, `tl.load` gives undefined numbers, which this check sets to NaN. They reached your "
    "result. Say what those elements should hold, with `other=`.",
)


@standard_settings()
def judge_kernel(exercise: KernelExercise, kernel: Any) -> Verdict:
    cases, actual = exercise.cases(), []
    answer = partial(exercise.launch, Interpreted(kernel, exercise.outputs))
    for case in cases:
        actual.append(outcome := attempt(exercise, answer, case))
        if isinstance(outcome.error, NotImplementedError) and not outcome.error.args:
            return Verdict(exercise.name, "not written yet", NOT_WRITTEN)
        if outcome.error is not None:
            inputs = "\n".join(draw(exercise.inputs(case)))
            printed = f"It printed:\n{outcome.printed.rstrip()}".replace("\n", "\n  ") if outcome.printed else ""
            name = outcome.error.name if isinstance(outcome.error, Fault) else None
            return _not_yet(exercise, [inputs, *explain_crash(outcome.error, kernel), printed], name)

    evidence = Evidence.of(exercise, answer, None, cases, actual)
    refusal = _refusal(exercise, kernel)
    if not evidence.failing:
        return _not_yet(exercise, refusal) if refusal else Verdict(exercise.name, "passed")

    first = evidence.failing[0]
    shown = counterexample(evidence, first, scene=None)
    with_zeros = partial(exercise.launch, Interpreted(kernel, exercise.outputs, undefined=0))
    if not evidence.run(with_zeros, first).matches(actual[first], exercise.tolerance):
        return _not_yet(exercise, [*shown, str(NO_OTHER)], NO_OTHER.name)
    if match := recognise(evidence):
        return _not_yet(exercise, [*shown, str(match)], match.mistake.name if match.is_certain else None)
    if refusal and PRINT not in refusal:  # Such as `if` on a tile, which the interpreter takes as true.
        return _not_yet(exercise, [*shown, *refusal])
    remarks = clues(evidence.expected[first].value, actual[first].value, exercise.tolerance)
    advice = "" if actual[first].printed else "To see a tile's numbers, `print` it inside the kernel."
    return _not_yet(exercise, [*shown, *remarks, advice])


def _refusal(exercise: KernelExercise, kernel: Any) -> list[str]:
    if not isinstance(kernel, JITFunction):  # TRITON_INTERPRET=1 has switched the compiler off.
        return []
    try:
        exercise.launch(Compiled(kernel), *exercise.examples[-1])
    except Exception as error:
        return explain_refusal(error, kernel)
    return []


def _not_yet(exercise: KernelExercise, paragraphs: list[str], mistake: str | None = None) -> Verdict:
    return Verdict(exercise.name, "not yet", "\n\n".join(filter(None, paragraphs)), mistake)
