"""An instructor may add a question that is marked by hand. nbgrader then has to see it as it would on its own."""

import nbformat
import pytest
from nbformat.v4 import new_markdown_cell, new_notebook
from nbgrader.preprocessors import ComputeChecksums
from nbgrader.utils import determine_grade

from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.reading import read_cells
from helpers.course.grading.rebuilding import rebuild

BLANK = "YOUR ANSWER HERE"
ROLES = {"grade_id": "why", "grade": True, "solution": True, "locked": False, "points": 2, "schema_version": 3}


@pytest.mark.parametrize(("answer", "score"), [(BLANK, 0), ("Because of padding.", None)])
def test_only_a_question_that_was_answered_waits_for_a_mark(answer, score):
    released = new_notebook(cells=[new_markdown_cell(BLANK, metadata={"nbgrader": ROLES})])
    text = nbformat.writes(ComputeChecksums().preprocess(released, {})[0])
    notebook, _ = rebuild(Lesson("90_toy", text), read_cells(text.replace(BLANK, answer).encode()))
    assert determine_grade(notebook.cells[0]) == (score, 2)


@pytest.mark.filterwarnings("ignore:Object of type .* not in session")
@pytest.mark.parametrize(("auto", "manual"), [(None, None), (0, None), (2, 0), (None, 1.5)])
def test_extra_credit_counts_when_nbgrader_counts_it(auto, manual, tmp_path):
    course = CourseFolder(tmp_path)
    with course.gradebook() as book:
        book.add_assignment("toy")
        book.add_notebook("toy", "toy")
        book.add_grade_cell("why", "toy", "toy", max_score=2, cell_type="markdown")
        book.add_student("ann")
        book.add_submission("toy", "ann")
        grade = book.find_grade("why", "toy", "toy", "ann")
        grade.auto_score, grade.manual_score, grade.extra_credit = auto, manual, 0.25
        book.db.commit()
        expected = book.find_submission("toy", "ann").score
    assert course.entries("toy")["ann"].score == expected
