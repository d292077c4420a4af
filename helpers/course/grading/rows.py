"""One student's standing in one lesson. grades.csv, the report, the feedback and upload.csv are all made of these."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from helpers.course.grading.course_folder import CourseFolder, Entry
from helpers.course.grading.questions import AMBIGUOUS, NAMESAKE, OFF_ROSTER, Question
from helpers.course.grading.receipts import Receipt, counting
from helpers.course.grading.records import Record, Records
from helpers.course.grading.scoring import Mark
from helpers.course.grading.seating import Seating
from helpers.course.grading.students import Student
from helpers.course.lessons import lesson_number


@dataclass(frozen=True)
class Row:
    student: Student
    record: Record
    max_score: float
    entry: Entry
    receipts: list[Receipt]
    """The student's uploads that are this lesson, or were handed in for it."""
    identity_remarks: list[str]
    """What is open about who the student is."""

    @property
    def lesson(self) -> str:
        return self.record.lesson

    @property
    def upload(self) -> Receipt | None:
        return counting(self.receipts, self.lesson)

    @property
    def has_mark(self) -> bool:
        return bool(self.record.marks or self.entry.by_hand)

    @property
    def outcome(self) -> str:
        if self.record.marks:
            return "graded"
        if self.record.problem or self._unreadable:
            return "unreadable"
        return "wrong lesson" if self._misdirected else "missing"

    @property
    def late(self) -> bool | None:
        if self.entry.late_by is not None:
            return self.entry.late_by > timedelta()
        if self.upload is None or self.upload.serial:
            return bool(self.upload and self.upload.marked_late) or None
        return any(one.marked_late for one in self._readable if not one.held) or None  # It replaces a late upload.

    @property
    def hours_late(self) -> int | None:
        return math.ceil(self.entry.late_by / timedelta(hours=1)) if self.late and self.entry.late_by else None

    @property
    def upload_count(self) -> int:
        return len({one.digest for one in self._readable if one.held in ("", "older")})

    @property
    def passed_over(self) -> list[Receipt]:
        """The notebooks handed in for this lesson that can't be read, when another one was graded."""
        return [one for one in self._unreadable if ".ipynb" in one.filename.lower()] if self.upload else []

    @property
    def remarks(self) -> list[str]:
        upload = self.upload
        held = {one.held for one in self._readable if not upload or one.digest != upload.digest}
        flags = {
            f"latest of {self.upload_count} uploads": self.upload_count > 1,
            **{f"unreadable {one.filename} passed over": True for one in self.passed_over[:3]},
            "renamed file recognised": upload and upload.filename != f"{self.lesson}.ipynb",
            "came with another lesson": upload and upload.is_extra,
            "copy in another lesson's download not counted": "other lesson" in held,
            "upload of another lesson passed over": upload and self._misdirected,
            "upload waits for --who": "namesake" in held,
            "late": self.late,
            "manual marks kept": self.entry.by_hand,
            "look again at the manual mark": self.entry.to_review,
        }
        return [*self.record.repairs, *(flag for flag, holds in flags.items() if holds), *self.identity_remarks]

    @property
    def status(self) -> str:
        return "; ".join([self.outcome, *self.remarks])

    @property
    def problem(self) -> str:
        """Why nothing was graded."""
        if self.record.problem:
            return self.record.problem
        if self._unreadable:
            return max(reversed(self._unreadable), key=lambda one: bool(one.digest)).problem
        if self._misdirected:
            wrong = self._misdirected[-1]
            found, wanted = lesson_number(wrong.lesson), lesson_number(self.lesson)
            return f"{wrong.filename} is lesson {found}; hand in the notebook of lesson {wanted}."
        return "Nothing was handed in."

    @property
    def reason(self) -> str:
        reasons = [] if self.record.marks else [self.problem]
        for mark in self.record.marks:
            if mark.status != "passed":
                reasons.append(f"{mark.exercise}: {mark.summary}")
        for cell in sorted(self.entry.by_hand):
            earlier = ", for an earlier answer" if cell in self.entry.to_review else ""
            reasons.append(f"{cell.removesuffix('-check')}: {self.entry.points[cell]:g} by hand{earlier}")
        return "; ".join(reasons) or "Every check passed."

    def points(self, mark: Mark) -> float:
        return self.entry.points.get(f"{mark.exercise}-check", mark.points)

    @property
    def _readable(self) -> list[Receipt]:
        return [one for one in self.receipts if one.lesson == self.lesson and not one.problem]

    @property
    def _unreadable(self) -> list[Receipt]:
        return [one for one in self.receipts if one.problem and self.lesson in one.meant_for]

    @property
    def _misdirected(self) -> list[Receipt]:
        return [one for one in self.receipts if not one.problem and one.lesson != self.lesson]


def make_rows(course: CourseFolder, records: Records, seating: Seating, questions: Sequence[Question]) -> list[Row]:
    """Scores are read from the gradebook, so that marks given in Formgrader count."""
    register, receipts = records.register, records.receipts_by_student()
    remarks = _identity_remarks(records, seating, questions)
    namesakes = {question.account.handle for question in questions if question.remark == NAMESAKE}
    rows = []
    for lesson in records.lessons:
        entries, max_score = course.entries(lesson), course.max_score(lesson)
        for student in sorted(register.current, key=lambda student: (student.label.casefold(), student.label)):
            own = [one for one in receipts[student.id] if lesson in (one.lesson, *one.meant_for)]
            upload = counting(own, lesson)
            doubt = [NAMESAKE] if upload and upload.account in namesakes else []
            record, entry = records.get(student.id, lesson), entries.get(student.id, Entry())
            rows.append(Row(student, record, max_score, entry, own, remarks[student.id] + doubt))
    return rows


def _identity_remarks(records: Records, seating: Seating, questions: Sequence[Question]) -> dict[str, list[str]]:
    remarks = defaultdict(list)
    for question in questions:
        if question.remark not in (NAMESAKE, OFF_ROSTER):
            remarks[question.account.student].append(question.remark)
    contested = frozenset().union(*seating.ambiguous.values())
    for student, accounts in records.register.accounts_by_student().items():
        if not accounts and seating.rows.get(student) in contested:
            remarks[student].append(AMBIGUOUS)
        if records.register.roster.people and student not in seating.rows and student not in seating.ambiguous:
            remarks[student].append(OFF_ROSTER)
    return remarks
