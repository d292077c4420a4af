"""Makes notebooks/ from solutions/ with nbgrader. Run `python -m helpers.course.publishing [LESSON...]`."""

import sys

import nbformat
from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import ClearSolutions, SaveCells

from helpers.course import figures, install_cell, repairs
from helpers.course.editions.history import STAMP, edition_of
from helpers.course.editions.recording import record
from helpers.course.lessons import CHECKOUT, RELEASED, lesson_named, lesson_names, notebook_path, solutions_folder

README_FIGURES = {"04-figure-cache_step": CHECKOUT / "docs" / "images" / "cache_step.png"}


def learner_version(lesson: str, address: str | None = None) -> str:
    """Return a lesson without its solutions and hidden tests, as `nbgrader generate_assignment` makes it.

    It gains the cell that installs the course on Colab: from the repository at `address`, or else from a wheel.
    """
    notebook = generate_assignment(lesson)
    install_cell.add_to(notebook, lesson, address)
    notebook.metadata[STAMP] = edition_of(notebook.cells)
    return nbformat.writes(notebook) + "\n"


def generate_assignment(lesson: str, db_url: str | None = None) -> NotebookNode:
    """Run nbgrader's steps on a solution, and hand out the repairs' broken code. Fill the gradebook at `db_url`."""
    path = notebook_path(lesson, solutions_folder())
    notebook: NotebookNode = nbformat.read(path, as_version=4)
    names = {"assignment": lesson, "notebook": lesson, "student": ".", "db_url": db_url}
    resources = {"nbgrader": names, "metadata": {"path": str(path.parent)}}
    solutions = [cell.source for cell in notebook.cells]
    for step in GenerateAssignment.preprocessors.default():
        if db_url or step is not SaveCells:  # The one step that needs a gradebook.
            notebook, resources = step().preprocess(notebook, resources)
        if step is ClearSolutions:  # A later step takes each answer cell's checksum.
            for cell, solution in zip(notebook.cells, solutions, strict=True):
                cell.source = repairs.with_broken_code(cell.source, solution)
    return notebook


def publish(lessons: list[str]) -> None:
    """Publish some lessons as drafts. With no lesson named, publish every lesson, and record its edition."""
    for word in lessons or lesson_names(solutions_folder()):
        lesson = lesson_named(word, solutions_folder())
        _redraw_figures(lesson)
        path = notebook_path(lesson, RELEASED)
        path.parent.mkdir(exist_ok=True)
        path.write_text(learner_version(lesson), encoding="utf-8", newline="\n")
        if not lessons:
            record(lesson)


def _redraw_figures(lesson: str) -> None:
    path = notebook_path(lesson, solutions_folder())
    notebook = nbformat.read(path, as_version=4)
    if figures.redraw(notebook, lesson):
        path.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")
    for cell in notebook.cells:
        if cell.get("id") in README_FIGURES:
            README_FIGURES[cell.id].write_bytes(figures.png_in(cell))


if __name__ == "__main__":
    publish(sys.argv[1:])
