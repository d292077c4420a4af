"""`decodelab check`: a learner scores their own notebooks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from helpers.course.grading import process
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.reading import MAX_NOTEBOOK_BYTES, read_cells, recognise
from helpers.course.grading.scoring import Mark, score
from helpers.course.lessons import START_PAGE, lesson_names
from helpers.errors import UsageError, blaming


@dataclass(frozen=True)
class Result:
    path: Path
    lesson: str
    marks: list[Mark]

    def rows(self) -> list[dict[str, Any]]:
        fields = ("exercise", "points", "max_points", "message")
        return [{"lesson": self.lesson} | {field: getattr(mark, field) for field in fields} for mark in self.marks]


def check(paths: Sequence[Path], limits: process.Limits, remarks: Console) -> Iterator[Result]:
    """Score each notebook. In a folder, one that is no lesson is passed over, unless it is named as one."""
    lessons = [Lesson.read(name) for name in lesson_names()]
    work = []
    for path in dict.fromkeys(found for given in paths for found in _notebooks(given)):
        try:
            with blaming(str(path)):
                cells = read_cells(_read(path))
                work.append((path, recognise(cells, path.name, lessons), cells))
        except UsageError as error:
            if path in paths:
                raise
            remarks.print(Text(f"Not checked: {error}"), soft_wrap=True)
            if lesson := next((lesson for lesson in lessons if lesson.name == path.stem), None):
                marks = [Mark(name, 0, most, "unreadable", str(error)) for name, most in lesson.points.items()]
                yield Result(path, lesson.name, marks)
    if not work:
        raise UsageError(f"No lesson can be read in {', '.join(map(str, paths))}; pass a notebook or its folder.")
    process.prepare(lesson for _, lesson, _ in work)
    for path, lesson, cells in work:
        with remarks.status(Text(f"Checking {path}")):
            marks = score(lesson, cells, limits).marks
        yield Result(path, lesson.name, marks)


def _notebooks(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = []
    for folder, folders, files in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]  # .ipynb_checkpoints, and .venv.
        found += [Path(folder, name) for name in files if name.endswith(".ipynb") and not name.startswith(".")]
    return sorted(path for path in found if path.name != START_PAGE)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_NOTEBOOK_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}; pass a lesson's notebook, or a folder of them.") from None


def show(result: Result, console: Console) -> None:
    table = Table("Exercise", Column("Points", justify="right", no_wrap=True), "Result", box=None, pad_edge=False)
    for mark in result.marks:
        colour = "green" if mark.status == "passed" else "" if mark.status == "not written yet" else "red"
        table.add_row(mark.exercise, f"{mark.points:g}/{mark.max_points:g}", Text(mark.summary, colour))
    console.print(Text(f"{result.lesson}: {_total(result.marks)}", "bold") + Text(f"  {result.path}"), soft_wrap=True)
    console.print(table, "")


def conclude(results: Sequence[Result], console: Console) -> None:
    if len(results) > 1:
        console.print(Text(f"In all: {_total([mark for result in results for mark in result.marks])}.\n", "bold"))
    failed = [(result, mark) for result in results for mark in result.marks if mark.status != "passed"]
    if not failed:
        console.print("Full marks.")
        return
    result, mark = min(failed, key=lambda pair: pair[1].status == "not written yet")
    console.print(Text(f"First thing to fix, in {result.lesson}:\n", "bold"))
    console.print(Text(mark.message), soft_wrap=True)
    if mark.status == "not written yet":
        console.print("If you have written it, save the notebook: this command reads the file.")


def _total(marks: Sequence[Mark]) -> str:
    return f"{sum(mark.points for mark in marks):g} of {sum(mark.max_points for mark in marks):g} points"
