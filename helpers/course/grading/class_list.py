"""Reading a class list: a roster typed by hand, or the gradebook that Canvas or Moodle exported."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from helpers.course.grading.lms.names import PARTICIPANT, tidy
from helpers.course.grading.spelling import folded
from helpers.course.grading.table import Row, Table, read_table
from helpers.errors import UsageError

MAX_PEOPLE = 5000
ROUNDED = r"\d[.,]\d+E\+\d+"  # What a spreadsheet makes of a long number, which then identifies nobody.
COLUMNS = {  # What identifies a student, surest first, with the headings that it goes by.
    "id": ("id", "studentid", "userid", "identifier"),
    "username": ("username", "user", "login", "loginid", "sisloginid", "netid"),
    "number": ("idnumber", "studentnumber", "sisuserid"),
    "student": ("student", "students"),
    "name": ("name", "fullname", "studentname"),
    "email": ("email", "emailaddress", "mail"),
    "first": ("firstname", "first", "givenname"),
    "last": ("lastname", "last", "surname", "familyname"),
}
NAMES = ("full name", "name", "student")
IDENTIFIERS = ("email", "username", "number", "canvas id", "id", "numbered name")

Person = dict[str, str]
"""One row of a class list. Its keys are among NAMES and IDENTIFIERS, or are one of these.

- "moodle number": the participant's number in one assignment.
- "worksheet": the lessons of that assignment.
- "test student": set for the account behind Canvas's Student View.
"""

Layout = Literal["canvas", "worksheet", "plain"]
"""A worksheet is Moodle's file for one assignment. Moodle's export of its whole gradebook is a plain table."""


@dataclass(frozen=True)
class ClassList:
    table: Table
    layout: Layout
    entries: list[tuple[Row, Person]]
    points_possible: Row | None
    """Canvas's row of each assignment's points."""

    @property
    def people(self) -> list[Person]:
        """Everyone who is named, once each. A worksheet under blind marking names nobody."""
        named = [person for _, person in self.entries if person.keys() != {"moodle number"}]
        return list({tuple(person.items()): person for person in named}.values())


def read_class_list(path: Path) -> ClassList:
    table = read_table(path, lambda cells: (len(_known_columns(cells)), sum(map(bool, cells))))
    rows = [row for row in table.body if any(row.values) and row.values != table.headings]
    points_possible = next((row for row in rows if "pointspossible" in map(folded, row.values)), None)
    rows = [row for row in rows if row is not points_possible]
    if len(rows) > MAX_PEOPLE:
        raise UsageError(f"The file lists over {MAX_PEOPLE:,} people; keep only this course's rows.")

    columns = _known_columns(table.headings)
    participants = [row for row in rows if _participant_number(row.value(columns.get("id", 0)))]
    layout: Layout = "plain"
    if "id" in columns and (points_possible or "sisloginid" in map(folded, table.headings)):
        layout = "canvas"
        columns["canvas id"] = columns.pop("id")
        rows = [row for row in rows if row.value(columns["canvas id"])]
        if any(re.fullmatch(ROUNDED, row.value(columns["canvas id"])) for row in rows):
            raise UsageError("A spreadsheet has rounded the numbers under ID; use the file as Canvas exported it.")
    elif len(participants) > len(rows) / 2:  # The other rows are the instructor's own, such as a total.
        layout, rows = "worksheet", participants
        columns["moodle number"] = columns.pop("id", 0)
    columns |= _translated_columns(columns, rows, layout)

    entries = [(row, _person(row, columns, layout, table)) for row in rows]
    entries = [(row, person) for row, person in entries if person]
    if not entries:
        raise UsageError("The file lists nobody; give it a column headed student, id, name or email.")
    _number_namesakes([person for _, person in entries])
    return ClassList(table, layout, entries, points_possible)


def _known_columns(headings: list[str]) -> dict[str, int]:
    keys = [folded(heading) for heading in headings]
    return {kind: keys.index(name) for kind, names in COLUMNS.items() for name in reversed(names) if name in keys}


def _translated_columns(known: dict[str, int], rows: list[Row], layout: Layout) -> dict[str, int]:
    """Moodle translates its headings. In every language the names come first, and an address shows what it is."""
    if not rows or known.keys() & {"student", "name", "first", "last"}:
        return {}
    for column in range(len(rows[0].raw_cells)):
        if all(re.fullmatch(r"\S+@\S+", row.value(column)) for row in rows):
            ends_in_export_time = re.fullmatch(r"\d{10}", rows[0].values[-1])
            if column >= 2 and layout == "worksheet":
                return {"email": column, "name": 1}
            if column >= 2 and (ends_in_export_time or not known):
                return {"email": column, "first": 0, "last": 1}
            return {"email": column}
    return {}


def _participant_number(identifier: str) -> str:
    """A worksheet's rows begin as in `Participant 77`."""
    match = re.fullmatch(r"(.+?) ?(\d+)", identifier)
    return match[2] if match and PARTICIPANT.fullmatch(match[1]) else ""


def _person(row: Row, columns: dict[str, int], layout: Layout, table: Table) -> Person:
    person = {kind: tidy(row.value(column)) for kind, column in columns.items()}
    if len(table.headings) == 1 and table.delimiter == ",":  # One column, typed by hand: `Doe, Jane` needs no quotes.
        person = dict.fromkeys(columns, tidy(", ".join(filter(None, row.values))))
    first, last = person.pop("first", ""), person.pop("last", "")
    person["full name"] = f"{first} {last or person.get('name', '')}".strip() if first else last
    if layout == "worksheet":
        person["moodle number"] = _participant_number(person["moodle number"])
    if layout == "canvas" and _is_test_student(person):
        person["test student"] = "yes"
    return {kind: text for kind, text in person.items() if re.search(r"\w", text) and not re.fullmatch(ROUNDED, text)}


def _is_test_student(person: Person) -> bool:
    """Canvas lists the account behind its Student View. The name is translated, and the login is 40 hex digits."""
    named_so = folded(person.get("student") or person["full name"]) in ("studenttest", "teststudent")
    return named_so or re.fullmatch("[0-9a-f]{40}", person.get("username", "")) is not None


def _number_namesakes(people: list[Person]) -> None:
    """Two rows with the same name and nothing else may be two people. Number them, so that `--who` can choose one."""
    bare = [person for person in people if person.keys() <= set(NAMES)]
    totals = Counter(map(name_of, bare))
    seen: Counter[str] = Counter()
    for person in bare:
        name = name_of(person)
        seen[name] += 1
        if totals[name] > 1:
            person["numbered name"] = f"{name} #{seen[name]}"


def name_of(person: Person) -> str:
    return next((person[kind] for kind in NAMES if kind in person), "")


def identifier_of(person: Person) -> str:
    """The surest thing to type for this person."""
    return next((person[kind] for kind in IDENTIFIERS if kind in person), name_of(person))


def description(person: Person) -> str:
    return " / ".join(dict.fromkeys(text for kind, text in person.items() if kind in (*NAMES, *IDENTIFIERS)))
