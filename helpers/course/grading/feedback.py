"""A page for each student and lesson, and the zip of them that a platform's bulk upload takes."""

import hashlib
import io
import zipfile
from collections.abc import Collection, Mapping, Sequence

from helpers.course.contents import Entry
from helpers.course.grading.course_folder import CourseFolder, timestamp_text
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.pages import render
from helpers.course.grading.rows import Row
from helpers.course.grading.storage import write
from helpers.course.grading.students import Register
from helpers.course.grading.uploads import SECRET, TIMESTAMP

ZIP = "feedback.zip"
RESULTS = {  # A check's status, in the words that a student reads.
    "passed": "Correct",
    "not yet": "Not correct",
    "not written yet": "Not answered",
    "not allowed": "Not allowed",
    "does not run": "Does not run",
    "stopped": "Did not finish",
}


def has_page(row: Row) -> bool:
    return row.outcome != "missing" or row.has_mark or bool(row.entry.comments)


def write_feedback(
    course: CourseFolder,
    register: Register,
    rows: Sequence[Row],
    lessons: Mapping[str, Lesson],
    zipped: Collection[str],
) -> list[Row]:
    """Write every page, and zip those of the `zipped` lessons. Return the rows that a platform's upload would skip."""
    titles = {name: Entry.of(lesson).title for name, lesson in lessons.items()}
    through_exchange = {row.lesson for row in rows if row.upload and row.upload.secret}
    through_platform = {row.lesson for row in rows if _platform_prefix(row)}
    archive, unnamed = io.BytesIO(), []
    with zipfile.ZipFile(archive, "w") as pages:
        for row in filter(has_page, rows):
            name = row.student.name or _name_in_download(register, row)
            page = render(
                "feedback.html", row=row, title=titles.get(row.lesson, row.lesson), name=name, results=RESULTS
            )
            write(course.folder("feedback", row.student.id, row.lesson) / f"{row.lesson}.html", page)
            if row.lesson in through_exchange:
                _write_exchange_files(course, row, page)
            if row.lesson in zipped:
                prefix = _platform_prefix(row)
                entry = zipfile.ZipInfo(f"{prefix or row.student.id + '/'}{row.lesson}_feedback.html")
                entry.external_attr = 0o644 << 16
                pages.writestr(entry, page, zipfile.ZIP_DEFLATED)
                if not prefix and row.lesson in through_platform:
                    unnamed.append(row)
    write(course.root / ZIP, archive.getvalue())
    return unnamed


def _platform_prefix(row: Row) -> str:
    """Canvas takes feedback only under the number of an attachment in the student's latest submission."""
    named = [receipt for receipt in row.receipts if receipt.feedback_prefix]
    for_this_lesson = [receipt for receipt in named if row.lesson in receipt.meant_for]
    choices = for_this_lesson or [receipt for receipt in named if receipt is row.upload]
    return max(reversed(choices), key=lambda receipt: receipt.serial).feedback_prefix if choices else ""


def _name_in_download(register: Register, row: Row) -> str:
    """Canvas's `doejane` is no name to address anyone by."""
    senders = [register.accounts[receipt.account].sender for receipt in row.receipts]
    return next((one.name for one in senders if one.platform != "canvas" and not one.anonymous), "")


def _write_exchange_files(course: CourseFolder, row: Row, page: bytes) -> None:
    """`nbgrader release_feedback` crashes on a page without these, so a page that nobody can fetch gets them too."""
    folder = course.folder("feedback", row.student.id, row.lesson)
    exchanged = [receipt for receipt in row.receipts if receipt.secret and row.lesson in receipt.meant_for]
    latest = max(exchanged, key=lambda receipt: receipt.order, default=None)
    write(folder / TIMESTAMP, timestamp_text(latest.time or 0 if latest else 0))
    write(folder / SECRET, (latest.secret if latest else hashlib.sha256(page).hexdigest()).encode())
