"""What an answer did on one input: its result beside the right one, or the line on which it stopped."""

import ast
import inspect
import textwrap
import traceback
from typing import Any

from helpers.course.checking.attempt import Outcome
from helpers.course.checking.crashes.scene import UNKNOWN, Operand, Scene
from helpers.course.checking.describing import describe
from helpers.course.checking.drawing import Words, draw, table
from helpers.course.checking.endless import Endless
from helpers.course.checking.evidence import Evidence
from helpers.course.checking.source import quote

LONGEST_ERROR = 300  # Characters of an error's own words.
LONGEST_LABEL = 30  # Characters of code that label a value.
NEVER_ENDS = "The check stopped a loop that did not end. See which line of the loop should bring it closer to its end."


def counterexample(evidence: Evidence, index: int, scene: Scene | None) -> list[str]:
    """Return paragraphs. `scene` is the answer's frame, if it stopped inside code whose source is known."""
    exercise, expected, actual = evidence.exercise, evidence.expected[index], evidence.actual[index]
    inputs = exercise.inputs(evidence.cases[index])
    if evidence.breach:
        paragraphs = ["\n".join(draw(inputs)), "Your values are right."]
    elif actual.error is None:
        paragraphs = ["\n".join(draw(inputs, (expected.value, actual.value), exercise.tolerance)), exercise.note]
    else:
        paragraphs = ["\n".join(draw(inputs)), _where(actual, scene, evidence.namespace)]
        paragraphs += [_values(scene)] if scene else []
        paragraphs += [] if actual.crashed else [str(actual.error)]
        paragraphs += [NEVER_ENDS] if isinstance(actual.error, Endless) else []
    if actual.printed.strip():
        paragraphs.append(f"It printed:\n{textwrap.indent(actual.printed.rstrip(), '  ')}")
    return [paragraph for paragraph in paragraphs if paragraph]


def own_words(error: BaseException) -> str:
    """For a crash whose cause no rule sees."""
    return f"The error says: {textwrap.shorten(str(error), LONGEST_ERROR, placeholder=' ...')}" if str(error) else ""


def last_line(error: BaseException, namespace: dict[str, Any] | None) -> traceback.FrameSummary | None:
    """The learner's last line on the way to the error, if it passed through their code."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is namespace]
    return traceback.StackSummary.extract(iter(frames))[-1] if frames else None


def _where(actual: Outcome, scene: Scene | None, namespace: dict[str, Any] | None) -> str:
    assert actual.error is not None
    happened = f"raised {type(actual.error).__name__}" if actual.crashed else "was stopped"
    if isinstance(actual.error, Endless):
        happened = "was still running"
    if scene:
        return f"Your code {happened} at {scene.source.place(scene.node)}:\n  {scene.source.line(scene.node)}"
    if line := last_line(actual.error, namespace):
        return f"Your code {happened} at line {line.lineno}" + (f":\n  {line.line}" if line.line else ".")
    return f"Calling your function, or using its result, {happened}." if actual.crashed else ""


def _values(scene: Scene) -> str:
    """The values that the failed expression was given, without those that the line itself spells out."""
    operands = scene.operands()
    if isinstance(scene.node, ast.While):  # The variables of its condition say why it goes on.
        operands = [scene.operand(node) for node in ast.walk(scene.node.test) if isinstance(node, ast.Name)]
    shown = {_label(operand): Words(describe(operand.value)) for operand in operands if _is_data(operand)}
    return "\n".join(table(list(shown.items())))


def _label(operand: Operand) -> str:
    return quote(operand.node, LONGEST_LABEL).strip("`")


def _is_data(operand: Operand) -> bool:
    is_literal = not any(isinstance(part, ast.Name) for part in ast.walk(operand.node))
    is_tool = callable(operand.value) and isinstance(operand.node, ast.Name)
    return not (is_literal or is_tool or inspect.ismodule(operand.value) or operand.value is UNKNOWN)
