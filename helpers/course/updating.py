"""Bringing the notebooks in a working folder up to the installed lessons, so that no interruption loses work."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from helpers.course.copies import Copy, Found, all_lessons, find_copies
from helpers.course.editions.history import digests
from helpers.course.editions.origins import is_outdated, origins
from helpers.course.editions.saving import updated
from helpers.course.grading.reading import NO_LESSON, read_cells
from helpers.course.lessons import lesson_number
from helpers.errors import UsageError

OLD_FILES = ".before-update"
"""The folder that keeps the old files. It is hidden, so that no file in it counts as a copy of a lesson."""
UNKNOWN_EDITION = (
    "It comes from a release that this decodelab doesn't know, and that is probably newer. Update decodelab. "
    "To change the notebook to the installed edition anyway, run `decodelab update --force`."
)


@dataclass(frozen=True)
class Outcome:
    """What happened to a notebook that was not up to date."""

    path: Path
    old_file: Path | None = None
    problem: str = ""
    """Why the notebook was left alone."""


def update(folder: Path, force: bool = False) -> Iterator[Outcome]:
    """Update every copy of every lesson. With `force`, that includes the copies from an unknown release."""
    found = find_copies(folder, all_lessons())
    for path, why in found.strays.items():
        if why != NO_LESSON:  # A damaged file may be a lesson that was renamed.
            yield Outcome(path, problem=why)
    for copy in _learners_copies(folder, found):
        if copy.problem:
            yield Outcome(copy.path, problem=copy.problem)
        elif is_unknown(copy) and not force:
            yield Outcome(copy.path, problem=UNKNOWN_EDITION)
        elif is_unknown(copy) or has_update(copy):
            yield _update(copy, folder, keep=True)


def refresh(folder: Path) -> Iterator[Outcome]:
    """Update the copies in which the learner has written nothing. The old file is kept only if it has outputs."""
    for copy in _learners_copies(folder, find_copies(folder, all_lessons())):
        if has_update(copy) and is_untouched(copy):
            yield _update(copy, folder, keep=any(cell.get("outputs") for cell in json.loads(copy.data)["cells"]))


def waiting(folder: Path) -> list[str]:
    """The lessons whose counted copy has an update."""
    return [lesson for lesson, copy in find_copies(folder, all_lessons()).counted.items() if has_update(copy)]


def has_update(copy: Copy) -> bool:
    if copy.problem or is_unknown(copy):
        return False
    if copy.stamp:
        return copy.stamp != copy.lesson.edition
    return is_outdated(copy.lesson, copy.cells)


def is_unknown(copy: Copy) -> bool:
    """Whether a notebook is of an edition that is not in the record. If an editor dropped the stamp, go by the ids."""
    history = copy.lesson.history
    if copy.stamp:
        return copy.stamp not in history.editions
    like_ours = re.compile(rf"{lesson_number(copy.lesson.name)}-[a-z][a-z0-9_-]*")
    return any(like_ours.fullmatch(cell.id) and cell.id not in history.by_id for cell in copy.cells)


def is_untouched(copy: Copy) -> bool:
    """Whether each cell is empty, or is as we published it. Running a cell does not touch it."""
    found = origins(copy.lesson, copy.cells)
    written = [cell for cell in copy.cells if cell.source.strip()]
    return all(cell in found and digests(cell.source) == found[cell].version.lines for cell in written)


def _learners_copies(folder: Path, found: Found) -> list[Copy]:
    copies = sorted([*found.counted.values(), *found.others], key=lambda copy: (copy.lesson.name, copy.path))
    return [copy for copy in copies if not _is_in_a_checkout_or_grades(copy.path, folder)]


def _is_in_a_checkout_or_grades(path: Path, folder: Path) -> bool:
    """Whether a notebook belongs to another download of the course, or to a folder of grades."""
    parents = [parent for parent in path.parents if parent.is_relative_to(folder)]
    courses = [parent.parent for parent in parents if parent.name in ("notebooks", "solutions")]
    markers = [*(course / "course.py" for course in courses), *(parent / "gradebook.db" for parent in parents)]
    return any(map(os.path.isfile, markers))


def _update(copy: Copy, folder: Path, keep: bool) -> Outcome:
    """The old file is safe on the disk before the notebook is replaced, and the notebook is replaced in one step."""
    path = Path(os.path.realpath(copy.path))  # Replace the file behind a link, and not the link.
    try:
        if not os.access(path, os.W_OK) or not os.access(path.parent, os.W_OK):
            raise UsageError("The file or its folder is read-only. Make it writable, or copy it to another folder.")
        data = updated(copy.lesson, copy.data)
        read_cells(data)  # This raises if the updated notebook is too large to be graded.
        if path.read_bytes() == data:  # The file was already updated through another link to it.
            return Outcome(copy.path)
        old_file = _keep(copy, folder) if keep else None
        _replace(path, data, copy.data)
    except UsageError as error:
        return Outcome(copy.path, problem=str(error))
    except OSError as error:
        return Outcome(copy.path, problem=f"Writing failed ({error.strerror}). Put that right, and run this again.")
    return Outcome(copy.path, old_file)


def _keep(copy: Copy, folder: Path) -> Path:
    """Save the old file beside those of earlier updates. An interrupted update may have saved it already."""
    usual = folder / OLD_FILES / copy.path.relative_to(folder)
    paths = (usual.with_stem(f"{usual.stem}-{number}") if number > 1 else usual for number in count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == copy.data)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _written_beside(path, copy.data, like=copy.path) as partial:
        partial.replace(path)
    return path


def _replace(path: Path, data: bytes, expected: bytes) -> None:
    with _written_beside(path, data, like=path) as partial:
        if path.read_bytes() != expected:
            raise UsageError("It was saved during the update. Close it in JupyterLab, and run this again.")
        partial.replace(path)


@contextmanager
def _written_beside(path: Path, data: bytes, like: Path) -> Iterator[Path]:
    """A hidden file that holds `data`. It gets the date of `like`, since dates decide which copy counts."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # Some network drives have no permissions to copy.
            shutil.copystat(like, partial)
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)
