"""The process that scores a notebook, as a user who can't read the autograder's files or write its results.

The request comes on stdin and the marks leave on stdout, so the seed is in no command line or readable file.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from typing import Any

from helpers.course.grading import process
from helpers.course.grading.gradescope.source import Settings
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.reading import read_cells
from helpers.course.grading.scoring import score

INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")  # Other variables may hold Gradescope's credentials.


class BrokenAutograder(Exception):
    """A failure that is not the student's, so no score may be given."""


@dataclass(frozen=True)
class Outcome:
    """What Gradescope shows of one exercise."""

    exercise: str
    points: float
    max_points: float
    message: str


def run(lesson: Lesson, settings: Settings, notebook: bytes, solved: bytes, user: str) -> list[Outcome]:
    """Score a notebook in a new process. That process runs as `user`, or as this one does if `user` is empty."""
    # The reply goes to a file, since reading a pipe would wait for any process that the student's code left behind.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, tempfile.TemporaryFile() as reply:
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ}
        finished = subprocess.run(
            # With -m, multiprocessing would import this module, and nbgrader with it, in each submission's process.
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            input=pickle.dumps((lesson, settings, notebook, solved)),
            stdout=reply,
            cwd=home,
            env=environment | {"HOME": home, "TMPDIR": home, "PYTHONUTF8": "1"},
            start_new_session=True,
            **_become(user, home),
        )
        if finished.returncode:
            raise BrokenAutograder(f"The scoring process ended with status {finished.returncode}.")
        reply.seek(0)
        return [Outcome(**fields) for fields in json.load(reply)]  # JSON, since root must not unpickle this reply.


def _become(user: str, home: str) -> dict[str, Any]:
    """Give `home` to a user, and return the arguments with which `subprocess` runs as that user."""
    if not user:
        return {}
    import pwd  # Windows has no such module, and its instructors import this package too.

    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise BrokenAutograder(f"There is no user {user!r}; run setup.sh, which adds that user.") from None
    os.chown(home, account.pw_uid, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def _score(lesson: Lesson, settings: Settings, notebook: bytes, solved: bytes) -> list[Outcome]:
    """Where points are lost, score the solution too: a container that is short of memory also fails right answers."""
    process.prepare([lesson])
    marks = score(lesson, read_cells(notebook), settings.limits, settings.seed).marks
    if any(mark.points < mark.max_points for mark in marks):
        control = (
            marks if notebook == solved else score(lesson, read_cells(solved), settings.limits, settings.seed).marks
        )
        if failed := next((mark for mark in control if mark.points < mark.max_points), None):
            sys.exit(f"The lesson's own solution loses points in this container.\n\n{failed.message}")
    return [Outcome(mark.exercise, mark.points, mark.max_points, mark.message) for mark in marks]


def serve() -> None:
    request = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # Whatever an import prints goes to the log, and not into the reply.
        json.dump([asdict(outcome) for outcome in _score(*request)], reply)
