"""A kernel is handed out blank, is kept by `update`, and never affects a mark."""

import json

import pytest

from helpers.course.editions.saving import updated
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.process import Limits
from helpers.course.grading.reading import read_cells
from helpers.course.grading.scoring import score
from helpers.course.kernels import kernel_checker
from helpers.course.lessons import CHECKOUT
from tests.course.kernel_cells import SOLUTIONS, defined, needs_triton
from tests.grading.submissions import Work

every_kernel = pytest.mark.parametrize(("lesson", "name"), SOLUTIONS)


@every_kernel
def test_a_kernel_is_handed_out_blank_and_grading_imports_no_triton(lesson, name):
    blank = Work(lesson, CHECKOUT).blank[name]
    assert "raise NotImplementedError()" in blank and "SOLUTION" not in blank
    assert name not in Lesson.read(lesson).points
    assert [module for module in Lesson.read(lesson).imports if "triton" in module or ".kernels" in module] == []


@needs_triton
@every_kernel
def test_a_blank_kernel_stops_nothing(lesson, name, capsys):
    kernel_checker(lesson)(defined(name, Work(lesson, CHECKOUT).blank[name]))
    assert "not written yet" in capsys.readouterr().out


@every_kernel
@pytest.mark.parametrize("without_ids", [False, True])
def test_a_learners_kernel_survives_an_update_that_changes_its_blank(lesson, name, without_ids):
    work, later = Work(lesson, CHECKOUT), Work(lesson, CHECKOUT)
    later.unsolve(*later.names).write(name, f"# A later edition.\n{later.blank[name]}")
    theirs = work.source(name)
    notebook = updated(Lesson(lesson, bytes(later).decode()), bytes(work.strip(ids=True) if without_ids else work))
    sources = ["".join(cell["source"]) for cell in json.loads(notebook)["cells"]]
    assert [source for source in sources if f"def {name}(" in source] == [theirs]


@pytest.mark.slow
def test_a_kernel_cell_that_would_kill_python_costs_no_point():
    lesson = Lesson.read("15_on_the_gpu")
    work = Work(lesson.name, CHECKOUT).append("norm_kernel", "import os\nos._exit(1)")
    scored = score(lesson, read_cells(bytes(work)), Limits())
    assert {mark.exercise: mark.points for mark in scored.marks} == lesson.points
    assert not next(cell for cell in scored.notebook.cells if cell.id == "15-norm_kernel").outputs
