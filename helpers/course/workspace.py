"""The learner's working copy of the lessons."""

import os
from pathlib import Path

from helpers.course.lessons import CHECKOUT, RELEASED, lesson_names, notebook_path
from helpers.errors import UsageError

DEFAULT_FOLDER = Path("my-course")


def copy_lessons(folder: Path) -> list[str]:
    """Copy in the lessons that `folder` lacks, and return their names. No file is ever replaced."""
    if any(folder.resolve().is_relative_to(ours.resolve()) for ours in (RELEASED, CHECKOUT / "solutions")):
        raise UsageError(f"{folder} belongs to the course, and an update would overwrite it; choose another folder.")
    missing = [lesson for lesson in lesson_names() if not os.path.lexists(notebook_path(lesson, folder))]
    try:
        for lesson in missing:
            target = notebook_path(lesson, folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_suffix(".partial")  # A copy that is cut short must not pass for the learner's work.
            partial.write_bytes(notebook_path(lesson).read_bytes())
            partial.rename(target)
    except OSError as error:
        raise UsageError(
            f"The lessons can't be written to {folder} ({error.strerror}); choose another folder."
        ) from None
    return missing
