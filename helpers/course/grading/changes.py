"""Which marks differ from those that the last finished run reported, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from helpers.course.grading.records import Records, Reported
from helpers.course.grading.rows import Row
from helpers.course.grading.spreadsheet import csv_bytes
from helpers.course.grading.storage import write

LOG = "changes.csv"
LOG_COLUMNS = ("time", "student", "lesson", "before", "after", "why")


@dataclass(frozen=True)
class Change:
    student: str
    lesson: str
    before: float | None
    after: float | None
    why: str

    def __str__(self) -> str:
        before, after = (_text(mark) or "no mark" for mark in (self.before, self.after))
        return f"{self.student}, {self.lesson}: {before} -> {after}, because {self.why}."


def find_changes(records: Records, rows: Sequence[Row]) -> list[Change]:
    changes = []
    for row in rows:
        before, after = row.record.reported, _reported(row)
        scores = (before.score if before else None, after.score if after else None)
        if scores[0] != scores[1]:
            changes.append(Change(row.student.label, row.lesson, *scores, _why(row, before, after)))
    for record in records.all.values():
        student = records.register.students.get(record.id)
        if student and student.joined_to and record.reported:
            changes.append(Change(student.label, record.lesson, record.reported.score, None, record.moved))
    return changes


def _why(row: Row, before: Reported | None, after: Reported | None) -> str:
    if row.record.moved or row.record.problem:
        return row.record.moved or f"of this error: {row.record.problem}"
    reasons = []
    if row.upload and (before is None or before.upload != row.upload.path):
        replaced = f" in place of {before.upload}" if before and before.upload else ""
        reasons.append(f"the upload {row.upload.filename} from {row.upload.account} was graded{replaced}")
    elif before and after and before.tests != after.tests:
        reasons.append("the lesson's checks, its points or the seed changed")
    if (before.by_hand if before else {}) != (after.by_hand if after else {}):
        reasons.append("a mark was changed by hand")
    return " and ".join(reasons) or "the notebook was run again"


def summary(changes: Sequence[Change], listed: Sequence[Change]) -> list[str]:
    """The lines with which a run ends. A lesson's very first marks are counted, and only the log lists each one."""
    first = Counter(change.lesson for change in changes if change not in listed)
    lines = [f"{lesson} has its first {count} marks. {LOG} lists them." for lesson, count in first.items()]
    if listed:
        return [*lines, f"Marks that changed: {len(listed)}.", *(f"- {change}" for change in listed)]
    return [*lines, "No earlier mark changed." if first else "No mark changed."]


def log(records: Records, changes: Sequence[Change]) -> None:
    path, now = records.root / LOG, f"{datetime.now().astimezone():%Y-%m-%d %H:%M %z}"
    lines = [(now, one.student, one.lesson, _text(one.before), _text(one.after), one.why) for one in changes]
    earlier = path.read_bytes() if path.exists() else csv_bytes([LOG_COLUMNS])
    write(path, earlier + csv_bytes(lines, continuing=True))


def remember(records: Records, rows: Sequence[Row]) -> None:
    """This comes after the changes have been shown, so that those of a killed run are shown by the next."""
    for row in rows:
        record = replace(row.record, reported=_reported(row), moved="")
        if record != row.record:
            records.save(record)


def _reported(row: Row) -> Reported | None:
    if not row.has_mark:
        return None
    return Reported(row.entry.score, row.record.upload, row.record.tests, row.entry.manual_marks)


def _text(mark: float | None) -> str:
    return "" if mark is None else f"{mark:g}"
