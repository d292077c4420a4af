"""Makes notebooks/ from solutions/ with nbgrader. Run `python -m helpers.course.publishing [LESSON...]`."""

import sys

import nbformat
from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import ClearSolutions, SaveCells

from helpers.course import figures, install_cell, repairs
from helpers.course.lessons import RELEASED, lesson_names, notebook_path, solutions_folder


def learner_version(lesson: str, address: str | None = None) -> str:
    """Return a lesson without its solutions and hidden tests, as `nbgrader generate_assignment` makes it.

    It gains the cell that installs the course on Colab: from the repository at `address`, or else from a wheel.
    """
    path = notebook_path(lesson, solutions_folder())
    notebook: NotebookNode = nbformat.read(path, as_version=4)
    resources = {"nbgrader": {"assignment": lesson, "notebook": lesson}, "metadata": {"path": str(path.parent)}}
    solutions = {cell.id: cell.source for cell in notebook.cells}
    for step in GenerateAssignment.preprocessors.default():
        if step is not SaveCells:  # The one step that needs a gradebook.
            notebook, resources = step().preprocess(notebook, resources)
        if step is ClearSolutions:  # A later step takes each answer cell's checksum.
            for cell in notebook.cells:
                cell.source = repairs.with_broken_code(cell.source, solutions[cell.id])
    install_cell.add_to(notebook, lesson, address)
    return nbformat.writes(notebook) + "\n"


def publish(lessons: list[str]) -> None:
    for lesson in lessons or lesson_names(solutions_folder()):
        _redraw_figures(lesson)
        path = notebook_path(lesson, RELEASED)
        path.parent.mkdir(exist_ok=True)
        path.write_text(learner_version(lesson), encoding="utf-8", newline="\n")


def _redraw_figures(lesson: str) -> None:
    path = notebook_path(lesson, solutions_folder())
    notebook = nbformat.read(path, as_version=4)
    if figures.redraw(notebook, lesson):
        path.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    publish(sys.argv[1:])
