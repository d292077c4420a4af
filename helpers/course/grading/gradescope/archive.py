"""`decodelab release --gradescope`: an autograder zip for each lesson."""

import os
import stat
import time
import zipfile
from pathlib import Path

from helpers.course.grading import bundle
from helpers.course.grading.gradescope.source import COURSE, SETTINGS, SOLUTIONS, Settings
from helpers.course.grading.instructor import private_seed
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.process import Limits
from helpers.course.lessons import lesson_names, notebook_path, solutions_folder
from helpers.errors import UsageError

SCRIPTS = ("setup.sh", "run_autograder")
UNIX = 3  # The zip format's code for an entry that carries Unix permissions.


def folder_beside(handout: Path) -> Path:
    """Where the zips go. They hold the private seed, so the folder must be outside every handout."""
    handout = Path(os.path.abspath(handout))
    folder = handout.parent / f"{handout.name}-gradescope"
    real = folder.resolve()
    for above in (real, *real.parents):
        if above == handout.resolve() or (above / bundle.MARKER).exists():
            raise UsageError(
                f"The autograders hold the private seed, and {folder} is in the handout {above}; choose another --out."
            )
    if folder.exists() and not folder.is_dir():
        raise UsageError(
            f"{folder} is a file, where the autograders' folder belongs; move it, or choose another --out."
        )
    return folder


def write(folder: Path, lesson: Lesson) -> Path:
    """Write a lesson's zip, readable by its owner alone, and return its path."""
    if not folder.exists():
        folder.mkdir(mode=0o700, parents=True)
        (folder / ".gitignore").write_text("# These zips hold the private seed.\n*\n")
    path = folder / f"{lesson.name}.zip"
    partial = path.with_suffix(".partial")
    partial.touch(mode=0o600)
    with zipfile.ZipFile(partial, "w") as archive:
        for name, data in _contents(lesson).items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.create_system = UNIX
            entry.external_attr = (stat.S_IFREG | (0o755 if name in SCRIPTS else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return partial.replace(path)


def _contents(lesson: Lesson) -> dict[str, bytes]:
    # Reading the scripts as text undoes the CRLF line ends of a Windows checkout, on which bash fails.
    files = {Path(name): Path(__file__).with_name(name).read_text(encoding="utf-8").encode() for name in SCRIPTS}
    files[SETTINGS] = Settings(lesson.name, private_seed(), Limits()).to_json().encode()
    for name, data in bundle.contents([lesson]).items():
        files[COURSE / name] = data
    for name in lesson_names(solutions_folder()):
        files[notebook_path(name, SOLUTIONS)] = notebook_path(name, solutions_folder()).read_bytes()
    return {path.as_posix(): data for path, data in files.items()}
