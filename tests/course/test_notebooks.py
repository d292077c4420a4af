"""The form of the lessons, and that notebooks/ is what nbgrader makes of solutions/."""

import re

import nbformat
import pytest

from helpers.course.checking.checker import exercises_of
from helpers.course.lessons import CHECKOUT, RELEASED, lesson_names, notebook_path, solutions_folder
from helpers.course.publishing import learner_version

SOLUTIONS = solutions_folder()
every_lesson = pytest.mark.parametrize("lesson", lesson_names(SOLUTIONS))


def cells(lesson, folder=SOLUTIONS, role=None):
    found = nbformat.read(notebook_path(lesson, folder), as_version=4).cells
    return [cell for cell in found if role is None or cell.metadata.get("nbgrader", {}).get(role)]


def test_every_lesson_is_published():
    assert lesson_names(RELEASED) == lesson_names(SOLUTIONS) != []


@every_lesson
def test_the_learners_version_is_not_stale(lesson):
    published = notebook_path(lesson).read_text(encoding="utf-8")
    assert published == learner_version(lesson), "run `python -m helpers.course.publishing`"


@every_lesson
def test_the_learners_version_holds_no_solution_or_hidden_test(lesson):
    code = "\n".join(cell.source for cell in cells(lesson, RELEASED) if cell.cell_type == "code")
    assert not re.search(r"BEGIN SOLUTION|BEGIN HIDDEN|hidden=True", code)
    for cell in cells(lesson, RELEASED, "solution"):
        assert "raise NotImplementedError()" in cell.source


@every_lesson
def test_each_exercise_has_one_answer_cell_and_one_test_cell(lesson):
    names = list(exercises_of(lesson))
    assert [cell.metadata.nbgrader.grade_id for cell in cells(lesson, role="solution")] == names
    assert [(cell.metadata.nbgrader.grade_id, cell.source) for cell in cells(lesson, role="grade")] == [
        (f"{name}-check", f"check({name})\n### BEGIN HIDDEN TESTS\ncheck({name}, hidden=True)\n### END HIDDEN TESTS")
        for name in names
    ]


@every_lesson
def test_the_opening_states_the_time_and_the_points(lesson):
    points = sum(cell.metadata.nbgrader.points for cell in cells(lesson, role="grade"))
    assert re.search(rf"\b\d+ minutes\b.*\b{points} points\b", cells(lesson)[0].source)


@every_lesson
def test_notebooks_hold_no_outputs_and_have_chosen_ids(lesson):
    for cell in cells(lesson):
        assert not cell.get("outputs") and cell.get("execution_count") is None
        assert cell.id.startswith(f"{lesson[:2]}-")


@every_lesson
def test_only_demos_load_a_real_model(lesson):
    for cell in cells(lesson):
        if cell.cell_type == "code" and re.search(r"demo\.load|helpers\.load|from_pretrained", cell.source):
            assert "skip-execution" in cell.metadata.get("tags", []), cell.id


@every_lesson
def test_the_first_cell_says_how_to_install_the_course(lesson):
    title, install = cells(lesson, RELEASED)[:2]
    assert "Colab" in title.source and "%pip install" in install.source
    assert install.metadata.tags == ["skip-execution"]
    assert not any(re.search(r"\bURL\b", cell.source) for cell in cells(lesson, RELEASED))


@every_lesson
def test_a_lesson_ends_with_what_lies_beyond_it_and_links_to_the_next(lesson):
    ending, later = cells(lesson)[-1].source, [name for name in lesson_names(SOLUTIONS) if name > lesson]
    assert "## Beyond this lesson" in ending and "**Read next:**" in ending
    assert re.findall(r"\]\(\.\./(\S+)\)", ending)[:1] == [f"{name}/{name}.ipynb" for name in later[:1]]
    for path in re.findall(r"`((?:helpers|docs)/\S+)`", ending):
        assert (CHECKOUT / path).exists()
