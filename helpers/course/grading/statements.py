"""Parsing a cell that may hold anything: magics, syntax errors, or no Python at all."""

import ast
from contextlib import suppress
from itertools import pairwise

from IPython.core.inputtransformer2 import TransformerManager


def parse_cell(source: str) -> list[ast.stmt]:
    """A cell's top-level statements. A cell that can't be parsed has none."""
    return _parse(source)[1]


def split_statements(source: str) -> list[str]:
    """The source of each top-level statement. A cell that can't be parsed stays whole."""
    code, nodes = _parse(source)
    starts = [0]
    for before, node in pairwise(nodes):
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", [])))
        if first > (before.end_lineno or 0):
            starts.append(first - 1)
    lines = code.split("\n")
    return ["\n".join(lines[start:end]) for start, end in pairwise([*starts, len(lines)])]


def _parse(source: str) -> tuple[str, list[ast.stmt]]:
    """Return the cell as plain Python, and its statements."""
    with suppress(Exception):  # Most cells are plain Python already, and IPython's transformer is slow.
        return source, ast.parse(source).body
    try:
        code = TransformerManager().transform_cell(source)
        return code, ast.parse(code).body
    except Exception:  # Whatever it is, the shell will meet it too, and report it.
        return source, []
