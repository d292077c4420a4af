"""A generated class, and a race against stock nbgrader.

    python -m tests.grading.cohort make DIR --students 200    every kind of submission, with a roster
    python -m tests.grading.cohort grade DIR --students 200   the same, then graded, timed and verified
    python -m tests.grading.cohort race DIR --students 20     ordinary submissions, under both graders
    python -m tests.grading.cohort versus DIR --students 200 --checkout OLD   the same, here and in another checkout

The race leaves out the odd submissions, since one duplicated cell stops stock nbgrader.
"""

import argparse
import csv
import inspect
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import time
from functools import partial
from pathlib import Path

from nbgrader.api import Gradebook

from helpers.course.checking.checker import exercises_of
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT, notebook_path
from tests.grading.submissions import Work, kinds

SCRIPTS = sysconfig.get_path("scripts")


def mistaken_answers(lesson):
    """For each exercise, its named mistakes as a student would write them: with no call into `helpers`."""
    answers = {}
    for name, exercise in exercises_of(lesson).items():
        own = [m.function for m in exercise.mistakes if inspect.isfunction(m.function)]
        plain = [f for f in own if not set(f.__code__.co_names) & (f.__globals__.keys() - {"torch", "math"})]
        sources = [(f.__name__, inspect.getsource(f).partition("\ndef ")[2]) for f in plain]
        header = "from __future__ import annotations\nimport math\n\n"
        answers[name] = [f"{header}def {source.replace(old, name, 1)}" for old, source in sources if source]
    return answers


def ordinary(lesson, count, seed=0):
    """Students who solve most exercises, leave some and get some wrong. Yields as `kinds` does."""
    rng, wrong = random.Random(seed), mistaken_answers(lesson)
    for number in range(count):
        work, skill = Work(lesson, CHECKOUT), rng.betavariate(5, 1.5)
        lost = [name for name in work.names if rng.random() > skill]
        for name in lost:
            work.write(name, rng.choice([*wrong[name], *wrong[name][:1], work.blank[name]]))
        yield f"student{number:03}", {f"{lesson}.ipynb": bytes(work)}, lost, "graded"


def write_class(folder, students):
    for student, files, _, _ in students:
        (folder / student).mkdir(parents=True)
        for name, data in files.items():
            (folder / student / name).write_bytes(data)


def read_grades(out):
    with (out / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def stock_course(root, lessons):
    """A course made by the real `nbgrader generate_assignment`."""
    for lesson in lessons:
        shutil.copytree(CHECKOUT / "solutions" / lesson, root / "source" / lesson)
    nbgrader(root, "generate_assignment", "*")


def stock_submit(root, student, lesson, data):
    path = notebook_path(lesson, root / "submitted" / student)
    path.parent.mkdir(parents=True)
    path.write_bytes(data)


def stock_scores(root):
    with Gradebook(f"sqlite:///{root / 'gradebook.db'}") as book:
        return {(one.student_id, one.name): one.score for lesson in book.assignments for one in lesson.submissions}


def nbgrader(root, *arguments):
    """Run the real command as its users do, with this environment activated."""
    own = {
        "PATH": os.pathsep.join([SCRIPTS, os.environ["PATH"]]),
        "JUPYTER_DATA_DIR": str(root / "jupyter"),
        "JUPYTER_CONFIG_DIR": str(root / "jupyter"),
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "nbgrader", *arguments]
    done = subprocess.run(command, cwd=root, env=os.environ | own, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr[-3000:]


def timed_grade(folder, out, *options, checkout=CHECKOUT):
    path = os.pathsep.join([SCRIPTS, os.environ["PATH"]])  # The first release needs alembic there.
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(checkout), "DECODELAB_SEED": "cohort"}
    command = [sys.executable, "-P", "-m", "helpers", "grade", folder, "--out", out, *options]
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return time.perf_counter() - start


def make(root, lesson, count):
    students = list(kinds(lesson, CHECKOUT))
    students += ordinary(lesson, count - len(students))
    write_class(root / "class", students)
    with (root / "roster.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Student"], *([student] for student, *_ in students), ["never came"]])
    return students


def grade(root, lesson, count):
    students, points = make(root, lesson, count), Lesson.read(lesson).points
    seconds = timed_grade(root / "class", root / "grades", "--roster", root / "roster.csv")
    rows = {row["student"].removeprefix("'"): row for row in read_grades(root / "grades")}
    for student, _, lost, words in students:
        row, expected = rows[student], sum(worth for name, worth in points.items() if name not in lost)
        assert float(row["score"]) == expected and words in row["status"] + row["reason"], (expected, words, row)
    print(f"{len(students)} students of {lesson} in {seconds:.0f} s on {os.cpu_count()} cores, each as expected.")


def race(root, lesson, count):
    students = list(ordinary(lesson, count))
    write_class(root / "class", students)
    stock_course(root / "stock", [lesson])
    for student, files, _, _ in students:
        stock_submit(root / "stock", student, lesson, *files.values())
    start = time.perf_counter()
    nbgrader(root / "stock", "autograde", lesson)
    stock = time.perf_counter() - start
    print(f"{count} students of {lesson}\nnbgrader autograde          {stock:6.1f} s")
    for label, options in [("one core", ["--jobs", "1"]), (f"{os.cpu_count()} cores", [])]:
        seconds = timed_grade(root / "class", root / label, *options)
        ours = {(row["student"], lesson): float(row["score"]) for row in read_grades(root / label)}
        assert ours == stock_scores(root / "stock"), "the two graders disagree"
        print(f"decodelab grade, {label:10} {seconds:6.1f} s   {stock / seconds:.1f} times as fast, same marks")


def versus(root, lesson, count, other):
    """The other checkout goes first and last, so that a machine whose speed drifts favours neither."""
    write_class(root / "class", ordinary(lesson, count))
    seconds, marks = {other: [], CHECKOUT: []}, []
    for number, checkout in enumerate([other, CHECKOUT, CHECKOUT, other]):
        seconds[checkout].append(timed_grade(root / "class", root / f"run {number}", checkout=checkout))
        marks.append({row["student"]: row["score"] for row in read_grades(root / f"run {number}")})
    assert all(one == marks[0] for one in marks), "the two checkouts disagree"
    for checkout, times in seconds.items():
        print(f"{checkout}: {' and '.join(f'{one:.0f} s' for one in times)}")
    print(f"This checkout takes {sum(seconds[CHECKOUT]) / sum(seconds[other]):.2f} times as long, for the same marks.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = {"make": make, "grade": grade, "race": race}
    parser.add_argument("action", choices=[*actions, "versus"])
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--students", type=int, default=20)
    parser.add_argument("--lesson", default="01_generation_loop")
    parser.add_argument("--checkout", type=Path, help="for versus: the other checkout")
    options = parser.parse_args()
    if options.action == "versus":
        if not options.checkout:
            parser.error("versus needs --checkout")
        actions["versus"] = partial(versus, other=options.checkout.resolve())
    actions[options.action](options.folder.resolve(), options.lesson, options.students)
