"""Every kernel exercise of every lesson: its cells, its mistakes, its right answers, and the cards that it runs on."""

import subprocess
import sys
from importlib import import_module

import pytest

from helpers.course.kernels import kernel_checker
from helpers.course.lessons import lesson_number, lesson_slug, notebook_path, solutions_folder
from helpers.course.notebook.outline import read_cells
from tests.course.kernel_cells import SOLUTIONS, defined, in_learners_process, needs_triton

every_kernel = pytest.mark.parametrize(("lesson", "name"), SOLUTIONS)
every_lesson = pytest.mark.parametrize("lesson", sorted({lesson for lesson, _ in SOLUTIONS}))
SHARED_MEMORY = {75: 64 * 1024, 90: 227 * 1024}  # The most bytes that one program may use, on a T4 and on an H100.


def verdict_on(lesson, name, edits):
    return kernel_checker(lesson).verdict(defined(name, SOLUTIONS[lesson, name], edits))


def answers_of(lesson):
    return import_module(f"tests.course.answers.{lesson_slug(lesson)}")


@every_lesson
def test_each_kernel_has_an_answer_cell_and_a_check_that_graders_skip(lesson):
    cells = {cell["id"]: cell for cell in read_cells(notebook_path(lesson, solutions_folder()))}
    assert list(kernel_checker(lesson).exercises) == [name for own, name in SOLUTIONS if own == lesson]
    for name in kernel_checker(lesson).exercises:
        answer, check = cells[f"{lesson_number(lesson)}-{name}"], cells[f"{lesson_number(lesson)}-{name}-run"]
        assert not answer["metadata"]["nbgrader"]["grade"] and "nbgrader" not in check["metadata"]
        assert check["source"] == f"check_kernel({name})"
    for cell in cells.values():
        if cell["cell_type"] == "code" and ("triton" in cell["source"] or "check_kernel" in cell["source"]):
            assert cell["metadata"]["tags"] == ["skip-execution"], cell["id"]


@needs_triton
@every_kernel
@pytest.mark.slow
def test_each_mistake_is_caught_and_named(lesson, name):
    wrong = answers_of(lesson).WRONG_KERNELS[name]
    listed = {mistake.name for mistake in kernel_checker(lesson).exercises[name].mistakes}
    assert len(listed) >= 3 and listed <= set(wrong)
    for mistake, edits in wrong.items():
        verdict = in_learners_process(verdict_on, lesson, name, edits)
        assert (verdict.status, verdict.mistake) == ("not yet", mistake), str(verdict)


@needs_triton
@every_kernel
@pytest.mark.slow
def test_the_solution_and_other_right_answers_are_accepted(lesson, name):
    others = answers_of(lesson).RIGHT_KERNELS[name]
    assert len(others) >= 2
    for edits in [{}, *others]:
        verdict = in_learners_process(verdict_on, lesson, name, edits)
        assert verdict.passed, f"{edits}: {verdict}"


def machine_code(lesson, name, capability):
    from helpers.course.kernels.compiler import Compiled

    exercise = kernel_checker(lesson).exercises[name]
    compiled = Compiled(defined(name, SOLUTIONS[lesson, name]), capability, to_machine_code=True)
    exercise.launch(compiled, *exercise.timed())
    return compiled.binary.asm["cubin"], compiled.binary.metadata.shared


@needs_triton
@every_kernel
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_solution_compiles_at_a_real_size_and_fits_the_card(lesson, name, capability):
    cubin, shared_bytes = in_learners_process(machine_code, lesson, name, capability)
    assert cubin.startswith(b"\x7fELF") and shared_bytes <= SHARED_MEMORY[capability]


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
from helpers.course.kernels import kernel_checker
from tests.course.kernel_cells import SOLUTIONS, defined
for (lesson, name), source in SOLUTIONS.items():
    check_kernel, kernel = kernel_checker(lesson), defined(name, source)
    check_kernel(kernel)
    assert not check_kernel.passes(kernel)
"""


@pytest.mark.slow
def test_without_triton_each_cell_says_so_and_stops_nothing():
    printed = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True, capture_output=True, text=True).stdout
    assert printed.count("Skipped: Triton can't be imported") == printed.count("is defined, but") == len(SOLUTIONS)


@needs_triton
@every_kernel
@pytest.mark.gpu
def test_on_a_gpu_the_solution_is_right_at_a_real_size_and_is_timed(lesson, name, capsys):
    kernel_checker(lesson)(defined(name, SOLUTIONS[lesson, name]))
    assert capsys.readouterr().out.count("microseconds") == 2
