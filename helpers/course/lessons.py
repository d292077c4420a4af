"""Where the lessons are, and which there are."""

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


def solutions_folder() -> Path:
    if not (CHECKOUT / "solutions").is_dir() or not (CHECKOUT / "course.py").is_file():
        raise UsageError("This needs the solutions, which only a checkout has; clone the course and run it from there.")
    return CHECKOUT / "solutions"
