"""What `grade` remembers between runs beside nbgrader's gradebook: which upload counts, and what was said of it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from helpers.course.grading.roster import Person
from helpers.course.grading.scoring import Mark
from helpers.errors import UsageError

VERSION = 1


@dataclass
class Record:
    """One student's work on one lesson."""

    student: str
    lesson: str
    problem: str = ""
    """Why there is nothing to grade."""
    path: str = ""
    """The notebook, relative to the course's folder."""
    source: str = ""
    """The folder or zip that it came from."""
    order: list[float] = field(default_factory=list)
    time: float | None = None
    marked_late: bool = False
    versions: list[str] = field(default_factory=list)
    """A digest of each upload seen."""
    notes: list[str] = field(default_factory=list)
    graded: str = ""
    """A digest of the notebook and the tests that gave `marks`."""
    limits: list[float] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return student_id(self.student)


def student_id(student: str) -> str:
    """The student's id in nbgrader, which puts it unquoted into paths, addresses, pages and CSV files."""
    if re.fullmatch(r"\w([\w.@+ -]{0,78}\w)?", student):
        return student
    letters = "_".join(re.findall(r"\w+", student))[:40] or "student"
    return f"{letters}-{hashlib.sha256(student.encode()).hexdigest()[:6]}"


class Records:
    def __init__(self, root: Path) -> None:
        self._folder = root / "records"
        saved = self._load(self._folder / "class.json")
        self.students: dict[str, str] = saved.get("students", {})
        """Each id, with the name as the submissions have it."""
        self.roster: list[Person] = saved.get("roster", [])
        self.all: dict[tuple[str, str], Record] = {}
        for path in sorted(self._folder.glob("*/*.json")):
            fields = self._load(path)
            record = Record(marks=[Mark(**mark) for mark in fields.pop("marks")], **fields)
            self.all[record.id, record.lesson] = record

    def save(self, record: Record) -> None:
        self.all[record.id, record.lesson] = record
        self._dump(self._folder / record.lesson / f"{record.id}.json", asdict(record))

    def save_class(self) -> None:
        self._dump(self._folder / "class.json", {"students": self.students, "roster": self.roster})

    def _load(self, path: Path) -> dict[str, Any]:
        try:
            fields = json.loads(path.read_bytes()) if path.exists() else {"version": VERSION}
        except ValueError:
            raise UsageError(f"{path} is damaged; delete it and run the command again.") from None
        if fields.pop("version", None) != VERSION:
            raise UsageError(f"{path} was written by a newer decodelab; update this checkout.")
        return fields

    def _dump(self, path: Path, fields: dict[str, Any]) -> None:
        write(path, json.dumps({"version": VERSION} | fields, indent=1).encode())


def write(path: Path, data: bytes) -> None:
    """Write all of it or none, so that a killed run leaves no half of a file. An unchanged file is left alone."""
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
