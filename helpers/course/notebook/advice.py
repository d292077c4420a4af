"""The words that tell a learner which cells to run."""

import textwrap
from collections.abc import Container, Sequence

from helpers.course.notebook.outline import Cell
from helpers.course.notice import WIDTH


def run_first(name: str, cells: Sequence[Cell], lost: Container[Cell]) -> str:
    """`cells` have not run, and so `name` is not defined. The learner's saved notebook lacks those that are `lost`."""
    which = "the following cell" if len(cells) == 1 else "the following cells in order"
    parts = [_fill(f"`{name}` is not defined yet. Run {which}, and then this cell again:")]
    parts.append("\n".join(_entry(number, cell) for number, cell in enumerate(cells, 1)))
    if cells[0].is_setup:
        parts.append(_fill("A kernel starts empty, so cells must run again after a restart."))
    for cell in cells:
        if cell.exercise:
            accident = f"If you emptied or deleted the answer cell, or renamed `{cell.exercise}`, start again from"
            parts += [_fill(f"{accident} this code:"), cell.source]
        elif cell in lost:
            parts += [_fill(f"Your saved notebook lacks {_title(cell)}. Paste this code into a new cell:"), cell.source]
    return "\n\n".join(parts)


def not_loaded(reason: str) -> str:
    return f"Skipped: {reason}\nYou can go on, and run this cell again later."


def skipped_for_want_of(loader: Cell) -> str:
    return f'Skipped: this demo needs the model. See the cell under "{loader.heading}".'


def _entry(number: int, cell: Cell) -> str:
    title = _fill(f"{number}. {_title(cell)}", indent=3)
    first_line = textwrap.shorten(cell.source.partition("\n")[0], WIDTH - 15, placeholder=" ...")
    return f"{title}\n   first line: {first_line}"


def _title(cell: Cell) -> str:
    if cell.is_setup:
        return "the setup cell at the top of the lesson"
    return f'the {"answer cell" if cell.exercise else "cell"} under "{cell.heading}"'


def _fill(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=" " * indent)
