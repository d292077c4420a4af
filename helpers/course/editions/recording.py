"""Keeping the record of published cells complete. `python -m helpers.course.publishing` does it for every lesson."""

import json
from collections.abc import Iterator
from contextlib import suppress

from helpers.course.editions.history import record_path, recorded
from helpers.course.lessons import notebook_path
from helpers.course.repository import git


def record(lesson: str) -> None:
    """Add each committed edition of a lesson, and the one in notebooks/. Nothing is ever taken out of the record."""
    history = recorded(lesson)
    for data in (*committed(lesson), notebook_path(lesson).read_bytes()):
        with suppress(ValueError):  # A commit may have deleted the notebook, or left a conflict in it.
            history = history.including(json.loads(data)["cells"])
    record_path(lesson).write_text(str(history), encoding="utf-8", newline="\n")
    recorded.cache_clear()


def committed(lesson: str) -> Iterator[bytes]:
    """The learner's notebook in each commit that changed it, oldest first. A learner may have cloned any of them."""
    path = f"notebooks/{lesson}/{lesson}.ipynb"
    for commit in git("log", "--reverse", "--format=%H", "--", path).decode().split():
        yield git("show", f"{commit}:{path}")
