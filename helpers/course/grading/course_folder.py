"""The output of `grade` is an ordinary nbgrader course: its folders, its config and its gradebook."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbgrader.api import Assignment, BaseCell, Comment, Grade, Gradebook, SubmittedAssignment, SubmittedNotebook
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import SaveAutoGrades, SaveCells

from helpers.course.grading.lesson import Lesson
from helpers.course.grading.records import Record, write
from helpers.course.grading.uploads import SECRET, TIMESTAMP
from helpers.course.lessons import notebook_path, solutions_folder
from helpers.errors import UsageError

COURSE_ID = "decodelab"
CONFIG = f"""\
# Read by nbgrader's commands and by Formgrader, when they are started in this folder. Yours to edit.
c = get_config()  # noqa: F821
c.CourseDirectory.course_id = "{COURSE_ID}"
"""


@dataclass
class Entry:
    """What the gradebook holds for one submission, manual marks included. The dicts go by nbgrader's cell names."""

    late_by: timedelta | None = None
    penalty: float = 0
    points: dict[str, float] = field(default_factory=dict)
    by_hand: set[str] = field(default_factory=set)
    comments: dict[str, str] = field(default_factory=dict)

    @property
    def score(self) -> float:
        return max(0, sum(self.points.values()) - self.penalty)


class CourseFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._db_url = f"sqlite:///{root / 'gradebook.db'}"
        if not (root / "nbgrader_config.py").exists():
            write(root / "nbgrader_config.py", CONFIG.encode())

    def gradebook(self) -> Gradebook:
        return Gradebook(self._db_url, COURSE_ID)

    def folder(self, step: str, record: Record) -> Path:
        return self.root / step / record.id / record.lesson

    def assign(self, lesson: Lesson, due: datetime | None = None) -> None:
        """Make the lesson an assignment, as `nbgrader generate_assignment` would."""
        source = notebook_path(lesson.name, solutions_folder())
        copy = notebook_path(lesson.name, self.root / "source")
        with self.gradebook() as book:
            assignment = book.update_or_create_assignment(lesson.name, **({"duedate": _naive(due)} if due else {}))
            known = bool(assignment.notebooks)
        if known and copy.is_file() and copy.read_bytes() == source.read_bytes():
            return
        notebook = nbformat.read(source, as_version=4)
        resources = self._resources(lesson.name) | {"metadata": {"path": str(source.parent)}}
        steps = GenerateAssignment.preprocessors.default()
        try:
            for step in steps[: steps.index(SaveCells) + 1]:  # As far as the one that fills the gradebook.
                notebook, resources = step().preprocess(notebook, resources)
        except RuntimeError:
            raise UsageError(
                f"{lesson.name} has gained or lost an exercise since it was graded into {self.root}, and nbgrader "
                "can't change an assignment that has submissions; grade it into a new folder."
            ) from None
        write(notebook_path(lesson.name, self.root / "release"), lesson.text.encode())
        write(copy, source.read_bytes())

    def receive(self, record: Record, data: bytes, secret: str) -> str:
        """Keep an upload in submitted/, and return its path."""
        folder = self.folder("submitted", record)
        write(folder / f"{record.lesson}.ipynb", data)
        if record.time is None:
            (folder / TIMESTAMP).unlink(missing_ok=True)
        else:
            write(folder / TIMESTAMP, f"{_timestamp(record):%Y-%m-%d %H:%M:%S.%f} UTC".encode())
        if secret:
            write(folder / SECRET, secret.encode())
        return (folder / f"{record.lesson}.ipynb").relative_to(self.root).as_posix()

    def enter(self, record: Record, notebook: NotebookNode) -> None:
        """Put a run's marks in the gradebook. nbgrader leaves manual marks and comments as they are."""
        with self.gradebook() as book, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Object of type .* not in session")  # nbgrader's own, and harmless.
            if book.update_or_create_student(record.id).last_name is None:
                book.update_or_create_student(record.id, **_names(record.student))
            book.update_or_create_submission(record.lesson, record.id, timestamp=_timestamp(record))
        SaveAutoGrades().preprocess(notebook, self._resources(record.lesson, record.id))
        write(self.folder("autograded", record) / f"{record.lesson}.ipynb", nbformat.writes(notebook).encode())

    def update_times(self, records: list[Record]) -> None:
        """The time of a submission can change without its notebook changing."""
        times = {(record.id, record.lesson): _timestamp(record) for record in records if record.marks}
        with self.gradebook() as book:
            query = (
                book.db.query(SubmittedAssignment.student_id, Assignment.name, SubmittedAssignment.timestamp)
                .select_from(SubmittedAssignment)
                .join(SubmittedAssignment.assignment)
            )
            for student, lesson, timestamp in query.all():
                if times.get((student, lesson), timestamp) != timestamp:
                    book.update_or_create_submission(lesson, student, timestamp=times[student, lesson])

    def max_score(self, lesson: str) -> float:
        with self.gradebook() as book:
            return float(book.find_assignment(lesson).max_score)

    def entries(self, lesson: str) -> dict[str, Entry]:
        """By student's id. These ask for columns, since loading nbgrader's objects costs a query for each mark."""
        entries: dict[str, Entry] = defaultdict(Entry)
        with self.gradebook() as book:
            assignment = book.find_assignment(lesson)

            def rows(*columns: object, of: Any = None) -> list[tuple]:
                query = book.db.query(SubmittedAssignment.student_id, *columns)
                query = query.select_from(SubmittedAssignment).join(SubmittedAssignment.notebooks)
                if of:
                    query = query.join(of, of.notebook_id == SubmittedNotebook.id)
                    query = query.join(BaseCell, BaseCell.id == of.cell_id)
                return query.filter(SubmittedAssignment.assignment_id == assignment.id).all()

            for student, time, extension, penalty in rows(
                SubmittedAssignment.timestamp, SubmittedAssignment.extension, SubmittedNotebook.late_submission_penalty
            ):
                entries[student].penalty = penalty or 0
                if time and assignment.duedate:
                    entries[student].late_by = time - assignment.duedate - (extension or timedelta())
            for student, cell, points, manual, extra in rows(
                BaseCell.name, Grade.score, Grade.manual_score, Grade.extra_credit, of=Grade
            ):
                entries[student].points[cell] = points
                if manual is not None or extra:
                    entries[student].by_hand.add(cell)
            for student, cell, comment in rows(BaseCell.name, Comment.manual_comment, of=Comment):
                if comment:
                    entries[student].comments[cell] = comment
        return dict(entries)

    def _resources(self, lesson: str, student: str = ".") -> dict:
        return {"nbgrader": {"assignment": lesson, "notebook": lesson, "student": student, "db_url": self._db_url}}


def _names(student: str) -> dict[str, str]:
    """For Formgrader's lists. Only words are kept, since nbgrader's export quotes nothing."""
    last, comma, first = student.partition(",")
    if not comma:
        first, _, last = student.rpartition(" ")
    words = {"first_name": first, "last_name": last}
    return {field: " ".join(re.findall(r"\w[\w'.-]*", name)) for field, name in words.items()}


def _timestamp(record: Record) -> datetime | None:
    return None if record.time is None else _naive(datetime.fromtimestamp(record.time, UTC))


def _naive(moment: datetime) -> datetime:
    """nbgrader keeps times in UTC, without a zone."""
    return moment.astimezone(UTC).replace(tzinfo=None)
