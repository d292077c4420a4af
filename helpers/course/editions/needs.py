"""What an answer needs from the learner's other cells, when a new edition has put the exercises in another order."""

import ast
from collections.abc import Collection, Sequence
from contextlib import suppress

from helpers.course.definitions import needed, statements_of


def left_below(answer: str, were_above: Sequence[str], are_above: Sequence[str], exercises: Collection[str]) -> str:
    """The statements to run before `answer`, so that each name that it uses means what it meant before.

    The other exercises' functions are left out, since the check supplies them.
    """
    if list(were_above) == list(are_above):
        return ""
    names = _from_other_cells(answer).difference(exercises)
    with suppress(RecursionError, ValueError):  # An expression too deep, or a number too long, to write out.
        before, now = (_needed_code(names, cells, exercises) for cells in (were_above, are_above))
        if now[-len(before) :] != before:
            return "\n".join(before)
    return ""


def _from_other_cells(answer: str) -> set[str]:
    statements = statements_of(answer)
    own = {name for statement in statements for name in statement.binds - statement.reads}
    return {name for statement in statements for name in statement.reads} - own


def _needed_code(names: set[str], cells: Sequence[str], exercises: Collection[str]) -> list[str]:
    statements = [statement for cell in cells for statement in statements_of(cell)]
    return [ast.unparse(statement.node) for statement in needed(names, statements, given=exercises)]
