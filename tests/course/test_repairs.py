"""Exercises that hand out broken code."""

import re

import pytest

from helpers.course import repairs
from helpers.course.checking.checker import PUBLIC_SEED, exercises_of
from helpers.course.checking.judge import judge
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import lesson_names
from tests.course.trials import run_cell

REPAIRS = [
    (lesson, cell.metadata.nbgrader.grade_id)
    for lesson in lesson_names()
    for cell in Lesson.read(lesson).notebook.cells
    if repairs.is_repair(cell.source)
]
SOLUTION = """\
def total(rows):
    ### BEGIN SOLUTION
    return sum(rows)
    ### BROKEN
    # for row in rows:  # Each one.
    #     last = row
    #
    # return last
    ### END SOLUTION"""
BLANK = "def total(rows):\n    # YOUR CODE HERE\n    raise NotImplementedError()"


def verdict_on(lesson, name, edit=lambda code: code, seed=None):
    exercises, namespace = exercises_of(lesson), {}
    run_cell(next(cell.source for cell in Lesson.read(lesson).notebook.cells if cell.id.endswith("-setup")), namespace)
    run_cell(edit(exercises[name].broken), namespace)
    return judge(exercises[name], namespace[name], exercises, namespace, seed)


def adding(line):
    return lambda code: code.replace(repairs.NOTE, line)


def test_the_broken_code_replaces_the_stub_with_its_indents_and_comments():
    body = "    for row in rows:  # Each one.\n        last = row\n\n    return last"
    assert repairs.with_broken_code(BLANK, SOLUTION) == f"def total(rows):\n    {repairs.NOTE}\n{body}"
    assert repairs.with_broken_code(BLANK, SOLUTION.replace("### BROKEN", "# A comment.")) == BLANK


def test_the_exercises_that_are_headed_repair_are_those_with_broken_code():
    headings = r"Exercise \d+ · Repair `(\w+)`"
    lessons = map(Lesson.read, lesson_names())
    headed = [
        (one.name, name) for one in lessons for c in one.notebook.cells for name in re.findall(headings, c.source)
    ]
    assert headed == REPAIRS != []


@pytest.mark.slow
@pytest.mark.parametrize(("lesson", "name"), REPAIRS)
def test_broken_code_runs_and_fails_and_the_check_shows_the_symptom_but_not_the_cause(lesson, name):
    verdict = verdict_on(lesson, name)
    assert (verdict.status, verdict.mistake) == ("not written yet", None)
    assert str(verdict).startswith(f"{name}: not repaired yet.")
    assert "expected" in verdict.detail and not re.search("Mistake:|Likely:|raised", verdict.detail)
    assert not verdict_on(lesson, name, seed=PUBLIC_SEED).passed


def test_printing_is_no_attempt_and_any_other_change_gets_a_diagnosis():
    printing = verdict_on("02_batching", "position_ids", adding("print('rows:', len(mask))"))
    assert printing.status == "not written yet" and "rows:" in printing.detail
    changed = verdict_on("02_batching", "position_ids", adding("mask = mask.clone()"))
    assert changed.status == "not yet" and re.search("Mistake:|Likely:", changed.detail)


def test_an_instructors_inputs_are_not_shown_for_broken_code():
    verdict = verdict_on("02_batching", "position_ids", seed="one class")
    assert verdict.status == "not written yet" and not re.search(r"\d", verdict.detail)
