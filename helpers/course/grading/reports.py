"""What the instructor reads: grades.csv, and the class's report."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from helpers.course.grading.changes import Change
from helpers.course.grading.class_list import description
from helpers.course.grading.copying import copied
from helpers.course.grading.feedback import has_page
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.notices import Notice
from helpers.course.grading.pages import render
from helpers.course.grading.rows import Row
from helpers.course.grading.spreadsheet import csv_bytes
from helpers.course.grading.storage import write

COLUMNS = ("student", "lesson", "score", "max_score", "status", "reason", "late", "hours_late", "roster", "nbgrader_id")
BINS = 10


def write_grades(root: Path, rows: Sequence[Row]) -> None:
    write(root / "grades.csv", csv_bytes([COLUMNS, *map(_cells, rows)]))


def _cells(row: Row) -> list[str]:
    return [
        row.student.label,
        row.lesson,
        f"{row.entry.score:g}",
        f"{row.max_score:g}",
        row.status,
        row.reason,
        {None: "", True: "yes", False: "no"}[row.late],
        str(row.hours_late or ""),
        description(row.student.person),
        row.student.id,
    ]


def write_report(root: Path, rows: Sequence[Row], notices: Sequence[Notice], changes: Sequence[Change]) -> None:
    by_lesson = defaultdict(list)
    for row in rows:
        by_lesson[row.lesson].append(row)
    released = {name: Lesson.read(name, root / "release") for name in by_lesson}
    summaries = [_summary(own) | {"copies": _copies(released[name], own)} for name, own in by_lesson.items()]
    page = render("report.html", lessons=summaries, notices=notices, changes=changes, has_page=has_page)
    write(root / "report.html", page)


def _copies(lesson: Lesson, rows: list[Row]) -> list[tuple[Row, list[str]]]:
    """Each student with answers that are the published ones, most first."""
    found = [(row, exercises) for row in rows if (exercises := copied(lesson, row.record.marks))]
    return sorted(found, key=lambda pair: -len(pair[1]))


def _summary(rows: list[Row]) -> dict[str, Any]:
    graded = [row for row in rows if row.outcome == "graded"]
    scores, most = [row.entry.score for row in graded], rows[0].max_score
    bins = Counter(min(BINS, int(BINS * score / (most or 1))) for score in scores)
    by_exercise, by_mistake = defaultdict(list), defaultdict(list)
    for row in graded:
        for mark in row.record.marks:
            by_exercise[mark.exercise].append(mark)
            if mark.mistake:
                by_mistake[mark.exercise, mark.mistake].append((row, mark))
    exercises = [
        {"name": name, "counts": Counter(mark.status for mark in marks), "total": len(marks)}
        for name, marks in sorted(by_exercise.items(), key=lambda item: sum(m.status == "passed" for m in item[1]))
    ]
    mistakes = [
        {
            "exercise": exercise,
            "name": name,
            "students": [row.student.name or row.student.label for row, _ in made],
            "explanation": made[0][1].explanation,
        }
        for (exercise, name), made in sorted(by_mistake.items(), key=lambda item: -len(item[1]))
    ]
    return {
        "name": rows[0].lesson,
        "rows": rows,
        "outcomes": Counter(row.outcome for row in rows),
        "max_score": most,
        "median": statistics.median(scores or [0]),
        "mean": statistics.fmean(scores or [0]),
        "spread": [bins[index] for index in range(BINS + 1)],
        "exercises": exercises,
        "mistakes": mistakes,
    }
