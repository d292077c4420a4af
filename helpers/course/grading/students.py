"""The people in a class, and the names under which each has handed work in."""

import hashlib
import re
from dataclasses import dataclass, field
from itertools import count

from helpers.course.grading.class_list import Person, name_of
from helpers.course.grading.lms.names import Sender
from helpers.course.grading.roster import Roster


@dataclass
class Student:
    """One person: a row of grades.csv for each lesson, and a student in nbgrader's gradebook."""

    id: str
    label: str
    """What grades.csv calls the student."""
    person: Person = field(default_factory=dict)
    """The student's entry on the last roster that listed them."""
    answered: bool = False
    """Whether the instructor said which entry is theirs. With no `person`, the answer was that none is."""
    joined_to: str = ""
    """The id of the student that this one turned out to be. It is kept until the marks have been moved there."""

    @property
    def name(self) -> str:
        return name_of(self.person)


@dataclass
class Account:
    """One name in the downloads, and whose it is. A Moodle student has a new account for each assignment."""

    sender: Sender
    student: str = ""
    link: str = "first"
    """Why the account is this student's: it was their "first", or it was linked by "name", "number" or "answer"."""
    settled: bool = False
    """Whether the instructor has said whose it is."""
    downloads: list[str] = field(default_factory=list)
    """A digest of each download that it appeared in."""
    lessons: list[str] = field(default_factory=list)
    """The lessons that those downloads were for."""

    @property
    def handle(self) -> str:
        return self.sender.handle

    def is_someone_else(self, other: "Account") -> bool:
        """Whether the platform itself shows that two accounts are two people."""
        if self is other or self.sender.platform != other.sender.platform:
            return False
        if set(self.downloads) & set(other.downloads):
            return True
        both_named = not self.sender.anonymous and not other.sender.anonymous
        return self.sender.platform == "canvas" and both_named and self.sender.number != other.sender.number


@dataclass
class Register:
    """Every student and every account. An account keeps its student until there is proof, or an answer, against it."""

    students: dict[str, Student] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)
    """By handle, in the order in which they came."""
    roster: Roster = field(default_factory=lambda: Roster([]))

    @property
    def current(self) -> list[Student]:
        return [student for student in self.students.values() if not student.joined_to]

    def accounts_by_student(self) -> dict[str, list[Account]]:
        """A student who has handed in nothing has no accounts."""
        found: dict[str, list[Account]] = {student.id: [] for student in self.current}
        for account in self.accounts.values():
            if account.student:
                found[account.student].append(account)
        return found

    def enrol(self, *labels: str) -> Student:
        """Add a student, under the first of `labels` that nobody has, or else under the last with a number."""
        taken = {student.label for student in self.students.values()}
        numbered = (f"{labels[-1]} ({number})" for number in count(2))
        label = next((label for label in labels if label not in taken), "") or next(
            label for label in numbered if label not in taken
        )
        key = student_id(label)
        if key.casefold() in map(str.casefold, self.students):  # Ann and ann would share a folder on macOS and Windows.
            key = _with_digest(label)
        self.students[key] = Student(key, label)
        return self.students[key]

    def join(self, student: Student, target: Student, link: str) -> None:
        """Make `student` and all their accounts a part of `target`."""
        for account in self.accounts.values():
            if account.student == student.id:
                account.student = target.id
                account.link = link if account.link == "first" else account.link
        for other in self.students.values():
            if other is student or other.joined_to == student.id:
                other.joined_to = target.id


def student_id(student: str) -> str:
    """The student's id in nbgrader, which puts it unquoted into paths, addresses, pages and CSV files."""
    return student if re.fullmatch(r"\w([\w.@+ -]{0,78}\w)?", student) else _with_digest(student)


def _with_digest(student: str) -> str:
    letters = "_".join(re.findall(r"\w+", student))[:40] or "student"
    return f"{letters}-{hashlib.sha256(student.encode()).hexdigest()[:6]}"
