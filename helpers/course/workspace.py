"""The learner's working copy of the lessons."""

import os
import sys
from pathlib import Path

from helpers.course.lessons import CHECKOUT, RELEASED, START_PAGE, lesson_names, notebook_path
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


def open_lab(folder: Path, lab_options: list[str], page: str = f"/lab/tree/{START_PAGE}") -> None:
    """Run JupyterLab in `folder` until it is shut down. It reopens what was open, with `page` in front."""
    from jupyterlab.labapp import LabApp

    # So that kernels and terminals find this environment, though nobody has activated it.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.chdir(folder)
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # As in most containers.
    LabApp.launch_instance([f"--LabApp.default_url={page}", *as_root, *lab_options])
