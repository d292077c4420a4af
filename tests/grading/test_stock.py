"""The lessons are ordinary nbgrader assignments: the real commands make the same notebooks and the same marks."""

import nbformat
import pytest
from nbgrader.utils import compute_checksum

from helpers.course import install_cell
from helpers.course.editions.history import STAMP
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT, lesson_names, notebook_path
from helpers.course.repairs import NOTE, is_repair
from tests.grading import cohort
from tests.grading.submissions import Work

pytestmark = pytest.mark.slow
LESSONS = lesson_names()


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    cohort.stock_course(root, LESSONS)
    return root


@pytest.mark.parametrize("lesson", LESSONS)
def test_generate_assignment_makes_the_committed_notebook_but_for_what_publishing_adds(lesson, course):
    """Publishing adds Colab's cell, the edition's name, and the broken code of each repair."""
    made = nbformat.read(notebook_path(lesson, course / "release"), as_version=4)
    committed = nbformat.read(notebook_path(lesson), as_version=4)
    install_cell.add_to(made, lesson, address=None)
    del committed.metadata[STAMP]
    for stock, ours in zip(made.cells, committed.cells, strict=True):
        if is_repair(ours.source):
            signature = ours.source.partition(NOTE)[0]
            assert stock.source == f"{signature}# YOUR CODE HERE\n    raise NotImplementedError()"
            assert ours.metadata.nbgrader.checksum == compute_checksum(ours)
            ours.source, ours.metadata.nbgrader.checksum = stock.source, stock.metadata.nbgrader.checksum
    assert nbformat.writes(made) == nbformat.writes(committed)


def test_autograde_gives_each_exercise_the_points_that_it_earns(course):
    """One lesson shows this for all, since every test cell has one form, which test_notebooks.py holds.

    That each solution passes is shown in a real kernel by nbval, and without its demos by test_check.py. The root
    conftest.py holds nbgrader's one other rule, that a test cell writes nothing to stderr.
    """
    lesson, points = LESSONS[0], Lesson.read(LESSONS[0]).points
    first, second, *_ = points
    aliased = Work(lesson, CHECKOUT)
    aliased.unsolve(*aliased.names[1:]).write(second, f"{second} = {first}")
    cohort.stock_submit(course, "solved", lesson, bytes(Work(lesson, CHECKOUT)))
    cohort.stock_submit(course, "aliased", lesson, bytes(aliased))
    cohort.nbgrader(course, "autograde", lesson, "--Execute.timeout=300")  # The default is 30 s, imports included.
    assert cohort.stock_scores(course) == {("solved", lesson): sum(points.values()), ("aliased", lesson): points[first]}
