"""How far a learner has got, by their saved notebooks. The marks are those of `decodelab check`."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.course.grading.instructor import fingerprint
from helpers.course.grading.lesson import Lesson, is_demo
from helpers.course.grading.reading import read_cells
from helpers.course.grading.rebuilding import rebuild
from helpers.course.lessons import notebook_path
from helpers.errors import UsageError

SCORES = ".scores.json"
"""Spares scoring a notebook twice. It holds nothing that can't be worked out again."""
TICK_SECONDS = 2
NOT_FOUND = "notebook not found"


@dataclass
class Standing:
    lesson: Lesson
    path: Path
    code: list[str] = field(default_factory=list)
    """The cells that grading runs. It is empty until the learner has changed one."""
    statuses: dict[str, str] = field(default_factory=dict)
    """For each exercise, "passed", "not yet" and so on. It is empty until the notebook has been scored."""
    problem: str = ""

    def status(self, exercise: str) -> str:
        return self.problem or self.statuses.get(exercise, "not scored yet" if self.code else "not written yet")

    @property
    def unsolved(self) -> list[str]:
        return [exercise for exercise in self.lesson.points if self.status(exercise) != "passed"]

    @property
    def points(self) -> float:
        return sum(points for exercise, points in self.lesson.points.items() if exercise not in self.unsolved)


def standings(folder: Path, lessons: Sequence[str], scoring: bool = True) -> list[Standing]:
    """Read each lesson in `folder`. With `scoring`, run those whose code has changed since they were last scored."""
    found = [_read(Lesson.read(name), folder) for name in lessons]
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads((folder / SCORES).read_bytes()))
    digests = {one.lesson.name: _digest(one) for one in found if one.code}
    stale = [one for one in found if one.code and digests[one.lesson.name] not in known.get(one.lesson.name, {})]
    if stale and scoring:
        statuses = _score(stale)
        known |= {name: {digests[name]: statuses[name]} for name in statuses}
        with suppress(OSError):
            (folder / SCORES).write_text(json.dumps(known), encoding="utf-8")
    for one in found:
        one.statuses = known.get(one.lesson.name, {}).get(digests.get(one.lesson.name), {})
    return found


def _read(lesson: Lesson, folder: Path) -> Standing:
    path = notebook_path(lesson.name, folder)
    path = path if path.exists() else folder / path.name  # Where an upload to a hosted service lands.
    try:
        code = _code(rebuild(lesson, read_cells(path.read_bytes()))[0])
    except OSError:
        return Standing(lesson, path, problem=NOT_FOUND)
    except UsageError:
        return Standing(lesson, path, problem="notebook unreadable")
    return Standing(lesson, path, [] if code == _code(rebuild(lesson, [])[0]) else code)


def _code(notebook: NotebookNode) -> list[str]:
    return [cell.source for cell in notebook.cells if cell.cell_type == "code" and not is_demo(cell)]


def _digest(standing: Standing) -> str:
    return hashlib.sha256(repr((standing.code, fingerprint(standing.lesson, seed=""))).encode()).hexdigest()


def _score(stale: list[Standing]) -> dict[str, dict[str, str]]:
    """Run the command itself, so that an answer which loops or crashes can't take this process with it."""
    print(f"Checking your work in {', '.join(one.lesson.name[:2] for one in stale)} ", end="", flush=True)
    command = [sys.executable, "-P", "-m", "helpers", "check", "--json", *(str(one.path.absolute()) for one in stale)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            while process.returncode is None:
                print(".", end="", flush=True)
                with suppress(subprocess.TimeoutExpired):
                    rows, complaint = process.communicate(timeout=TICK_SECONDS)
        finally:
            process.kill()
    print()
    if not rows:
        raise UsageError(f"Your notebooks could not be scored. {complaint.strip()}")
    statuses: dict[str, dict[str, str]] = {one.lesson.name: {} for one in stale}
    for row in json.loads(rows):  # A message opens as in "left_pad: not yet."
        statuses.get(row["lesson"], {})[row["exercise"]] = row["message"].partition(": ")[2].partition(".")[0]
    return statuses
