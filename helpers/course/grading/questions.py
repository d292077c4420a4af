"""What can't be told about who is who, and the instructor's answers to it, which `--who` gives."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from helpers.course.grading.class_list import description, identifier_of
from helpers.course.grading.namesakes import Namesakes
from helpers.course.grading.seating import Seating, seat
from helpers.course.grading.students import Account, Register, Student
from helpers.errors import UsageError

NEW = "new"
AMBIGUOUS, OFF_ROSTER, SAME_PERSON = "ambiguous on the roster", "not on the roster", "may be another row's student"
NAMESAKE = "may be a namesake's upload"


@dataclass(frozen=True)
class Question:
    account: Account
    remark: str
    """A few words for the student's status."""
    text: str
    choices: dict[str, str]
    """Each answer that can be typed, and what it means."""

    @property
    def options(self) -> list[tuple[str, str]]:
        handle = self.account.handle
        return [(f"--who {shlex.quote(f'{handle}={answer}')}", meaning) for answer, meaning in self.choices.items()]


def ask(register: Register, seating: Seating) -> list[Question]:
    asker = _Asker(register, seating)
    return [question for account in register.accounts.values() if (question := asker.about(account))]


class _Asker:
    def __init__(self, register: Register, seating: Seating) -> None:
        self._register, self._seating = register, seating
        self._accounts = register.accounts_by_student()
        self._namesakes = Namesakes(register.accounts.values())
        self._order = {student: index for index, student in enumerate(register.students)}

    def about(self, account: Account) -> Question | None:
        if account.link == "first":
            return self._ambiguous(account) or self._same_person(account) or self._off_roster(account)
        return self._namesake(account) if account.link == "name" else None

    def _ambiguous(self, account: Account) -> Question | None:
        rows = self._seating.ambiguous.get(account.student)
        if not rows:
            return None
        if len(rows) > 1:
            text = f"{account.handle} is ambiguous on the roster: {len(rows)} people fit."
        else:
            text = f"{account.handle} is ambiguous on the roster: another student fits the same entry."
        return Question(account, AMBIGUOUS, text, self._entries(rows) | {NEW: "someone who is not on the roster"})

    def _same_person(self, account: Account) -> Question | None:
        earlier = {other.student for other in self._namesakes.of(account)}
        earlier = {student for student in earlier if self._order[student] < self._order[account.student]}
        earlier = {student for student in earlier if not self._known_apart(student, account.student)}
        if account.settled or not earlier:
            return None
        text = f"{account.handle} has a row of their own, but may be a student who already had one."
        return Question(account, SAME_PERSON, text, self._students(earlier) | {NEW: "a different person"})

    def _off_roster(self, account: Account) -> Question | None:
        listed = account.student in self._seating.rows or not self._register.roster.people
        if listed or account.settled or account.sender.anonymous:
            return None
        choices = {"ID_OR_EMAIL": "the person on the roster who has that", NEW: "someone who is not on the roster"}
        return Question(account, OFF_ROSTER, f"{account.handle} is not on the roster.", choices)

    def _namesake(self, account: Account) -> Question | None:
        """An account was linked by a name that only one student had, and a namesake has turned up since."""
        match = self._register.roster.find(account.sender, account.lessons)
        own_row = self._seating.rows.get(account.student)
        if match.certain and match.row == own_row:
            return None
        others = {other.student for other in self._namesakes.closest(account)} - {account.student}
        other_rows = match.rows - {own_row} if own_row is not None else frozenset()
        if not others and not other_rows:
            return None
        label = self._register.students[account.student].label
        text = f"{account.handle} was taken to be the student {label}, but someone else has that name too."
        unseen_rows = other_rows - {self._seating.rows.get(student) for student in others}
        return Question(
            account, NAMESAKE, text, self._students({account.student, *others}) | self._entries(unseen_rows)
        )

    def _known_apart(self, one: str, other: str) -> bool:
        both_listed = one in self._seating.rows and other in self._seating.rows
        return both_listed or any(a.is_someone_else(b) for a in self._accounts[one] for b in self._accounts[other])

    def _entries(self, rows: frozenset[int]) -> dict[str, str]:
        people = [self._register.roster.people[row] for row in sorted(rows)]
        return {identifier_of(person): description(person) for person in people}

    def _students(self, students: set[str]) -> dict[str, str]:
        choices = {}
        for key in sorted(students, key=self._order.__getitem__):
            student, first = self._register.students[key], _first(self._accounts[key])
            choices[first.handle] = f"the student {description(student.person) or student.label}"
        return choices


def _first(accounts: list[Account]) -> Account:
    return next((account for account in accounts if account.link == "first"), accounts[0])


def settle(register: Register, answers: Sequence[str]) -> None:
    """Apply each `NAME=WHO`. A student's first account takes the whole student with it; any other moves alone."""
    parsed = [_parse(register, answer) for answer in answers]
    holders = {row: register.students[student] for student, row in seat(register).rows.items()}
    named = {account.student for account, _ in parsed if account.link == "first"}
    holders = {row: student for row, student in holders.items() if student.id not in named}  # So that two can swap.

    for account, who in parsed:
        target, row = (None, None) if who == NEW else _find(register, who)
        target = target or holders.get(row if row is not None else -1)
        own = register.students[account.student]
        if target is None:
            if account.link != "first":
                own = register.enrol(account.handle)
                account.student, account.link = own.id, "first"
            own.person = {} if row is None else register.roster.people[row]
            own.answered = bool(register.roster.people)
            holders |= {} if row is None else {row: own}
        elif account.link != "first":
            account.student, account.link = target.joined_to or target.id, "answer"
        elif (target.joined_to or target.id) != own.id:
            register.join(own, register.students[target.joined_to or target.id], "answer")
        account.settled = True


def _parse(register: Register, answer: str) -> tuple[Account, str]:
    """A name may hold an equals sign itself, so each one is tried."""
    accounts = register.accounts_by_student()
    by_label = {student.label: _first(own) for student in register.current if (own := accounts[student.id])}
    known = by_label | register.accounts
    for cut in (index for index, character in enumerate(answer) if character == "="):
        name, who = answer[:cut].strip(), answer[cut + 1 :].strip()
        if name in known and who:
            return known[name], who
    raise UsageError(
        f"--who {answer!r} names no upload; write NAME=WHO, with NAME as the question or grades.csv gives it."
    )


def _find(register: Register, who: str) -> tuple[Student | None, int | None]:
    """Return the student, or else the roster's entry, that the right side of an answer means."""
    if who in register.accounts:
        return register.students[register.accounts[who].student], None
    match = register.roster.find_text(who)
    if match.row is not None:
        return None, match.row
    accounts = register.accounts_by_student()
    labelled = [student for student in register.current if student.label == who and accounts[student.id]]
    if labelled and not match.rows:
        return labelled[0], None
    problem = (
        f"fits {len(match.rows)} people on the roster" if match.rows else "is no student, and is not on the roster"
    )
    raise UsageError(f"In --who, {who!r} {problem}; give an id or email from the roster, a student's name, or {NEW}.")
