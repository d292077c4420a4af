"""A counterexample as text: inputs, then expected above actual, with the numbers in aligned grids."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from helpers.course.checking.compare import ANY, matching, same, wrong_form
from helpers.course.checking.patterns import pattern
from helpers.course.notice import WIDTH

MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 8, 20, 400
Grid = list[list[Any]]


class Words(str):
    """Text that a table shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def draw(inputs: Mapping[str, Any], results: tuple[Any, Any] | None = None, tolerance: float = 0.0) -> list[str]:
    """Lay out the inputs and, given (expected, actual), the parts of them that differ."""
    rows: list[tuple[str, Any]] = list(inputs.items())
    remarks = []
    for part, expected, actual in _differing(*results, tolerance) if results else []:
        rows += [(f"expected {part}".strip(), expected), (f"your {part}" if part else "yours", actual)]
        if remark := wrong_form(expected, actual) or _first_difference(expected, actual, tolerance):
            remarks.append(f"{part}: {remark}" if part else remark)
    return [*table(rows), *(["", *remarks] if remarks else [])]


def clues(expected: Any, actual: Any, tolerance: float) -> list[str]:
    """Say what each wrong part of a result has in common with the right one."""
    found = [(part, pattern(right, own, tolerance)) for part, right, own in _differing(expected, actual, tolerance)]
    return [f"{part}: {clue}" if part else clue for part, clue in found if clue]


def _differing(expected: Any, actual: Any, tolerance: float) -> list[tuple[str, Any, Any]]:
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        parts = [(str(key), expected[key], actual[key]) for key in expected]
    elif _holds_tensors(expected) and isinstance(actual, list | tuple) and len(expected) == len(actual):
        parts = [(f"result[{index}]", part, actual[index]) for index, part in enumerate(expected)]
    else:
        parts = [("", expected, actual)]
    return [part for part in parts if not same(part[1], part[2], tolerance)]


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value)


def _first_difference(expected: Any, actual: Any, tolerance: float) -> str:
    """Point at a wrong element, where there are too many to find it by eye."""
    if not isinstance(expected, Tensor) or expected.numel() <= 8:
        return ""
    wrong = (~matching(expected, actual, tolerance)).nonzero()
    at = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {expected.numel()} values differ, first at {list(at)}: "
        f"expected {expected[at].item():.6g}, yours {actual[at].item():.6g}."
    )


def table(rows: list[tuple[str, Any]]) -> list[str]:
    """Each value stands beside its label or, if the lines would then be too wide, under it."""
    grids = [_grid(value) for _, value in rows]
    cell_width = max((len(_number(cell)) for grid in grids for row in grid or [] for cell in row), default=0)
    bodies = [
        [" ".join(_number(cell).rjust(cell_width) for cell in row) or "[]" for row in grid] if grid else _words(value)
        for (_, value), grid in zip(rows, grids, strict=True)
    ]
    margin = max((len(label) for label, _ in rows), default=0) + 5
    widest_grid = max((len(line) for body, grid in zip(bodies, grids, strict=True) if grid for line in body), default=0)
    beside = margin + widest_grid <= WIDTH and margin <= WIDTH // 2
    margin = margin if beside else 4
    lines = []
    for (label, _), body in zip(rows, bodies, strict=True):
        first, *rest = [piece for line in body for piece in _folded(line, WIDTH - margin)]
        lines += [f"  {label}".ljust(margin) + first] if beside else [f"  {label}", " " * margin + first]
        lines += [" " * margin + piece for piece in rest]
    return lines


def _folded(line: str, width: int) -> list[str]:
    """Break a long line after a space, a control token or a written newline. What follows a break is indented."""
    pieces = [""]
    for word in re.split(r"(?<= )(?=\S)|(?<=\|>)|(?<=\\n)", line):
        if pieces[-1].strip() and len(pieces[-1] + word.rstrip()) > width:
            pieces.append("  ")
        pieces[-1] += word
    return [piece.rstrip() for piece in pieces]


def _grid(value: Any) -> Grid | None:
    """Return a value as rows of numbers, if it is that and is small enough to read."""
    if isinstance(value, Tensor):
        if value.ndim == 0 or value.numel() > MAX_ROWS * MAX_COLUMNS or value.device.type == "meta":
            return None
        matrix = value.reshape(value.shape[-2:]) if value.ndim > 2 and value.shape[:-2].numel() == 1 else value
        value = (matrix.long() if matrix.dtype == torch.bool else matrix).tolist()
    if not isinstance(value, list) or not value:
        return None
    rows = value if all(isinstance(row, list) for row in value) else [value]
    small = len(rows) <= MAX_ROWS and all(len(row) <= MAX_COLUMNS for row in rows)
    return rows if small and all(cell is ANY or isinstance(cell, Real) for row in rows for cell in row) else None


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def _words(value: Any) -> list[str]:
    if isinstance(value, list) and 0 < len(value) <= 2 * MAX_ROWS and all(isinstance(item, dict) for item in value):
        return [_phrase(item) for item in value]
    return [_phrase(value)]


def _phrase(value: Any) -> str:
    if isinstance(value, Tensor) and value.ndim:
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, nn.Module):
        return f"a tiny {type(value).__name__}"
    if hasattr(value, "added_tokens_decoder"):
        return f"a tiny tokenizer with the control tokens {' '.join(map(str, value.added_tokens_decoder.values()))}"
    if isinstance(value, list | tuple) and _holds_tensors(value):
        text = f"[{', '.join(map(_phrase, value))}]"
    elif isinstance(value, set | frozenset):
        text = "{" + ", ".join(map(repr, sorted(value, key=lambda item: (len(str(item)), str(item))))) + "}"
    else:
        text = f"{value:.6g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + " ..."
