"""Bringing nbgrader's folders and gradebook into line with who is who, and with which uploads count."""

from dataclasses import replace

from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.receipts import Receipt, counting
from helpers.course.grading.records import Record, Records
from helpers.course.grading.seating import Seating
from helpers.course.grading.students import Student

Counted = dict[tuple[str, str], Receipt]
"""For each (student, lesson) that has one, the upload that counts."""


def file_uploads(course: CourseFolder, records: Records) -> Counted:
    course.enrol(records.register.current)
    owners = {one.path: records.register.accounts[one.account].student for one in records.receipts if one.path}
    for student in list(records.register.students.values()):
        for lesson in records.lessons:
            record = records.get(student.id, lesson)
            owner = owners.get(record.upload) or student.joined_to or student.id
            if owner != student.id:
                _move(course, records, record, owner)

    counted = {}
    for student_id, receipts in records.receipts_by_student().items():
        for lesson in records.lessons:
            if receipt := counting(receipts, lesson):
                counted[student_id, lesson] = receipt
                course.receive(student_id, receipt)
    return counted


def _move(course: CourseFolder, records: Records, record: Record, owner: str) -> None:
    """Manual marks follow the notebook that they were given to. The notebook is then run again, as the owner's."""
    labels = [records.register.students[student].label for student in (record.id, owner)]
    displaced = course.move_manual_marks(record.lesson, record.id, owner)
    if record.reported or record.upload:
        gone = f"the work is now counted for {labels[1]}"
        if displaced:
            gone += f", whose own manual marks stand in place of {', '.join(displaced)}"
        came = f"the work that was counted for {labels[0]} is this student's"
        records.save(replace(records.get(owner, record.lesson), moved=came))
        record = replace(record, moved=gone)
    course.withdraw(record.id, record.lesson)
    records.save(Record(record.id, record.lesson, reported=record.reported, moved=record.moved))


def leavers(records: Records, seating: Seating, hand_marked: set[tuple[str, str]]) -> list[Student]:
    """The students who were joined to others, and those who left the roster with no upload and no mark."""
    staying = {student for student, _ in hand_marked} | seating.rows.keys()
    staying |= {account.student for account in records.register.accounts.values()}
    return [one for one in records.register.students.values() if one.joined_to or one.id not in staying]


def retire(course: CourseFolder, records: Records, students: list[Student]) -> None:
    for student in students:
        for lesson in records.lessons:
            course.withdraw(student.id, lesson)
            records.delete(records.get(student.id, lesson))
        course.unenrol(student.id)
        del records.register.students[student.id]
    records.save_class()
