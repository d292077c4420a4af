"""An error that a notebook shows as a message."""

import textwrap

WIDTH = 70  # JupyterLab has room for 72 columns at 1,024 pixels, with its sidebar open. It wraps in mid-word.


class Notice(Exception):
    """Stops a cell as any error does, without a traceback through code that the learner didn't write."""

    def _render_traceback_(self) -> list[str]:  # IPython's hook.
        return wrapped(str(self))


def wrapped(text: str, width: int = WIDTH) -> list[str]:
    """Break each long line between words. A line that is indented, as code is, goes on with a deeper indent."""
    lines = []
    for line in text.splitlines():
        indent = len(line) - len(line.lstrip(" "))
        hanging = " " * (indent + 4) if indent else ""
        pieces = textwrap.wrap(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
        lines += pieces or [""]
    return lines
