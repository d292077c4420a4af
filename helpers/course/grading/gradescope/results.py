"""Gradescope's results.json."""

import json
from collections.abc import Sequence
from pathlib import Path

from nbgrader.utils import is_grade, is_task

from helpers.course.grading.gradescope.worker import Outcome
from helpers.course.grading.lesson import Lesson, grade_id, is_test


def hand_marked(lesson: Lesson) -> dict[str, float]:
    """The points of each question that has no test."""
    cells = [cell for cell in lesson.notebook.cells if (is_grade(cell) or is_task(cell)) and not is_test(cell)]
    return {str(grade_id(cell)): cell.metadata.nbgrader.points for cell in cells}


def write(path: Path, lesson: Lesson, outcomes: Sequence[Outcome], message: str, visibility: str) -> None:
    """Every format is "text". Gradescope would otherwise render the message, with its file names, as HTML."""
    if questions := hand_marked(lesson):
        listing = ", ".join(f"{name} (out of {points:g})" for name, points in questions.items())
        message += f"\n\nMarked by hand, and not part of this score: {listing}."
    tests = [
        {
            "name": outcome.exercise,
            "name_format": "text",
            "score": outcome.points,
            "max_score": outcome.max_points,
            "output": _storable(outcome.message),
            "output_format": "text",
            "visibility": visibility,
        }
        for outcome in outcomes
    ]
    results = {
        "score": sum(outcome.points for outcome in outcomes),
        "output": _storable(message),
        "output_format": "text",
        "stdout_visibility": "hidden",
        "tests": tests,
    }
    path.write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")


def _storable(text: str) -> str:
    """Replace NUL and lone surrogates, which many JSON readers and databases reject."""
    return text.replace("\0", "?").encode(errors="replace").decode()
