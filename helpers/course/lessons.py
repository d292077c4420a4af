"""Where the lessons are, and which there are."""

import os
from pathlib import Path

from helpers.errors import UsageError

_HERE = Path(__file__).parent
CHECKOUT = _HERE.parents[1]
RELEASED = _HERE / "notebooks" if (_HERE / "notebooks").is_dir() else CHECKOUT / "notebooks"  # In a wheel, or not.
START_PAGE = "00_start_here.ipynb"  # In a learner's working folder.


def lesson_names(folder: Path = RELEASED) -> list[str]:
    """The lessons in a folder, in order, such as "02_batching"."""
    return sorted(path.stem for path in folder.glob("*/*.ipynb") if path.stem == path.parent.name)


def notebook_path(lesson: str, folder: Path = RELEASED) -> Path:
    return folder / lesson / f"{lesson}.ipynb"


def lesson_named(word: str) -> str:
    """Resolve a name such as "02_batching", "02" or "2"."""
    for name in lesson_names():
        if word in (name, name.partition("_")[0], name.partition("_")[0].removeprefix("0")):
            return name
    raise UsageError(f"There is no lesson {word!r}; choose from {', '.join(lesson_names())}.")


def course_folder_of(path: Path) -> Path | None:
    """The course's own notebooks or solutions, if `path` is inside either."""
    inside = Path(os.path.realpath(path)).is_relative_to
    return next((ours for ours in (RELEASED, CHECKOUT / "solutions") if inside(ours.resolve())), None)


def solutions_folder() -> Path:
    if not (CHECKOUT / "solutions").is_dir() or not (CHECKOUT / "course.py").is_file():
        raise UsageError("This needs the solutions, which only a checkout has; clone the course and run it from there.")
    return CHECKOUT / "solutions"
