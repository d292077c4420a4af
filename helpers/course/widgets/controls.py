"""Controls above a picture that follows them. Only what ipywidgets 7.7 has too is used, since Colab has that."""

import textwrap
from collections.abc import Callable
from typing import Any

import ipywidgets

from helpers.course.widgets.page import Markup, alert

BOX_COLUMNS = 52  # Fewer characters than a line of a text box holds in a narrow window, since letters differ in width.
MOST_ROWS = 12  # A longer text scrolls in its box.
LABEL_WIDTH = "110px"


def text_box(description: str, text: str, placeholder: str = "") -> ipywidgets.Textarea:
    """A box that has a line of its own, and grows with its text."""
    box = ipywidgets.Textarea(
        text,
        description=description,
        placeholder=placeholder,
        rows=_rows(text),
        layout={"width": "calc(100% - 4px)", "max_width": "820px"},  # A widget has a margin of 2 pixels.
        style={"description_width": LABEL_WIDTH},
    )
    box.observe(lambda change: setattr(box, "rows", _rows(change["new"])), names="value")
    return box


def _rows(text: str) -> int:
    lines = text[: MOST_ROWS * BOX_COLUMNS].split("\n")
    return min(MOST_ROWS, sum(len(textwrap.wrap(line, BOX_COLUMNS)) or 1 for line in lines))


def failure(error: Exception) -> Markup:
    """An error in a control's callback, for the picture to show. A notebook would show the error nowhere."""
    return alert(f"That failed with {type(error).__name__}: {textwrap.shorten(str(error), 300)}")


def explorer(render: Callable[..., Markup], **controls: Any) -> ipywidgets.VBox:
    """Show `render(**values)` under the controls, and draw it again whenever one changes."""

    def draw() -> Markup:
        return render(**{name: control.value for name, control in controls.items()})

    def refresh(_: object) -> None:
        try:
            view.value = draw()
        except Exception as error:  # `render` may call the learner's function, or be given any text.
            view.value = failure(error)

    view = ipywidgets.HTML(draw())
    for control in controls.values():
        _fit(control)
        control.observe(refresh, names="value")
    bar_of_controls = ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap", "grid_gap": "0 16px"})
    return ipywidgets.VBox([bar_of_controls, view])


def _fit(control: Any) -> None:
    """Make a control as wide as its description and its values need."""
    if isinstance(control, ipywidgets.Textarea):  # `text_box` has done so.
        return
    control.style.description_width = "initial"
    is_slider = hasattr(control, "readout")
    control.layout.width = f"calc({len(control.description)}ch + 220px)" if is_slider else "auto"
