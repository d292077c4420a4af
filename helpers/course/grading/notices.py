"""What a run leaves for the instructor to decide or to know. The terminal and the report show the same list."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from helpers.course.grading.questions import OFF_ROSTER, Question
from helpers.course.grading.receipts import Receipt, counting
from helpers.course.grading.records import Records
from helpers.course.grading.rows import Row

MAX_OFFERED = 10  # Files of one other lesson that each get their own `--use`.


@dataclass(frozen=True)
class Notice:
    text: str
    options: Sequence[tuple[str, str]] = ()
    """What can be added to the command, and what each addition means."""

    def __str__(self) -> str:
        return "\n".join([f"- {self.text}", *(f"    {option}   ({meaning})" for option, meaning in self.options)])


def about_people(questions: Sequence[Question]) -> Iterator[Notice]:
    yield from (Notice(one.text, one.options) for one in questions if one.remark != OFF_ROSTER)
    if unlisted := [question for question in questions if question.remark == OFF_ROSTER]:
        handles = "; ".join(question.account.handle for question in unlisted)
        yield Notice(f"Graded, but not on the roster: {handles}.", unlisted[0].options)


def about_held_uploads(records: Records, taken: Sequence[Receipt], lessons_asked: bool) -> Iterator[Notice]:
    """For this download's files that don't count. `lessons_asked` says that `--lesson` was given."""
    receipts, by_lesson = records.receipts_by_student(), defaultdict(list)
    counted = {(receipt.account, receipt.lesson) for receipt in taken if not receipt.held and not receipt.problem}
    for receipt in taken:
        current = counting(receipts[records.register.accounts[receipt.account].student], receipt.lesson)
        if not receipt.held or (current and current.digest == receipt.digest):
            continue
        if receipt.held == "other lesson":
            by_lesson[receipt.lesson].append(receipt)
        elif receipt.held == "older" and (receipt.account, receipt.lesson) not in counted:
            text = f"{receipt.filename} from {receipt.account} is older than their upload that counts."
            yield Notice(text, [(_use(receipt), "count this file")])
    for lesson, held in sorted(by_lesson.items()):
        many = len(held) > MAX_OFFERED
        if lessons_asked and many:  # The instructor left that lesson out on purpose.
            continue
        senders = "; ".join(receipt.account for receipt in held)
        text = f"Kept but not counted, since this download is for another lesson: {lesson} from {senders}."
        if many:
            yield Notice(text, [(f"--lesson {lesson}", "count them all; leave out --due and --lms-gradebook")])
        else:
            yield Notice(text, [(_use(receipt), f"count the file from {receipt.account}") for receipt in held])


def _use(receipt: Receipt) -> str:
    return f"--use {shlex.quote(receipt.path)}"


def about_manual_marks(rows: Sequence[Row]) -> Iterator[Notice]:
    for row in rows:
        for cell in sorted(row.entry.to_review):
            exercise = cell.removesuffix("-check")
            marks = [mark for mark in row.record.marks if mark.exercise == exercise]
            now = "".join(f" The checks now give it {mark.points:g} of {mark.max_points:g}." for mark in marks)
            yield Notice(
                f"Look again at {exercise} in {row.lesson} for {row.student.label}: your manual mark of "
                f"{row.entry.points[cell]:g} was given to an earlier answer, and still counts.{now} "
                "In Formgrader, change the mark or press Resolve."
            )
