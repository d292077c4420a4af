"""upload.csv: the gradebook that the instructor exported, with our marks in it and every other byte as it was."""

import re
from collections.abc import Collection, Iterator, Sequence

from helpers.course.grading import table
from helpers.course.grading.class_list import ClassList, Person, description
from helpers.course.grading.lms.columns import Column, number
from helpers.course.grading.notices import Notice
from helpers.course.grading.questions import NAMESAKE
from helpers.course.grading.records import Records
from helpers.course.grading.rows import Row
from helpers.course.grading.seating import Seating
from helpers.course.grading.storage import write
from helpers.course.grading.students import Register
from helpers.errors import UsageError

FILE = "upload.csv"
EMPTY_CELLS = ("", "-")


def refuse_other_assignment(export: ClassList, register: Register, lessons: Collection[str]) -> None:
    """A worksheet doesn't name its assignment, but its participant numbers are that assignment's alone."""
    if export.layout != "worksheet":
        return
    numbers = {person["moodle number"] for _, person in export.entries}
    accounts = [account for account in register.accounts.values() if account.sender.platform == "moodle"]
    listed = [account for account in accounts if account.sender.number in numbers]
    if any(set(account.lessons) & set(lessons) for account in listed):
        return
    if listed or any(set(account.lessons) & set(lessons) for account in accounts):
        raise UsageError(
            f"The worksheet's participants are not those who handed in {', '.join(lessons)}; "
            "download the grading worksheet of that assignment."
        )


class Filling:
    def __init__(self, export: ClassList, records: Records, seating: Seating, rows: Sequence[Row]) -> None:
        self._export, self._records = export, records
        self._rows = {(row.student.id, row.lesson): row for row in rows}
        people = records.register.roster.people
        self._students = {description(people[index]): student for student, index in seating.rows.items()}
        cells = (cell for row in export.table.body for cell in row.values)
        self._decimal_point = "," if any(re.fullmatch(r"\d+,\d\d?", cell) for cell in cells) else "."
        self.counts: dict[str, int] = {}
        """How many marks each column was given, by its heading."""

    def write(self, columns: Sequence[Column]) -> list[Notice]:
        notices = [notice for column in columns for notice in self._fill(column)]
        write(self._records.root / FILE, bytes(self._export.table))
        saved = self._export.table
        if self._export.layout == "canvas" and (
            saved.encoding not in ("utf-8", "ascii") or saved.delimiter not in ",;"
        ):
            notices.append(Notice(f"Canvas can't read {FILE} in the form of your export; save it as CSV UTF-8 first."))
        return notices

    def _fill(self, column: Column) -> Iterator[Notice]:
        placed = set()
        self.counts[column.heading] = 0
        for line, person in self._export.entries:
            if marks := [row for row in self._rows_of(person, column) if row.has_mark]:
                placed |= {row.student.id for row in marks}
                yield from self._put(line, column, marks)
        marked = [row for row in self._rows.values() if row.lesson in column.lessons and row.has_mark]
        if left_out := sorted({row.student.label for row in marked if row.student.id not in placed}):
            yield Notice(
                f"{FILE} lacks the marks of these students under {column.heading!r}, since no row of the gradebook is "
                f"known to be theirs: {'; '.join(left_out)}."
            )

    def _rows_of(self, person: Person, column: Column) -> list[Row]:
        """A worksheet's number shows whose a mark is, even under blind marking or between namesakes."""
        for account in self._records.register.accounts.values() if "moodle number" in person else ():
            same_number = (account.sender.platform, account.sender.number) == ("moodle", person["moodle number"])
            if same_number and set(account.lessons) & set(column.lessons):
                return [self._rows[account.student, lesson] for lesson in column.lessons]
        student = self._students.get(description(person))
        rows = [self._rows[student, lesson] for lesson in column.lessons] if student else []
        return [] if any(NAMESAKE in row.identity_remarks for row in rows) else rows

    def _put(self, line: table.Row, column: Column, marks: list[Row]) -> Iterator[Notice]:
        student, cell = marks[0].student, line.value(column.index)
        ours, theirs = round(sum(row.entry.score for row in marks) * column.factor, 2), number(cell)
        sent = self._records.platform.sent.setdefault("+".join(column.lessons), {}).setdefault(student.id, [])
        where = f"{student.name or student.label} has {cell} under {column.heading!r}"
        if theirs is None and cell not in EMPTY_CELLS:  # Such as Canvas's EX, for a student who is excused.
            yield Notice(f"{where}, and {FILE} leaves that as it is. Our mark is {ours:g}.")
            return
        if theirs is not None and theirs not in sent and sent[-1:] == [ours]:
            yield Notice(
                f"{where}, which was changed on the platform after we gave {ours:g}. {FILE} leaves that as it is. "
                "To send our mark, empty that cell in your export."
            )
            return
        if theirs is not None and theirs != ours:
            yield Notice(f"{where}, and {FILE} replaces that with {ours:g}.")
        sent[:] = [*sorted({*sent, theirs if theirs is not None else ours} - {ours}), ours]
        if theirs != ours:
            self._export.table.put(line, column.index, f"{ours:g}".replace(".", self._decimal_point))
        self.counts[column.heading] += 1
