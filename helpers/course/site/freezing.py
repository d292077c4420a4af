"""Making a lesson's widgets fit for a page with no kernel behind it."""

from typing import Any

from nbformat import NotebookNode

from helpers.course.widgets.page import Markup, card, chip, join, paragraph, phrase

VIEW, STATE = "application/vnd.jupyter.widget-view+json", "application/vnd.jupyter.widget-state+json"
NOTE = paragraph(Markup("<i>In JupyterLab, these controls move. Here is where they start.</i>"))


def ends_on_widget(cell: NotebookNode) -> bool:
    return any(output.output_type == "execute_result" and VIEW in output.data for output in cell.get("outputs", []))


def freeze_widgets(notebook: NotebookNode) -> None:
    """Replace each widget with a picture of its last state. A progress bar leaves nothing."""
    models = notebook.metadata.pop("widgets", {}).get(STATE, {}).get("state", {})
    for cell in notebook.cells:
        for output in [output for output in cell.get("outputs", []) if VIEW in output.get("data", {})]:
            if output.output_type == "execute_result":
                output.data = {"text/html": str(join(NOTE, _frozen(output.data[VIEW]["model_id"], models)))}
            else:
                cell.outputs.remove(output)


def _frozen(key: str, models: dict[str, Any]) -> Markup:
    state = models[key.removeprefix("IPY_MODEL_")]["state"]
    if "children" in state:
        return paragraph(*(_frozen(child, models) for child in state["children"]))
    value = state["_options_labels"][state["index"]] if "_options_labels" in state else state.get("value")
    match state["_model_name"]:
        case "HTMLModel":
            return Markup(value)
        case "ButtonModel":
            return Markup()
        case "TextareaModel":
            return paragraph(state["description"], " ", phrase(value))
        case "CheckboxModel":
            value = "on" if value else "off"
    return join(card(join(state["description"], " ", chip(value))), " ")
