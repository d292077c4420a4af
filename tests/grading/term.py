"""A term of `grade` runs in this process, on three toy lessons. Everything is real but the running of notebooks.

A notebook is scored by reading it: an answer passes unless it is blank. So a run takes a fraction of a second.
"""

import csv
import io
import zipfile
from contextlib import contextmanager
from functools import cache
from itertools import count

import pytest
from nbformat import NotebookNode
from nbgrader.api import Gradebook
from rich.console import Console

from helpers.course import lessons
from helpers.course.grading import instructor, marking, process, running
from helpers.course.grading.lesson import exercise_of, grade_id, is_test
from helpers.course.grading.rebuilding import rebuild
from helpers.course.grading.scoring import Mark, Scored
from helpers.course.publishing import learner_version
from tests.grading import toy
from tests.grading.cohort import read_grades
from tests.grading.submissions import Work

ONE, TWO, THREE = toy.LESSON, "91_second", "92_third"
ANSWERS = {
    ONE: toy.ANSWERS[toy.LESSON],
    TWO: {"first": "xs[0]", "last": "xs[-1]"},
    THREE: {"smallest": "min(xs)"},
}
POINTS = {lesson: sum(toy.POINTS[name] for name in answers) for lesson, answers in ANSWERS.items()}


def read_and_score(lesson, cells, limits, seed):
    notebook, repairs = rebuild(lesson, cells)
    answers, marks = {grade_id(cell): cell.source for cell in notebook.cells}, []
    for test in filter(is_test, notebook.cells):
        name = exercise_of(test)
        status = "not written yet" if "NotImplementedError" in answers[name] else "passed"
        if status != "passed":
            test.outputs = [NotebookNode(output_type="error", ename="CheckFailed", evalue="", traceback=[])]
        most = lesson.points[name]
        marks.append(Mark(name, most * (status == "passed"), most, status, f"{name}: {status}.", "", answers[name]))
    return Scored(notebook, marks, repairs)


@contextmanager
def toy_course(home):
    (home / "course.py").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lessons, "CHECKOUT", home)
        for lesson, answers in ANSWERS.items():
            toy.write_solution(home, lesson, answers)
            released = lessons.notebook_path(lesson, home / "notebooks")
            released.parent.mkdir(parents=True)
            released.write_text(learner_version(lesson))
        patch.setenv("DECODELAB_SEED", toy.SEED)
        patch.setattr(instructor, "current_lesson", cache(instructor.current_lesson))
        patch.setattr(instructor, "fingerprint", lambda lesson, seed: seed)
        patch.setattr(process, "prepare", lambda lessons: None)
        patch.setattr(running, "score", read_and_score)
        yield home


class Term:
    def __init__(self, home, root):
        self.home, self.root, self.out = home, root, root / "grades"
        self._numbers = count(1)

    def work(self, lesson=ONE, points=None):
        """A notebook worth `points`, and unlike any other. The exercises are worth 1, 2 and 4, so any score can be."""
        work, points = Work(lesson, self.home), POINTS[lesson] if points is None else points
        work.unsolve(*(name for name in work.names if not toy.POINTS[name] & points))
        return bytes(work.add(f"# Version {next(self._numbers)}"))

    def zip(self, files, day=None):
        """A download, on the given day of January or else later than the one before."""
        number = next(self._numbers)
        path, moment = self.root / f"{number}.zip", (1, day, 0, 0) if day else (2, 1, *divmod(number, 60))
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name, (2020, *moment, 0)), data)
        return path

    def folder(self, files, name=None):
        folder = self.root / (name or f"folder {next(self._numbers)}")
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        return folder

    def table(self, text):
        path = self.root / f"{next(self._numbers)}.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def grade(self, source, who=(), use=(), columns=(), scale=None, gradebook=None, forget=False, **options):
        """Return what the run printed."""
        said, answers = [], marking.Answers(who, use, columns, scale, forget)
        console = Console(file=io.StringIO())
        marking.grade(
            source, self.out, console, lms_gradebook=gradebook, answers=answers, announce=said.append, **options
        )
        return said[0]

    def rows(self, lesson=ONE):
        return {row["student"]: row for row in read_grades(self.out) if row["lesson"] == lesson}

    def scores(self, lesson=ONE):
        return {student: float(row["score"]) for student, row in self.rows(lesson).items()}

    def uploaded(self):
        return list(csv.reader(io.StringIO((self.out / "upload.csv").read_text(encoding="utf-8-sig"))))

    def kept(self):
        return {path.read_bytes() for path in self.out.glob("uploads/*/*")}

    def gradebook(self):
        return Gradebook(f"sqlite:///{self.out / 'gradebook.db'}")

    def mark_by_hand(self, student, exercise, points, lesson=ONE):
        """As Formgrader saves it."""
        with self.gradebook() as book:
            grade = book.find_grade(f"{exercise}-check", lesson, lesson, self.rows(lesson)[student]["nbgrader_id"])
            grade.manual_score, grade.needs_manual_grade = points, False
            book.db.commit()


def moodle(name, number, filename="work.ipynb"):
    return f"{name}_{number}_assignsubmission_file/{filename}"
