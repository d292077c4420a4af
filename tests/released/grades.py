"""A grades folder that several runs of `grade` made, with the uploads and the roster that went into it."""

import csv
import os
import zipfile
from datetime import UTC, datetime

from nbgrader.api import Gradebook

from tests.released.answers import answered
from tests.released.support import decodelab, files_in, pack

FIRST, SECOND = "01_generation_loop", "02_batching"
DUE, ON_TIME, LATE = "2027-02-01 17:00+00:00", (2027, 2, 1, 9, 0, 0), (2027, 2, 2, 9, 0, 0)
ROSTER = """\
name,id
Ada Tester,101
Ben Example,102
Cy Sample,103
Eli Specimen,104
Zoë Exémple,105
Max Missing,106
"""


def record(release, scratch):
    inputs, out = scratch / "inputs", scratch / "grades"
    write_inputs(inputs)

    def grade(*arguments):
        decodelab("grade", *arguments, "--out", out, "--jobs", 1, cwd=inputs)

    grade("canvas.zip", "--roster", "roster.csv", "--due", DUE)
    grade("moodle.zip", "--file-times", "--due", DUE)
    grade("folder", "--file-times")
    mark_by_hand(out)
    grade("canvas-second-upload.zip")
    pack(files_in(inputs), release / "grades-inputs.zip")
    pack(files_in(out), release / "grades.zip")


def write_inputs(inputs):
    def work(lesson, count, mistakes=None):
        return answered(lesson, count, mistakes, trimmed=True)

    def download(name, *uploads):
        with zipfile.ZipFile(inputs / name, "w") as archive:
            for path, data, time in uploads:
                archive.writestr(zipfile.ZipInfo(path, time), data, zipfile.ZIP_DEFLATED)

    own_folder = inputs / "folder" / "Exémple, Zoë"
    own_folder.mkdir(parents=True)
    (own_folder / f"{FIRST}.ipynb").write_bytes(work(FIRST, 4))
    set_file_times(inputs)
    (inputs / "roster.csv").write_text(ROSTER, encoding="utf-8")
    download(
        "canvas.zip",
        (f"testerada_101_5001_{FIRST}.ipynb", work(FIRST, 1), ON_TIME),
        (f"exampleben_LATE_102_5002_{FIRST}.ipynb", work(FIRST, 3, {"/ temperature": "* temperature"}), ON_TIME),
        (f"samplecy_103_5003_{FIRST}.ipynb", work(FIRST, 1)[:500], ON_TIME),
    )
    download("canvas-second-upload.zip", (f"testerada_101_5004_{FIRST}-1.ipynb", work(FIRST, 3), ON_TIME))
    download(
        "moodle.zip",
        (f"Dee Namesake_71_assignsubmission_file_/{SECOND}.ipynb", work(SECOND, 1), ON_TIME),
        (f"Dee Namesake_72_assignsubmission_file_/{SECOND}.ipynb", work(SECOND, 2), LATE),
        (f"Eli Specimen_73_assignsubmission_file_/{SECOND}.ipynb", work(SECOND, 3), ON_TIME),
    )


def set_file_times(inputs):
    """The class's folder was handed in late. Unpacking it forgets that."""
    time = datetime(*LATE, tzinfo=UTC).timestamp()
    for path in (inputs / "folder").rglob("*.ipynb"):
        os.utime(path, (time, time))


def open_gradebook(out):
    return Gradebook(f"sqlite:///{out / 'gradebook.db'}", "decodelab")


def mark_by_hand(out):
    """As Formgrader does."""
    with open_gradebook(out) as book:
        book.find_grade("keep_top_k-check", FIRST, FIRST, "testerada_101").manual_score = 1.5
        book.find_grade("left_pad-check", SECOND, SECOND, "Dee Namesake_72").extra_credit = 0.5
        book.find_comment("to_probabilities", FIRST, FIRST, "exampleben_102").manual_comment = "Divide, s'il te plaît."
        book.db.commit()


def read_rows(out):
    """The rows of grades.csv, in the columns whose values are no matter of wording."""
    kept = ("student", "lesson", "score", "max_score", "late", "hours_late", "nbgrader_id")
    with (out / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        return [{column: row[column] for column in kept} for row in csv.DictReader(file)]


def read_gradebook(out):
    """Every due date, time of submission, mark and written comment, as a set of tuples."""
    facts = set()
    with open_gradebook(out) as book:
        for assignment in book.assignments:
            facts.add((assignment.name, "due", assignment.duedate))
            for submission in assignment.submissions:
                whose = assignment.name, submission.student_id
                facts.add((*whose, "handed in", submission.timestamp))
                for notebook in submission.notebooks:
                    for grade in notebook.grades:
                        facts.add((*whose, grade.name, grade.score, grade.manual_score, grade.extra_credit))
                    for comment in notebook.comments:
                        if comment.manual_comment:
                            facts.add((*whose, comment.name, comment.manual_comment))
    return facts
