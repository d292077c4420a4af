"""The output of `grade` is an ordinary nbgrader course: its folders, its config and its gradebook."""

import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import nbformat
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from nbformat import NotebookNode
from nbgrader import api
from nbgrader.api import Assignment, BaseCell, Comment, Grade, Gradebook, SubmittedAssignment, SubmittedNotebook
from nbgrader.dbutil import ALEMBIC_DIR
from nbgrader.preprocessors import SaveAutoGrades
from sqlalchemy import create_engine

from helpers.course.grading.archive import is_kept, keep
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.receipts import Receipt
from helpers.course.grading.storage import write
from helpers.course.grading.students import Student
from helpers.course.grading.uploads import SECRET, TIMESTAMP
from helpers.course.lessons import notebook_path, solutions_folder
from helpers.course.publishing import generate_assignment
from helpers.errors import UsageError

COURSE_ID = "decodelab"
CONFIG = f"""\
# Read by nbgrader's commands and by Formgrader, when they are started in this folder. Yours to edit.
c = get_config()  # noqa: F821
c.CourseDirectory.course_id = "{COURSE_ID}"
"""
EXPORT_CONFIG = """
# By default, `nbgrader export` would overwrite the grades.csv that `decodelab grade` writes.
c.ExportPlugin.to = "nbgrader-export.csv"
"""
STAND_IN_NOTE = "**This student has no notebook that could be graded.** This blank one is here for you to mark by hand."


@dataclass
class Entry:
    """What the gradebook holds for one submission, manual marks included. The dicts go by nbgrader's cell names."""

    late_by: timedelta | None = None
    penalty: float = 0
    points: dict[str, float] = field(default_factory=dict)
    by_hand: set[str] = field(default_factory=set)
    to_review: set[str] = field(default_factory=set)
    """The manual marks that were given to an earlier answer, and have not been confirmed in Formgrader since."""
    comments: dict[str, str] = field(default_factory=dict)

    @property
    def score(self) -> float:
        return max(0, sum(self.points.values()) - self.penalty)

    @property
    def manual_marks(self) -> dict[str, float]:
        """Everything by which the instructor has changed the score."""
        penalty = {"late penalty": self.penalty} if self.penalty else {}
        return {cell: self.points[cell] for cell in sorted(self.by_hand)} | penalty


class CourseFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._db_url = f"sqlite:///{root / 'gradebook.db'}"
        config = root / "nbgrader_config.py"
        settings = config.read_bytes() if config.exists() else CONFIG.encode()
        write(config, settings if b"Export" in settings else settings + EXPORT_CONFIG.encode())
        self._create_gradebook()
        self._book = Gradebook(self._db_url, COURSE_ID)

    def _create_gradebook(self) -> None:
        """nbgrader would stamp a new gradebook by running `alembic`, which is on the PATH only in an active venv."""
        engine = create_engine(self._db_url)
        with engine.begin() as connection:
            api.Base.metadata.create_all(connection)
            migrations = MigrationContext.configure(connection)
            if migrations.get_current_revision() is None:
                migrations.stamp(ScriptDirectory(ALEMBIC_DIR), "head")
        engine.dispose()

    @contextmanager
    def gradebook(self) -> Iterator[Gradebook]:
        """Leaving closes the database. One `Gradebook` serves every use, so that each query is compiled only once."""
        with self._book as book, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Object of type .* not in session")  # nbgrader's own, and harmless.
            yield book

    def folder(self, step: str, student: str, lesson: str) -> Path:
        return self.root / step / student / lesson

    def assign(self, lesson: Lesson) -> None:
        """Make the lesson an assignment, as `nbgrader generate_assignment` would."""
        source = notebook_path(lesson.name, solutions_folder())
        copy = notebook_path(lesson.name, self.root / "source")
        with self.gradebook() as book:
            known = bool(book.update_or_create_assignment(lesson.name).notebooks)
        if known and copy.is_file() and copy.read_bytes() == source.read_bytes():
            return
        try:
            generate_assignment(lesson.name, self._db_url)
        except RuntimeError:
            raise UsageError(
                f"{lesson.name} has gained or lost an exercise since it was graded into {self.root}, and nbgrader "
                "can't change an assignment that has submissions; grade it into a new folder."
            ) from None
        write(notebook_path(lesson.name, self.root / "release"), lesson.text.encode())
        write(copy, source.read_bytes())

    def lessons(self) -> set[str]:
        with self.gradebook() as book:
            return {assignment.name for assignment in book.assignments}

    def due_date(self, lesson: str) -> datetime | None:
        with self.gradebook() as book:
            due = book.find_assignment(lesson).duedate
        return due.replace(tzinfo=UTC) if due else None

    def set_due_date(self, lesson: str, due: datetime) -> None:
        with self.gradebook() as book:
            book.update_or_create_assignment(lesson, duedate=_naive(due))

    def enrol(self, students: Iterable[Student]) -> None:
        """Add students to the gradebook. The roster's names replace those taken from a download, and no others."""
        with self.gradebook() as book:
            known = {one.id: one for one in book.students}
            for student in students:
                entry = known.get(student.id) or api.Student(id=student.id)
                if entry.last_name is None or (entry.first_name, entry.last_name) == _names(student.label):
                    entry.first_name, entry.last_name = _names(student.name or student.label)
                if re.fullmatch(r"\w[\w.+-]*@[\w.-]+", student.person.get("email", "")):
                    entry.email = entry.email or student.person["email"]
                book.db.add(entry)
            book.db.commit()

    def receive(self, student: str, receipt: Receipt) -> None:
        """Put the upload that counts in submitted/, where nbgrader's own commands look for it."""
        if receipt.collected:
            return
        folder = self.folder("submitted", student, receipt.lesson)
        notebook, data = folder / f"{receipt.lesson}.ipynb", (self.root / receipt.path).read_bytes()
        if notebook.is_file() and notebook.read_bytes() != data:
            self._keep_unknown(student, receipt.lesson, notebook)
        write(notebook, data)
        if receipt.secret:
            write(folder / SECRET, receipt.secret.encode())
        if receipt.time is None:
            (folder / TIMESTAMP).unlink(missing_ok=True)
        else:
            write(folder / TIMESTAMP, timestamp_text(receipt.time))

    def enter(self, student: str, lesson: str, notebook: NotebookNode, unchanged: Collection[str]) -> None:
        """Put a run's marks in the gradebook. Manual marks and comments stay as they are.

        nbgrader flags every manual mark for review. Here, one is not flagged if its cell is among the `unchanged`.
        """
        with self.gradebook() as book:
            grades = _grades(book.update_or_create_submission(lesson, student))
            confirmed = [grade for grade in grades if grade.manual_score is not None and not grade.needs_manual_grade]
            # Its `preprocess` would open the gradebook anew, which costs more than the saving does.
            save = SaveAutoGrades()
            save.gradebook, save.assignment_id, save.notebook_id, save.student_id = book, lesson, lesson, student
            for index, cell in enumerate(notebook.cells):
                save.preprocess_cell(cell, {}, index)
            for grade in confirmed:
                grade.needs_manual_grade = grade.name not in unchanged
            book.db.commit()
        write(self.autograded(student, lesson), nbformat.writes(notebook).encode())

    def enter_stand_ins(self, lesson: str, students: Iterable[str]) -> None:
        """Formgrader can mark only a submission, so give a blank one, worth 0, to each student who lacks one."""
        entered = self.entries(lesson)
        lacking = [one for one in students if one not in entered or not self.autograded(one, lesson).exists()]
        if not lacking:
            return
        blank = nbformat.read(notebook_path(lesson, self.root / "release"), as_version=4)
        blank.cells.insert(0, nbformat.v4.new_markdown_cell(STAND_IN_NOTE, id="stand-in"))
        data = nbformat.writes(blank).encode()
        with self.gradebook() as book:
            for student in lacking:
                for grade in _grades(book.update_or_create_submission(lesson, student)):
                    grade.auto_score, grade.needs_manual_grade = 0, False
                book.db.commit()
                write(self.autograded(student, lesson), data)

    def move_manual_marks(self, lesson: str, student: str, target: str) -> list[str]:
        """Give one student's manual marks and comments to another. Describe those that the other's own displace."""
        displaced = []
        with self.gradebook() as book, suppress(api.MissingEntry):
            old = book.find_submission_notebook(lesson, lesson, student)
            book.update_or_create_submission(lesson, target)
            new = book.find_submission_notebook(lesson, lesson, target)
            pairs = [(old, new, "late_submission_penalty"), (old.assignment, new.assignment, "extension")]
            for grade in old.grades:
                twin = book.find_grade(grade.name, lesson, lesson, target)
                twin.needs_manual_grade |= grade.manual_score is not None  # It may have been given to other work.
                pairs += [(grade, twin, "manual_score"), (grade, twin, "extra_credit")]
            for comment in old.comments:
                pairs.append((comment, book.find_comment(comment.name, lesson, lesson, target), "manual_comment"))
            for source, destination, attribute in pairs:
                value, own = getattr(source, attribute), getattr(destination, attribute)
                if own is None:
                    setattr(destination, attribute, value)
                elif value not in (None, own):
                    displaced.append(f"{attribute.replace('_', ' ')} {value} on {source.name}")
            book.db.commit()
        return displaced

    def withdraw(self, student: str, lesson: str) -> None:
        """Remove a submission that is not this student's. uploads/ still has the notebook."""
        with self.gradebook() as book, suppress(api.MissingEntry):
            book.remove_submission(lesson, student)
        submitted = self.folder("submitted", student, lesson)
        for notebook in submitted.glob("*.ipynb"):
            self._keep_unknown(student, lesson, notebook)
        if not (submitted / SECRET).exists():  # What the exchange collected is not ours to remove.
            (submitted / f"{lesson}.ipynb").unlink(missing_ok=True)
            (submitted / TIMESTAMP).unlink(missing_ok=True)
        for step in ("autograded", "feedback"):
            shutil.rmtree(self.folder(step, student, lesson), ignore_errors=True)
        for folder in (submitted, *(self.root / step / student for step in ("submitted", "autograded", "feedback"))):
            with suppress(OSError):
                folder.rmdir()

    def unenrol(self, student: str) -> None:
        """A student who has work in an assignment that is not one of the lessons stays."""
        with self.gradebook() as book, suppress(api.MissingEntry):
            if not book.find_student(student).submissions:
                book.remove_student(student)

    def update_times(self, times: Mapping[tuple[str, str], float | None]) -> None:
        """Set when each (student, lesson) was handed in, which can change without the notebook changing."""
        with self.gradebook() as book:
            query = book.db.query(SubmittedAssignment, Assignment.name).join(SubmittedAssignment.assignment)
            for submission, lesson in query.all():
                if (submission.student_id, lesson) in times:
                    submission.timestamp = _timestamp(times[submission.student_id, lesson])
            book.db.commit()

    def max_score(self, lesson: str) -> float:
        with self.gradebook() as book:
            return float(book.find_assignment(lesson).max_score)

    def entries(self, lesson: str) -> dict[str, Entry]:
        """By student's id. These ask for columns, since loading nbgrader's objects costs a query for each mark."""
        entries: dict[str, Entry] = defaultdict(Entry)
        with self.gradebook() as book, suppress(api.MissingEntry):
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
            for student, cell, points, manual, extra, flagged in rows(
                BaseCell.name, Grade.score, Grade.manual_score, Grade.extra_credit, Grade.needs_manual_grade, of=Grade
            ):
                entries[student].points[cell] = points
                if manual is not None or extra:
                    entries[student].by_hand.add(cell)
                if manual is not None and flagged:
                    entries[student].to_review.add(cell)
            for student, cell, comment in rows(BaseCell.name, Comment.manual_comment, of=Comment):
                if comment:
                    entries[student].comments[cell] = comment
        return dict(entries)

    def autograded(self, student: str, lesson: str) -> Path:
        return self.folder("autograded", student, lesson) / f"{lesson}.ipynb"

    def _keep_unknown(self, student: str, lesson: str, notebook: Path) -> None:
        """Someone may have put or edited a file in submitted/ by hand."""
        data = notebook.read_bytes()
        if not is_kept(self.root, data):
            keep(self.root, student, lesson, data)


def timestamp_text(time: float) -> bytes:
    """The contents of nbgrader's timestamp.txt."""
    return f"{_timestamp(time):%Y-%m-%d %H:%M:%S.%f} UTC".encode()


def _grades(submission: SubmittedAssignment) -> list[Grade]:
    return [grade for notebook in submission.notebooks for grade in notebook.grades]


def _names(student: str) -> tuple[str, str]:
    """The first and last name, for Formgrader's lists. Only words are kept, since nbgrader's export quotes nothing."""
    last, comma, first = student.partition(",")
    if not comma:
        first, _, last = student.rpartition(" ")
    first, last = (" ".join(re.findall(r"\w[\w'.-]*", name)) for name in (first, last))
    return first, last


def _timestamp(time: float | None) -> datetime | None:
    return None if time is None else _naive(datetime.fromtimestamp(time, UTC))


def _naive(moment: datetime) -> datetime:
    """nbgrader keeps times in UTC, without a zone."""
    return moment.astimezone(UTC).replace(tzinfo=None)
