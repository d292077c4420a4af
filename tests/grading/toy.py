"""A checkout whose only lessons are two tiny ones, for tests of the grader in which the real checks don't matter."""

import os
import random
import shutil
import subprocess
import sys

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from helpers.course.grading.bundle import FILES, PACKAGES
from helpers.course.lessons import CHECKOUT, lesson_number, lesson_slug, notebook_path

LESSON, OTHER = "90_toy", "91_other"
ANSWERS = {
    LESSON: {"double": "[2 * x for x in xs]", "total": "sum(xs)", "largest": "max(xs)"},
    OTHER: {"smallest": "min(xs)"},
}
POINTS = {"double": 1, "total": 2, "largest": 4, "smallest": 1, "first": 1, "last": 2}
SEED = "a-private-seed"
CHECKS = """
def {name}(xs):
    return {answer}

@mistake("first one skipped")
def _skipped(xs):
    "You left out the first number."
    return {name}(xs[1:])

draw = lambda rng: (rng.sample(range(10**6), 3),)
EXERCISES.append(Exercise(reference={name}, examples=[([9, 1, 5],)], draw=draw, mistakes=[_skipped]))
"""


def drawn(exercise, seed):
    """The hidden inputs that a seed gives."""
    rng = random.Random(f"{exercise}/{seed}")
    return [rng.sample(range(10**6), 3) for _ in range(16)]


def public_inputs(exercise):
    return [[9, 1, 5], *drawn(exercise, None), *drawn(exercise, "public")]


def _cells(lesson, answers):
    number = lesson_number(lesson)

    def marked(source, name, **roles):
        metadata = {
            "grade": False,
            "solution": False,
            "locked": False,
            "task": False,
            "schema_version": 3,
            "grade_id": name,
        } | roles
        return new_code_cell(source, id=f"{number}-{name}", metadata={"nbgrader": metadata})

    yield new_markdown_cell(f"# {number} The {lesson_slug(lesson)} lesson", id=f"{number}-title")
    yield new_code_cell(f'from helpers.course import checker\n\ncheck = checker("{lesson}")', id=f"{number}-setup")
    yield new_code_cell("import os; model = os._exit(1)", id=f"{number}-demo", metadata={"tags": ["skip-execution"]})
    for name, answer in answers.items():
        solution = f"def {name}(xs):\n    ### BEGIN SOLUTION\n    return {answer}\n    ### END SOLUTION"
        test = f"check({name})\n### BEGIN HIDDEN TESTS\ncheck({name}, hidden=True)\n### END HIDDEN TESTS"
        yield marked(solution, name, solution=True)
        yield marked(test, f"{name}-check", grade=True, locked=True, points=POINTS[name])


def write_solution(root, lesson, answers):
    path = notebook_path(lesson, root / "solutions")
    path.parent.mkdir(parents=True)
    nbformat.write(new_notebook(cells=list(_cells(lesson, answers))), path)


def make_checkout(root):
    for package in PACKAGES:
        shutil.copytree(CHECKOUT / package, root / package)
    for name in (*FILES, "README.md"):
        shutil.copy(CHECKOUT / name, root)
    for lesson, answers in ANSWERS.items():
        checks = "".join(CHECKS.format(name=name, answer=answer) for name, answer in answers.items())
        header = "from helpers.course.checking import Exercise, mistake\nEXERCISES = []\n"
        (root / "helpers/course/checks" / f"{lesson_slug(lesson)}.py").write_text(header + checks)
        write_solution(root, lesson, answers)
    (root / "notebooks").mkdir()
    subprocess.run([sys.executable, "-m", "helpers.course.publishing"], cwd=root, check=True)
    return root


def start(home, *arguments, cwd=None, program=("-m", "helpers"), **environment):
    """Start `decodelab`, with `helpers` imported from `home`."""
    environment = os.environ | {"PYTHONPATH": str(home), "DECODELAB_SEED": SEED} | environment
    command = [sys.executable, "-P", *program, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(command, cwd=cwd, env=environment, **pipes)


def decodelab(home, *arguments, expect=0, **options):
    """Run it to the end, and return what it printed: stdout, or stderr for a refusal."""
    with start(home, *arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=1200)
        finally:
            process.kill()
    assert process.returncode == expect and "Traceback" not in stderr, stdout + stderr
    return stderr if expect == 2 else stdout
