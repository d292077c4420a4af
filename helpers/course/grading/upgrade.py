"""Converting a grades folder of version 1, whose records/ named each student by one string and kept one upload."""

import hashlib
from collections import Counter
from typing import Any

from helpers.course.grading import storage
from helpers.course.grading.archive import keep
from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.lms.names import Sender
from helpers.course.grading.receipts import Receipt
from helpers.course.grading.records import (
    DAMAGED_CLASS,
    DAMAGED_RECORD,
    Record,
    Records,
    Reported,
    class_file,
    record_files,
)
from helpers.course.grading.roster import Roster
from helpers.course.grading.scoring import Mark
from helpers.course.grading.students import Account, Student, student_id
from helpers.course.grading.uploads import SECRET

Fields = dict[str, Any]


def upgrade(course: CourseFolder) -> None:
    """class.json is converted first, from records that are all still old. So a killed upgrade can be run again."""
    loaded = [storage.load(path, DAMAGED_RECORD) for path in record_files(course.root)]
    old = [fields for version, fields in loaded if version == 1]
    records, path = Records(course.root), class_file(course.root)
    version, saved = storage.load(path, DAMAGED_CLASS) if path.exists() else (1, {})
    if version == 1 and (saved or old):
        _convert_class(records, saved, old)
        records.save_class()

    entries = {lesson: course.entries(lesson) for lesson in {fields["lesson"] for fields in old}}
    for fields in old:
        record = Record(student_id(fields["student"]), fields["lesson"], repairs=fields["repairs"])
        record.marks = [Mark(**mark) for mark in fields["marks"]]
        record.upload = _keep(records, fields)
        if record.marks and (entry := entries[record.lesson].get(record.id)):
            record.reported = Reported(entry.score, record.upload, record.tests, entry.manual_marks)
        records.save(record)


def _convert_class(records: Records, saved: Fields, old: list[Fields]) -> None:
    labels = saved.get("students", {}) | {student_id(fields["student"]): fields["student"] for fields in old}
    from_canvas = {fields["student"] for fields in old if fields["order"] and fields["order"][0]}
    if from_canvas:  # A student with no readable upload has no attachment number to show where they came from.
        from_canvas |= set(labels.values()) - {fields["student"] for fields in old if fields["order"]}
    stems = Counter(label.rpartition("_")[0] for label in labels.values())
    for key, label in labels.items():
        name, _, number = label.rpartition("_")
        sender = Sender(label)
        if name and " " not in name and number.isdigit() and label in from_canvas:
            sender = Sender(name, "canvas", number)
        elif " " in name and number.isdigit() and stems[name] > 1:  # Only namesakes kept their Moodle numbers.
            sender = Sender(name, "moodle", number)
        lessons = sorted(fields["lesson"] for fields in old if fields["student"] == label)
        records.register.students[key] = Student(key, label)
        records.register.accounts[label] = Account(sender, key, downloads=["version 1"], lessons=lessons)
    records.register.roster = Roster(saved.get("roster", []))
    records.lessons = sorted({fields["lesson"] for fields in old})
    records.receipts = [receipt for fields in old for receipt in _receipts(records, fields)]


def _receipts(records: Records, fields: Fields) -> list[Receipt]:
    account, lesson, path = fields["student"], fields["lesson"], _keep(records, fields)
    if not path:
        return [Receipt(account, "", "", [lesson], problem=fields["problem"])] if fields["problem"] else []
    secret = (records.root / fields["path"]).with_name(SECRET)
    latest = Receipt(
        account,
        filename=f"{lesson}.ipynb",
        lesson=lesson,
        meant_for=[lesson],
        digest=hashlib.sha256((records.root / path).read_bytes()).hexdigest(),
        path=path,
        source=fields["source"],
        order=fields["order"],
        time=None if fields["order"][0] else fields["time"],  # A Canvas file's time is that of the download.
        marked_late=fields["marked_late"],
        secret=secret.read_text() if secret.is_file() else "",
        collected=fields["source"] == str(records.root / "submitted"),
    )
    overwritten = [digest for digest in fields["versions"] if digest != latest.digest]
    return [*(Receipt(account, "", lesson, [lesson], digest, held="older") for digest in overwritten), latest]


def _keep(records: Records, fields: Fields) -> str:
    notebook = records.root / fields["path"]
    return keep(records.root, fields["student"], fields["lesson"], notebook.read_bytes()) if notebook.is_file() else ""
