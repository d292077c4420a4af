"""Which entry on the roster is which student's. An entry that two students fit equally well goes to neither."""

from collections import defaultdict
from dataclasses import dataclass, field

from helpers.course.grading.roster import Evidence, Match, Roster, differ, label
from helpers.course.grading.students import Account, Register, Student


@dataclass
class Seating:
    rows: dict[str, int] = field(default_factory=dict)
    """For each student who is on the roster, by id, the index of their entry."""
    ambiguous: dict[str, frozenset[int]] = field(default_factory=dict)
    """For each student who may be on it, the entries that they could be."""

    def holder(self, row: int | None) -> str | None:
        return next((student for student, own in self.rows.items() if own == row), None)


def seat(register: Register) -> Seating:
    """Seat the students who have handed something in. This changes nothing."""
    claims = _claims(register)
    seating = Seating(ambiguous={student: claim.rows for student, claim in claims.items()})
    for row, claimants in _claimants(claims).items():
        best = min(claims[student].evidence for student in claimants)
        strongest = [student for student in claimants if claims[student].evidence == best]
        if len(strongest) == 1:
            seating.rows[strongest[0]] = row
            del seating.ambiguous[strongest[0]]
    return seating


def apply_roster(register: Register) -> Seating:
    """Seat everyone, remember each student's entry, and make a student of each person who has handed in nothing."""
    _join_proven_twins(register)
    seating, people = seat(register), register.roster.people
    for student, row in seating.rows.items():
        register.students[student].person = people[row]

    accounts = register.accounts_by_student()
    folders = [(own[0].handle, people[row]) for student, row in seating.rows.items() if (own := accounts[student])]
    holders = {row: register.students[student] for student, row in seating.rows.items()}
    for absentee in (student for student in register.current if not accounts[student.id]):
        entry = register.roster.find_again(absentee.person).row
        if entry in holders:
            register.join(absentee, holders[entry], "number")
        elif entry is not None:
            holders[entry], absentee.person = absentee, people[entry]
    for row, person in enumerate(people):
        if row not in holders and "test student" not in person:
            holders[row] = register.enrol(label(person, folders))
            holders[row].person = person
    seating.rows = {student.id: row for row, student in holders.items()}
    return seating


def _claims(register: Register) -> dict[str, Match]:
    claims = {
        student: _claim(register.students[student], accounts, register.roster)
        for student, accounts in register.accounts_by_student().items()
        if accounts
    }
    return {student: claim for student, claim in claims.items() if claim.rows}


def _claim(student: Student, accounts: list[Account], roster: Roster) -> Match:
    earlier = roster.find_again(student.person) if student.person else Match()
    if student.answered and earlier.row is not None:
        return Match(earlier.rows, Evidence.ANSWER)
    matches = [earlier]
    for account in accounts:
        match = roster.find(account.sender, account.lessons)
        if match.evidence == Evidence.NUMBER:
            # An account that was linked by name alone may be a namesake's, so it must not carry the student off.
            if account.link != "name" or earlier.row is None:
                matches.append(match)
        elif not student.answered and not all(differ(roster.people[row], student.person) for row in match.rows):
            matches.append(match)
    return min(matches, key=lambda match: match.evidence)


def _claimants(claims: dict[str, Match]) -> dict[int, list[str]]:
    claimants = defaultdict(list)
    for student, claim in claims.items():
        if claim.row is not None:
            claimants[claim.row].append(student)
    return claimants


def _join_proven_twins(register: Register) -> None:
    """Join a student to an earlier one, when a number or an id shows that they are the person whom that one fits."""
    claims, accounts = _claims(register), register.accounts_by_student()
    for first, *later in _claimants(claims).values():
        for student in later:
            proven = claims[student].evidence in (Evidence.NUMBER, Evidence.IDENTIFIER)
            apart = any(one.is_someone_else(other) for one in accounts[student] for other in accounts[first])
            answered = any(account.settled for account in accounts[student])
            if proven and not apart and not answered and not _has_namesake(first, claims, accounts):
                register.join(register.students[student], register.students[first], "number")
                accounts[first] += accounts[student]


def _has_namesake(student: str, claims: dict[str, Match], accounts: dict[str, list[Account]]) -> bool:
    """Whether the student fits their entry by name alone, and a different person fits it as well."""
    rivals = [other for other, claim in claims.items() if claim.rows == claims[student].rows]
    apart = any(
        one.is_someone_else(other) for rival in rivals for one in accounts[rival] for other in accounts[student]
    )
    return apart and not claims[student].certain
