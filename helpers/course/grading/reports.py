"""What comes out: grades.csv, a feedback page for each submission, and the class's report."""

import csv
import io
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from helpers.course.grading import roster
from helpers.course.grading.course_folder import CourseFolder, Entry
from helpers.course.grading.records import Record, Records, write
from helpers.course.grading.scoring import Mark
from helpers.course.grading.uploads import SECRET, TIMESTAMP

COLUMNS = ("student", "lesson", "score", "max_score", "status", "reason", "late", "hours_late", "roster", "nbgrader_id")
BINS = 10

_pages = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_pages.filters["number"] = lambda value: f"{round(value, 2):g}"


@dataclass(frozen=True)
class Row:
    record: Record
    max_score: float
    entry: Entry = field(default_factory=Entry)
    listed_as: str | None = ""
    """What the roster says of the student, or None if there is one and they are not on it."""

    @property
    def outcome(self) -> str:
        return "graded" if self.record.marks else "unreadable" if self.record.problem else "missing"

    @property
    def late(self) -> bool | None:
        if self.entry.late_by is None:
            return self.record.marked_late or None
        return self.entry.late_by > timedelta()

    @property
    def remarks(self) -> list[str]:
        flags = {
            "late": self.late,
            "manual marks kept": self.entry.by_hand,
            "not on the roster": self.listed_as is None,
        }
        return [*self.record.repairs, *self.record.notes, *(flag for flag, holds in flags.items() if holds)]

    @property
    def status(self) -> str:
        return "; ".join([self.outcome, *self.remarks])

    @property
    def reason(self) -> str:
        if not self.record.marks:
            return self.record.problem or "Nothing was handed in."
        lost = [mark for mark in self.record.marks if mark.status != "passed"]
        return "; ".join(f"{mark.exercise}: {mark.summary}" for mark in lost) or "Every check passed."

    def points(self, mark: Mark) -> float:
        return self.entry.points.get(f"{mark.exercise}-check", mark.points)

    def cells(self) -> list[str]:
        hours = f"{math.ceil(self.entry.late_by / timedelta(hours=1))}" if self.late and self.entry.late_by else ""
        late = "" if self.late is None else "yes" if self.late else "no"
        record, scores = self.record, (f"{self.entry.score:g}", f"{self.max_score:g}")
        return [
            record.student,
            record.lesson,
            *scores,
            self.status,
            self.reason,
            late,
            hours,
            self.listed_as or "",
            record.id,
        ]


def write_all(course: CourseFolder, records: Records, lessons: Sequence[str]) -> list[Row]:
    """Scores are read from the gradebook, so that marks given in Formgrader count."""
    listed, absent = roster.match(records.roster, sorted(records.students.values()))
    rows = []
    for lesson in lessons:
        entries, most = course.entries(lesson), course.max_score(lesson)
        for key, student in records.students.items():
            record = records.all.get((key, lesson)) or Record(student, lesson)
            rows.append(Row(record, most, entries.get(key, Entry()), listed.get(student) if records.roster else ""))
        rows += [Row(Record(student, lesson), most) for student in absent]
    rows.sort(key=lambda row: (row.record.lesson, row.record.student.casefold(), row.record.student))

    for row in rows:
        if row.outcome != "missing":
            _write_feedback(course, row)
    summaries = [_summary(lesson, [row for row in rows if row.record.lesson == lesson]) for lesson in lessons]
    write(course.root / "report.html", _pages.get_template("report.html").render(lessons=summaries).encode())
    write(course.root / "grades.csv", _csv(rows))
    return rows


def _csv(rows: list[Row]) -> bytes:
    """With a byte-order mark, without which Excel misreads accents, and with no cell that could run as a formula."""
    text = io.StringIO()
    table = [[f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell for cell in row.cells()] for row in rows]
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([COLUMNS, *table])  # Quoted, or `;=` could start a cell.
    return text.getvalue().encode("utf-8-sig")


def _write_feedback(course: CourseFolder, row: Row) -> None:
    folder = course.folder("feedback", row.record)
    write(folder / f"{row.record.lesson}.html", _pages.get_template("feedback.html").render(row=row).encode())
    for name in (TIMESTAMP, SECRET):  # `nbgrader release_feedback` needs them.
        if (path := course.folder("submitted", row.record) / name).is_file() and not path.is_symlink():
            write(folder / name, path.read_bytes())


def _summary(lesson: str, rows: list[Row]) -> dict[str, Any]:
    graded = [row for row in rows if row.outcome == "graded"]
    scores, most = [row.entry.score for row in graded], rows[0].max_score if rows else 0
    bins = Counter(min(BINS, int(BINS * score / (most or 1))) for score in scores)
    by_exercise, by_mistake = defaultdict(list), defaultdict(list)
    for row in graded:
        for mark in row.record.marks:
            by_exercise[mark.exercise].append(mark)
            if mark.mistake:
                by_mistake[mark.exercise, mark.mistake].append((row.record.student, mark))
    exercises = [
        {"name": name, "counts": Counter(mark.status for mark in marks), "total": len(marks)}
        for name, marks in sorted(by_exercise.items(), key=lambda item: sum(m.status == "passed" for m in item[1]))
    ]
    mistakes = [
        {
            "exercise": exercise,
            "name": name,
            "students": [student for student, _ in made],
            "explanation": made[0][1].message.partition(f"Mistake: {name}.\n")[2],
        }
        for (exercise, name), made in sorted(by_mistake.items(), key=lambda item: -len(item[1]))
    ]
    return {
        "name": lesson,
        "rows": rows,
        "outcomes": Counter(row.outcome for row in rows),
        "max_score": most,
        "median": statistics.median(scores or [0]),
        "mean": statistics.fmean(scores or [0]),
        "spread": [bins[index] for index in range(BINS + 1)],
        "exercises": exercises,
        "mistakes": mistakes,
    }
