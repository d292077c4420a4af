"""Deciding whose a new account is.

An account is linked to a known student by a number, or by a name that only one person has. Any other account becomes
a new student, and `questions.py` asks about it if it resembles someone.
"""

import hashlib
from collections.abc import Collection, Mapping

from helpers.course.grading.lms.names import Sender
from helpers.course.grading.namesakes import Namesakes
from helpers.course.grading.roster import Match
from helpers.course.grading.seating import seat
from helpers.course.grading.students import Account, Register


def admit(register: Register, senders: Mapping[Sender, str], lessons: Collection[str]) -> None:
    """Give each sender in a download an account and a student. `senders` has a name for any new student."""
    download = hashlib.sha256(repr(sorted(sender.handle for sender in senders)).encode()).hexdigest()[:8]
    for sender in senders:
        account = register.accounts.setdefault(sender.handle, Account(sender))
        if account.sender.platform == "folder":  # A folder named as a platform's sender is that sender.
            account.sender = sender
        account.downloads = sorted({*account.downloads, download})
        account.lessons = sorted({*account.lessons, *lessons})

    for platform in ("canvas", "moodle", "blackboard", "folder"):  # A folder may stand for a sender in this download.
        new = [one for one in register.accounts.values() if not one.student and one.sender.platform == platform]
        if new:
            linker = _Linker(register, new)
            links = [linker.link(account) for account in new]
            for account, link in zip(new, links, strict=True):
                account.student, account.link = link or (_enrol(register, account, senders[account.sender]), "first")


class _Linker:
    """Judges new accounts against the students known before them, so that their order makes no difference."""

    def __init__(self, register: Register, new: list[Account]) -> None:
        self._register = register
        self._accounts = register.accounts_by_student()
        self._seating = seat(register)
        self._namesakes = Namesakes(register.accounts.values())
        self._matches = {one.handle: register.roster.find(one.sender, one.lessons) for one in new}

    def link(self, account: Account) -> tuple[str, str] | None:
        """Return the id of the student whose account this is, and why."""
        if student := self._by_canvas_number(account):
            return student, "number"
        match = self._matches[account.handle]
        if match.certain or len(match.rows) > 1:  # Where the roster is certain, `apply_roster` does the joining.
            return None
        student = self._by_name(account, match)
        if student and not any(_rules_out(account, other) for other in self._accounts[student]):
            return student, "name"
        return None

    def _by_canvas_number(self, account: Account) -> str | None:
        """A student whose name changes keeps their number."""
        if account.sender.platform != "canvas" or account.sender.anonymous:
            return None
        same = [
            other
            for other in self._register.accounts.values()
            if (other.sender.platform, other.sender.number) == ("canvas", account.sender.number)
            and other is not account
        ]
        students = {other.student for other in same}
        return students.pop() if len(students) == 1 else None

    def _by_name(self, account: Account, match: Match) -> str | None:
        # A new namesake has no student yet, and so counts here as one more, with the id "".
        students = {other.student for other in self._namesakes.closest(account)}
        if match.row is None:
            return students.pop() if len(students) == 1 else None
        rivals = [other for other in self._matches.values() if other.row == match.row and other is not match]
        if any(rival.evidence <= match.evidence for rival in rivals):
            return None
        holder = self._seating.holder(match.row)
        return holder if students <= {holder} else None


def _rules_out(account: Account, other: Account) -> bool:
    """Whether a shared name is too little to make `account` the same person's as `other`."""
    if account.is_someone_else(other):
        return True
    if account.sender.platform == other.sender.platform == "moodle" and not other.sender.anonymous:
        second_number_for_a_lesson = set(account.lessons) <= set(other.lessons)
        return second_number_for_a_lesson or account.sender.name != other.sender.name
    return False


def _enrol(register: Register, account: Account, label: str) -> str:
    """A student whom the roster listed as missing under this very name keeps their row."""
    row = register.roster.find(account.sender, account.lessons).row
    with_accounts = {other.student for other in register.accounts.values()}
    for student in register.current:
        same_entry = row is not None and student.person == register.roster.people[row]
        if same_entry and student.label == label and student.id not in with_accounts:
            return student.id
    return register.enrol(label, account.handle).id


def unmask(register: Register, anonymous: Account, named: Account) -> None:
    """Give an anonymous account to the student whom a later download of the same assignment names."""
    if anonymous.link == "first" and not anonymous.settled and anonymous.student != named.student:
        register.join(register.students[anonymous.student], register.students[named.student], "number")
