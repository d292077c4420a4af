"""Which column of an exported gradebook takes each lesson's marks."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from helpers.course.contents import Entry
from helpers.course.grading.class_list import ClassList
from helpers.course.grading.instructor import choose_lessons
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.records import PlatformSettings
from helpers.course.lessons import is_called
from helpers.errors import UsageError

FILLER_WORDS = {"the", "lesson", "lab", "homework", "hw", "assignment", "week", "notebook", "decodelab"}
NUMBERED = r"(?:Assignment: )?(?:decodelab|lesson|decodelab lesson) (\d+[a-z]?)"
DECORATION = r" \((\d+|Real)\)$"  # Canvas adds the assignment's id to its title, and Moodle the kind of value.


@dataclass(frozen=True)
class Column:
    index: int
    heading: str
    lessons: list[str]
    """Their marks are added up, if the instructor gave several lessons one column."""
    factor: float
    """What turns our points into the column's."""


def remember_columns(settings: PlatformSettings, export: ClassList, answers: Sequence[str]) -> None:
    """Apply each `--lms-column LESSON=HEADING`."""
    for answer in answers:
        lessons, equals, wanted = (part.strip() for part in answer.partition("="))
        if not equals or not lessons:
            raise UsageError(f"--lms-column is {answer!r}; write LESSON=HEADING, as in --lms-column '1=Homework 1'.")
        wanted, headings = " ".join(wanted.split()), export.table.headings
        found = [heading for heading in headings if heading == wanted]
        found = found or [heading for heading in headings if re.sub(DECORATION, "", heading) == wanted]
        if wanted and len(found) != 1:
            problem = f"{len(found)} columns are" if found else "No column is"
            raise UsageError(f"{problem} headed {wanted!r}; choose from {_choices(export)}.")
        settings.columns |= dict.fromkeys(choose_lessons([lessons]), found[0] if wanted else "")


def find_columns(
    export: ClassList, settings: PlatformSettings, lessons: Mapping[str, Lesson], required: Collection[str]
) -> list[Column]:
    """Refuse if a `required` lesson has no column. Any other lesson without one is left out."""
    by_index = defaultdict(list)
    for name, lesson in lessons.items():
        if settings.columns.get(name) == "" or (export.layout == "worksheet" and name not in required):
            continue
        found = _candidates(export, settings, lesson)
        if len(found) == 1:
            by_index[found[0]].append(name)
        elif name in required:
            raise UsageError(
                f"{len(found) or 'No'} column{'s' * bool(found)} of the gradebook can be matched to {name}. Say which "
                f"it is with --lms-column {shlex.quote(name + '=HEADING')}, or leave HEADING out if it has none. "
                f"The headings are {_choices(export)}."
            )

    columns = []
    for index, names in by_index.items():
        heading, ours = export.table.headings[index], sum(_max_score(lessons[name]) for name in names)
        theirs = _points_possible(export, index)
        if theirs in (None, ours) or settings.scale:
            columns.append(Column(index, heading, names, (theirs or ours) / ours))
        elif set(names) & set(required):
            raise UsageError(
                f"The column {heading!r} is out of {theirs:g}, and {' + '.join(names)} out of {ours:g}. Change the "
                "points on the platform and export again, or add --lms-scale to scale the marks."
            )
    return columns


def number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if re.fullmatch(r"-?\d+([.,]\d+)?(E[+-]\d\d?)?", cell) else None


def _candidates(export: ClassList, settings: PlatformSettings, lesson: Lesson) -> list[int]:
    headings = export.table.headings
    if settings.columns.get(lesson.name) in headings:
        return [headings.index(settings.columns[lesson.name])]
    if export.layout == "worksheet":  # Its one column of marks has the same heading every week.
        return [index for index, heading in enumerate(headings) if heading in ("Grade", *settings.columns.values())]
    taken = settings.columns.values()
    return [index for index, heading in enumerate(headings) if heading not in taken and _names(heading, lesson)]


def _names(heading: str, lesson: Lesson) -> bool:
    """Whether a heading is the lesson's title, or `Lesson N`. `Homework 1` may be any lesson, and so is neither."""
    title = re.sub(DECORATION, "", heading)
    if numbered := re.fullmatch(NUMBERED, title, re.IGNORECASE):
        return is_called(lesson.name, numbered[1])
    return bool(_words(title)) and _words(title) in (_words(lesson.name), _words(Entry.of(lesson).title))


def _words(text: str) -> list[str]:
    words = re.findall(r"[^\W_]+", text.casefold())
    return [word for word in words if word not in FILLER_WORDS and not re.fullmatch(r"(hw|lab)?\d+[a-z]?", word)]


def _max_score(lesson: Lesson) -> float:
    """With any questions that are marked by hand."""
    return float(sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in lesson.notebook.cells))


def _points_possible(export: ClassList, index: int) -> float | None:
    """A worksheet has the maximum beside each grade. Moodle's export of the whole gradebook doesn't have it."""
    headings = export.table.headings
    if export.layout == "worksheet":
        first_row, _ = export.entries[0]
        named = [column for column, heading in enumerate(headings) if heading.casefold() == "maximum grade"]
        cell = first_row.value(named[0] if named else index + 1) or "nothing"
    else:
        cell = export.points_possible.value(index) if export.points_possible else ""
    if cell and number(cell) is None:
        raise UsageError(f"The column {headings[index]!r} is out of {cell!r}; give it points, and export it again.")
    return number(cell)


def _choices(export: ClassList) -> str:
    headings = [heading for heading in export.table.headings if heading]
    assignments = [heading for heading in headings if re.search(DECORATION, heading)]
    return ", ".join(map(repr, assignments or headings))
