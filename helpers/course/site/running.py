"""Running a solved lesson, demos and all."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from nbgrader.preprocessors import ClearHiddenTests

from helpers.course.lessons import notebook_path
from helpers.errors import UsageError

CELL_SECONDS = 1800
SOLUTION_MARKS = re.compile(r"\n *### (BEGIN|END) SOLUTION")
BROKEN_HEADING = "# The code above mends this broken code, which the learner is given:"


def run(lesson: str, folder: Path) -> NotebookNode:
    path = notebook_path(lesson, folder)
    notebook, _ = ClearHiddenTests().preprocess(nbformat.read(path, as_version=4), {})
    for cell in notebook.cells:
        cell.source = SOLUTION_MARKS.sub("", cell.source.replace("### BROKEN", BROKEN_HEADING))
    client = NotebookClient(
        notebook,
        timeout=CELL_SECONDS,
        skip_cells_with_tag="",
        coalesce_streams=True,
        resources={"metadata": {"path": str(path.parent)}},
    )
    try:
        client.execute()
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        cause = f"{error.ename}: {error.evalue}" if isinstance(error, CellExecutionError) else str(error)
        raise UsageError(f"{lesson} stopped; put this right, and run the command again.\n{cause}") from None
    return notebook
