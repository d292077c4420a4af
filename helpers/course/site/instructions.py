"""Taking out of a lesson's text what only a reader with a running notebook can do."""

import re
from itertools import pairwise

from nbformat import NotebookNode

from helpers.course.site.freezing import ends_on_widget

DROPPED_PARAGRAPHS = ("**How a lesson works.**", "**In the notebook:**", "Write each answer in", "**Your score:**")
"""The opening words of each."""

LAST_NUMBERED_LIST = re.compile(r"(?:^\d+\. .*\n?)+\Z", re.MULTILINE)


def remove_instructions(notebook: NotebookNode) -> None:
    """Drop each paragraph of instructions, and fold away the list of things to try with an explorer."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            paragraphs = cell.source.split("\n\n")
            cell.source = "\n\n".join(text for text in paragraphs if not text.startswith(DROPPED_PARAGRAPHS))
    for cell, following in pairwise(notebook.cells):
        if cell.cell_type == "markdown" and ends_on_widget(following):
            cell.source = LAST_NUMBERED_LIST.sub(lambda steps: _folded(steps[0]), cell.source)


def _folded(steps: str) -> str:
    defines_a_term = "**" in steps  # The later text relies on the term, so the reader must see this list.
    return f"<details{' open' * defines_a_term}><summary>To try in JupyterLab</summary>\n\n{steps}\n\n</details>"
