"""`--due`: reading the date, and choosing the lessons that it is for."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date, datetime, time

from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.notices import Notice
from helpers.course.grading.receipts import Receipt
from helpers.course.grading.records import Records
from helpers.errors import UsageError


def parse_due(text: str) -> datetime:
    """A day alone means its end, and a time without a zone is this machine's."""
    try:
        moment = datetime.combine(date.fromisoformat(text), time.max) if len(text) <= 10 else None
        return (moment or datetime.fromisoformat(text)).astimezone()
    except ValueError:
        raise UsageError(f"--due is {text!r}; write it as 2027-02-01, or as '2027-02-01 17:00+01:00'.") from None


def set_due_dates(
    course: CourseFolder,
    records: Records,
    taken: Sequence[Receipt],
    lessons: Collection[str],
    due: datetime,
    asked: bool,
) -> Iterator[Notice]:
    """A date that is set already moves only if `--lesson` names the lesson, or this is that lesson's main download."""
    for lesson in lessons:
        before = course.due_date(lesson)
        if before is None:
            course.set_due_date(lesson, due)
        elif before != due:
            old, new = (f"{moment.astimezone():%Y-%m-%d %H:%M}" for moment in (before, due))
            here, in_all = (_senders(records, receipts, lesson) for receipts in (taken, records.receipts))
            if asked or (len(lessons) == 1 and here > in_all / 2):
                course.set_due_date(lesson, due)
                yield Notice(f"The due date of {lesson} has moved from {old} to {new}.")
            else:
                yield Notice(f"{lesson} stays due on {old}.", [(f"--lesson {lesson}", f"move it to {new}")])

    accounts = records.register.accounts
    if not any(receipt.time or accounts[receipt.account].sender.platform == "canvas" for receipt in taken):
        option = ("--file-times", "if the files' own times are when they were handed in")
        yield Notice("These uploads carry no times, so nobody can be called late.", [option])


def _senders(records: Records, receipts: Sequence[Receipt], lesson: str) -> int:
    return len({records.register.accounts[one.account].student for one in receipts if one.lesson == lesson})
