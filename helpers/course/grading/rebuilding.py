"""The notebook that is graded: the released one, with the learner's answers and added cells put into it.

Tests, points and metadata all come from the release, so nothing that happened to the learner's copy can change them.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence

from nbformat import NotebookNode
from nbgrader.utils import is_solution

from helpers.course.grading.lesson import Lesson, exercise_of, grade_id, hidden_line, is_demo, is_test
from helpers.course.grading.reading import Cell

ADDED = "added-"  # How the ids of the learner's own cells begin.


def rebuild(lesson: Lesson, theirs: Sequence[Cell]) -> tuple[NotebookNode, list[str]]:
    """Return the notebook to run, and a few words on each thing that had to be repaired."""
    notebook = copy.deepcopy(lesson.notebook)
    ours = notebook.cells
    places = _places(ours, theirs)
    anchors: dict[Cell, int] = {}  # The learner's cells that one of ours stands for, and which.
    repairs = []
    for index, cell in enumerate(ours):
        copies = [their for their in theirs if places[their] == index]
        if grade_id(cell) and sum(their.id == cell.id or their.grade_id != "" for their in copies) > 1:
            repairs.append("duplicated cell merged")
        if not is_solution(cell):
            anchors |= dict.fromkeys(copies, index)
        if is_test(cell):
            if not any(cell.source in their.source for their in copies):
                repairs.append("test cell restored")
            cell.source += "\n" + hidden_line(exercise_of(cell))
        elif is_solution(cell):
            others = [their for their in theirs if not their.is_demo and places[their] is None]
            others += [their for their in theirs if their.grade_id and their not in copies]
            anchors |= {their: index for their in copies if their.source.strip() == cell.source.strip()}
            if answer := _answer(cell, copies, others):
                if answer.source.strip() != cell.source.strip():  # nbgrader knows an unanswered cell by its checksum.
                    cell.source = answer.source if cell.cell_type == "code" else _as_text(answer.source)
                if answer in copies or not copies:
                    anchors.setdefault(answer, index)
                if answer not in copies:
                    repairs.append("answer found by its function's name")
                elif not answer.grade_id:
                    repairs.append("metadata restored")
    notebook.cells = _with_added(ours, theirs, anchors)
    return notebook, list(dict.fromkeys(repairs))


def _places(ours: Sequence[NotebookNode], theirs: Sequence[Cell]) -> dict[Cell, int | None]:
    """Which of our cells each of theirs began as: by nbgrader's id, else by the cell's id, else by its text."""
    by_grade_id = {grade_id(cell): index for index, cell in enumerate(ours)}
    by_id = {cell.id: index for index, cell in enumerate(ours)}
    by_text = {cell.source.strip(): index for index, cell in enumerate(ours)}
    return {
        cell: by_grade_id.get(cell.grade_id, by_id.get(cell.id, by_text.get(cell.source.strip()))) for cell in theirs
    }


def _answer(blank: NotebookNode, copies: list[Cell], others: list[Cell]) -> Cell | None:
    """The last written definition in the answer's own cell or its copies, or failing that, anywhere."""
    written = [cell for cell in (*others, *copies) if blank.source.strip() not in cell.source]
    defining = [cell for cell in written if cell.defines(re.escape(str(grade_id(blank))))]
    candidates = defining or [cell for cell in copies if cell.source.strip() != blank.source.strip()] or copies
    return candidates[-1] if candidates else None


def _with_added(ours: list[NotebookNode], theirs: Sequence[Cell], anchors: dict[Cell, int]) -> list[NotebookNode]:
    """Put each of the learner's other cells after the lesson's cell that it followed."""
    added = defaultdict(list)
    place = next((index for index, cell in enumerate(ours) if cell.cell_type == "code"), 0)  # Set-up runs first.
    first = place
    for number, cell in enumerate(theirs):
        if cell in anchors:
            place = max(first, anchors[cell])
        if cell.source.strip() and (cell not in anchors or _is_edit(cell, ours[anchors[cell]])):
            added[place].append(_added_cell(cell, number))
    return [cell for index, own in enumerate(ours) for cell in (own, *added[index])]


def _is_edit(cell: Cell, own: NotebookNode) -> bool:
    """Whether the learner wrote code in a cell that the lesson gave, such as an import in the set-up cell."""
    return cell.is_code and not (grade_id(own) or is_demo(own)) and cell.source.strip() != own.source.strip()


def _added_cell(cell: Cell, number: int) -> NotebookNode:
    node = NotebookNode(id=f"{ADDED}{number}", metadata=NotebookNode())
    if cell.is_code and not cell.is_demo:
        node.update(cell_type="code", source=cell.source, outputs=[], execution_count=None)
    else:
        node.update(cell_type="markdown", source=_as_text(cell.source))
    return node


def _as_text(markdown: str) -> str:
    """Fence a learner's Markdown, since Formgrader would run the HTML in it."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", markdown)))
    return f"{fence}text\n{markdown}\n{fence}"
