"""uploads/, in a grades folder: a copy of every notebook that was ever handed in. Nothing here deletes one."""

import hashlib
from pathlib import Path

from helpers.course.grading.storage import write
from helpers.course.grading.students import student_id

FOLDER = "uploads"


def keep(root: Path, sender: str, lesson: str, data: bytes) -> str:
    """Return the copy's path within `root`. Its name holds a digest, so no version can overwrite another."""
    path = f"{FOLDER}/{student_id(sender)}/{lesson or 'unreadable'}-{_digest(data)}.ipynb"
    write(root / path, data)
    return path


def is_kept(root: Path, data: bytes) -> bool:
    return any(root.glob(f"{FOLDER}/*/*-{_digest(data)}.ipynb"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]
