"""Makes notebooks/ from solutions/ with nbgrader. Run `python -m helpers.course.publishing [LESSON...]`."""

import sys

import nbformat
from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import SaveCells

from helpers.course import install_cell
from helpers.course.lessons import RELEASED, lesson_names, notebook_path, solutions_folder


def learner_version(lesson: str, address: str | None = None) -> str:
    """Return a lesson without its solutions and hidden tests, as `nbgrader generate_assignment` makes it.

    It gains the cell that installs the course on Colab: from the repository at `address`, or else from a wheel.
    """
    path = notebook_path(lesson, solutions_folder())
    notebook: NotebookNode = nbformat.read(path, as_version=4)
    resources = {"nbgrader": {"assignment": lesson, "notebook": lesson}, "metadata": {"path": str(path.parent)}}
    for step in GenerateAssignment.preprocessors.default():
        if step is not SaveCells:  # The one step that needs a gradebook.
            notebook, resources = step().preprocess(notebook, resources)
    install_cell.add_to(notebook, lesson, address)
    return nbformat.writes(notebook) + "\n"


def publish(lessons: list[str]) -> None:
    for lesson in lessons or lesson_names(solutions_folder()):
        path = notebook_path(lesson, RELEASED)
        path.parent.mkdir(exist_ok=True)
        path.write_text(learner_version(lesson), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    publish(sys.argv[1:])
