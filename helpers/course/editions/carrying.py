"""Laying a learner's work out in the installed edition of a lesson.

`update` saves this layout, and grading runs it for a notebook that has not been updated. So both get the same marks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nbformat import NotebookNode
from nbgrader.utils import is_solution

from helpers.course.definitions import statements_of
from helpers.course.editions.edits import notes_in, pieces_of, typed_lines
from helpers.course.editions.history import Version
from helpers.course.editions.needs import left_below
from helpers.course.editions.origins import is_outdated, origins
from helpers.course.grading.lesson import Lesson, grade_id, is_demo
from helpers.course.grading.reading import Cell

NOTES = "*Your notes, from the earlier edition of this lesson:*\n\n"
EDITED_DEMO = "# Your edited copy of a demo, from the earlier edition of this lesson.\n"
OWN_CODE = "# Your code needs these lines, from a cell of the earlier edition of this lesson.\n"
COPIED = "# The next answer needs these lines of yours. They stood above it before the exercises were reordered.\n"

Place = tuple[int, bool]
"""The index of a cell of the lesson, and whether the place is below that cell or above it."""


@dataclass(frozen=True, eq=False)
class Carried:
    """A cell of the updated notebook."""

    cell: Cell
    ours: NotebookNode | None = None
    """The lesson's cell that this cell stands for."""
    theirs: Cell | None = None
    """The learner's cell that this cell comes from."""


def as_current(lesson: Lesson, theirs: Sequence[Cell]) -> Sequence[Cell]:
    """The cells to grade. A deleted answer or test stays deleted, so that grading can remark on it."""
    if not is_outdated(lesson, theirs):
        return theirs
    return [one.cell for one in carry(lesson, theirs) if one.theirs or not one.cell.grade_id]


def carry(lesson: Lesson, theirs: Sequence[Cell]) -> list[Carried]:
    """Every cell of the lesson, with the learner's answers in them, and the learner's other work between them."""
    layout = _Layout(lesson, theirs)
    for position in range(len(theirs)):
        layout.add(position)
    return list(_with_needs(layout.cells(), theirs, lesson))


class _Layout:
    def __init__(self, lesson: Lesson, theirs: Sequence[Cell]) -> None:
        self._lesson, self._theirs = lesson, theirs
        self._origins = origins(lesson, theirs)
        self._given = [Carried(_cell_of(cell), cell) for cell in lesson.notebook.cells]
        self._added: dict[Place, list[Carried]] = defaultdict(list)

        indexes = {cell.id: index for index, cell in enumerate(lesson.notebook.cells)}
        self._indexes = {
            cell: indexes[origin.version.id]
            for cell, origin in self._origins.items()
            if origin.version.id in indexes and not origin.is_extra
        }
        """For each of the learner's cells that stands for a cell of this edition, the index of that cell."""

    def cells(self) -> list[Carried]:
        return [
            one
            for index, given in enumerate(self._given)
            for one in (*self._added[index, False], given, *self._added[index, True])
        ]

    def add(self, position: int) -> None:
        cell = self._theirs[position]
        origin, index = self._origins.get(cell), self._indexes.get(cell)
        if origin is None:
            self._add_own(cell, position)
        elif index is not None and self._stays(origin.version):
            given = self._given[index]
            is_graded = origin.version.kind in ("answer", "test")
            kept = cell if is_graded else replace(given.cell, source=cell.source, is_code=cell.is_code)
            self._given[index] = Carried(kept, given.ours, cell)
        elif self._stays(origin.version):
            self._add_own(cell, position)
        else:
            self._add_edits(position, origin.version)

    def _stays(self, version: Version) -> bool:
        """Whether the learner's cell is kept whole: an answer, a test, or a cell that this edition has not changed."""
        return version.kind in ("answer", "test") or version == self._lesson.versions.get(version.id)

    def _add_own(self, cell: Cell, position: int) -> None:
        self._added[self._place(position)].append(Carried(cell, theirs=cell))

    def _add_edits(self, position: int, version: Version) -> None:
        """Keep what the learner typed into a cell that this edition has changed or removed."""
        cell, history = self._theirs[position], self._lesson.history
        edit = replace(cell, id="", grade_id="")
        if version.kind == "code" and cell.is_code:
            self._add_code(position, version)
        elif not typed_lines(cell.source, version, history):
            return
        elif version.kind == "demo" and cell.is_code:
            self._add_part(replace(edit, source=_headed(EDITED_DEMO, cell.source), is_demo=True), position)
        elif cell.is_code:  # The learner has turned our text into a code cell.
            self._add_part(replace(edit, source=notes_in(cell.source, version, history)), position)
        else:
            notes = NOTES + notes_in(cell.source, version, history)
            self._add_part(replace(edit, source=notes), position)

    def _add_code(self, position: int, version: Version) -> None:
        """Lines that the learner typed above all of ours, such as a setting that must precede an import, stay above."""
        cell = self._theirs[position]
        pieces = pieces_of(cell.source, version, self._lesson.history)
        first = next((number for number, piece in enumerate(pieces) if not piece.is_theirs), 0)
        for is_below, part in ((False, pieces[:first]), (True, pieces[first:])):
            kept = [piece.source for piece in part if piece.is_theirs or self._is_still_needed(piece.source)]
            if code := "\n".join(kept).strip("\n"):
                self._add_part(Cell(_headed(OWN_CODE, code), True, False, "", ""), position, is_below)

    def _add_part(self, part: Cell, position: int, is_below: bool = True) -> None:
        cell = self._theirs[position]
        place = (self._indexes[cell], is_below) if cell in self._indexes else self._place(position)
        self._added[place].append(Carried(part, theirs=cell))

    def _is_still_needed(self, statement: str) -> bool:
        """Whether a statement of ours, such as an import, defines a name that only the learner's code still uses."""
        given = [cell.source for cell in self._lesson.notebook.cells if self._lesson.versions[cell.id].kind == "code"]
        if any(statement.strip() in source.split("\n") for source in given):
            return False
        dropped = _bound_in([statement]) - _bound_in(given)
        code = "\n".join(cell.source for cell in self._theirs if cell.is_code and self._was_written(cell))
        return any(re.search(rf"\b{name}\b", code) for name in dropped)

    def _was_written(self, cell: Cell) -> bool:
        origin = self._origins.get(cell)
        return origin is None or bool(typed_lines(cell.source, origin.version, self._lesson.history))

    def _place(self, position: int) -> Place:
        """Where a learner's cell goes: under the nearest of the lesson's cells that stood above it.

        A cell between an exercise's text and its answer goes just above the answer instead.
        """
        above, below = self._theirs[:position], self._theirs[position + 1 :]
        previous = next((cell for cell in reversed(above) if cell in self._origins), None)
        following = next((cell for cell in below if cell in self._origins), None)
        anchor = next((cell for cell in reversed(above) if cell in self._indexes), None)
        place = (self._indexes[anchor], True) if anchor else (0, False)
        if previous and not previous.is_code and following in self._indexes:
            index = self._indexes[following]
            place = (index, False) if is_solution(self._lesson.notebook.cells[index]) else place
        return self._beside_answer(place, position)

    def _beside_answer(self, place: Place, position: int) -> Place:
        """Keep a second definition of an answer on the same side of the answer cell and of the test cell.

        The last definition above the test is the one that is graded, so moving it could change the mark.
        """
        for other, index in self._indexes.items():
            name = grade_id(self._lesson.notebook.cells[index])
            if name and self._theirs[position].defines(name.removesuffix("-check")):
                is_below = self._theirs.index(other) < position
                place = max(place, (index, True)) if is_below else min(place, (index, False))
        return place


def _with_needs(cells: list[Carried], theirs: Sequence[Cell], lesson: Lesson) -> Iterator[Carried]:
    """Above each answer, copy what the answer needs from the learner's cells that are no longer above it."""
    positions = {cell: position for position, cell in enumerate(theirs)}
    own = [one for one in cells if one.theirs and one.cell.is_code and not one.cell.is_demo]
    before = sorted(own, key=lambda one: positions[one.theirs] if one.theirs else 0)
    above: list[str] = []
    for one in cells:
        if one in own and one.ours and is_solution(one.ours):
            were_above = [other.cell.source for other in before[: before.index(one)]]
            if code := left_below(one.cell.source, were_above, above, lesson.points):
                above.append(code)
                yield Carried(Cell(COPIED + code, True, False, "", ""))
        if one in own:
            above.append(one.cell.source)
        yield one


def _cell_of(ours: NotebookNode) -> Cell:
    return Cell(ours.source, ours.cell_type == "code", is_demo(ours), ours.id, grade_id(ours) or "")


def _headed(comment: str, code: str) -> str:
    """A cell magic works only on the first line."""
    return code if code.lstrip().startswith(("%%", comment)) else comment + code


def _bound_in(cells: list[str]) -> set[str]:
    return {name for cell in cells for statement in statements_of(cell) for name in statement.binds}
