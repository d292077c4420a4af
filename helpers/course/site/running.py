"""Running a solved lesson, demos and all, and making its outputs fit for a page with no kernel behind it."""

import re
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from nbgrader.preprocessors import ClearHiddenTests

from helpers.course.lessons import notebook_path
from helpers.course.widgets.page import Markup, chip, join, paragraph
from helpers.errors import UsageError

CELL_SECONDS = 1800
VIEW, STATE = "application/vnd.jupyter.widget-view+json", "application/vnd.jupyter.widget-state+json"
SOLUTION_MARKS = re.compile(r"\n *### (BEGIN|END) SOLUTION")


def run(lesson: str, folder: Path) -> NotebookNode:
    path = notebook_path(lesson, folder)
    notebook, _ = ClearHiddenTests().preprocess(nbformat.read(path, as_version=4), {})
    for cell in notebook.cells:
        cell.source = SOLUTION_MARKS.sub("", cell.source)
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
    freeze_widgets(notebook)
    return notebook


def freeze_widgets(notebook: NotebookNode) -> None:
    """Replace each widget with a picture of its last state. A progress bar leaves nothing."""
    models = notebook.metadata.pop("widgets", {}).get(STATE, {}).get("state", {})

    def frozen(key: str) -> Markup:
        state: dict[str, Any] = models[key.removeprefix("IPY_MODEL_")]["state"]
        if "children" in state:
            return paragraph(*map(frozen, state["children"]))
        if state["_model_name"] == "HTMLModel":
            return Markup(state["value"])
        value = state["_options_labels"][state["index"]] if "_options_labels" in state else state.get("value")
        setting = join(state["description"], " ", chip(value), " ") if value is not None else join()
        return paragraph(setting) if isinstance(value, str) and len(value) > 20 else setting

    for cell in notebook.cells:
        for output in [output for output in cell.get("outputs", []) if VIEW in output.get("data", {})]:
            if output.output_type == "execute_result":
                note = paragraph(Markup("<i>In JupyterLab, these controls move. Here is where they start.</i>"))
                output.data = {"text/html": str(join(note, frozen(output.data[VIEW]["model_id"])))}
            else:
                cell.outputs.remove(output)
