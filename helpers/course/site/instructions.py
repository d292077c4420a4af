"""Taking out of a lesson's text what only a reader with a running notebook can do."""

import re
from itertools import pairwise

from nbformat import NotebookNode

from helpers.course.site.freezing import ends_on_widget

DROPPED_PARAGRAPHS = ("**How a lesson works.**", "Replace each `raise NotImplementedError()`", "**Your score:**")
"""The opening words of each."""

REWRITES = {
    "Try all three on real logits:": "Here are all three, on real logits.",
    "Find the one setting in which all three rows agree with their solo runs. "
    "Then undo each part by itself, and see what it was for.": "Only one setting makes every row right.",
    " In the explorer:": "",
    " Type one into the explorer above, and tick *keep content as text* to see the difference.": "",
    "Every message can be edited, and the colours show what pressing Send would reuse.": (
        "The colours show what sending the last message would reuse."
    ),
    "Try both ideas on the same real layer.": "The explorer applies both ideas to the same real layer.",
    "Before you run the cell, guess": "Before you read the table, guess",
    " Running this cell a second time trains further; run the cell that attaches the adapters to start afresh.": "",
    "Step through some real words, and see what makes one negative. Then read one as 4-bit fields: nothing": "Nothing",
    " Lay each misread over the suspect's weights, and decide which fits before you go on.": "",
    " Read on while it works.": "",
    " Try it:": "",
    "Save your earlier notebooks, and run this cell. It checks them,": "This cell checks your earlier notebooks,",
    " Run it again whenever you have mended one.": "",
    " Change their words, or call `talk` from a cell of your own.": "",
    "Cut `RULES` to one sentence and run these cells again: there is then": "With `RULES` cut to one sentence there is",
}

LAST_NUMBERED_LIST = re.compile(r"(?:^\d+\. .*\n?)+\Z", re.MULTILINE)


def remove_instructions(notebook: NotebookNode) -> None:
    """Drop or reword each instruction. The list of things to try with an explorer is folded away."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            paragraphs = cell.source.split("\n\n")
            cell.source = "\n\n".join(text for text in paragraphs if not text.startswith(DROPPED_PARAGRAPHS))
            for instruction, statement in REWRITES.items():
                cell.source = cell.source.replace(instruction, statement)
    for cell, following in pairwise(notebook.cells):
        if cell.cell_type == "markdown" and ends_on_widget(following):
            cell.source = LAST_NUMBERED_LIST.sub(lambda steps: _folded(steps[0]), cell.source)


def _folded(steps: str) -> str:
    defines_a_term = "**" in steps  # The later text relies on the term, so the reader must see this list.
    return f"<details{' open' * defines_a_term}><summary>To try in JupyterLab</summary>\n\n{steps}\n\n</details>"
