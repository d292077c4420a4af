"""`decodelab grade`: take in a class's uploads, run those that have changed, and write what goes back."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console

from helpers.course.grading import archive, changes, feedback, filing, instructor, notices, questions, reports, uploads
from helpers.course.grading.class_list import ClassList, Person, read_class_list
from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.due_dates import parse_due, set_due_dates
from helpers.course.grading.intake import Intake, release_settled, use
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.linking import admit
from helpers.course.grading.lms import upload
from helpers.course.grading.lms.columns import Column, find_columns, remember_columns
from helpers.course.grading.lms.names import Sender
from helpers.course.grading.notices import Notice
from helpers.course.grading.process import Limits
from helpers.course.grading.receipts import Receipt, counting
from helpers.course.grading.records import Records
from helpers.course.grading.roster import Roster, read_roster
from helpers.course.grading.rows import Row, make_rows
from helpers.course.grading.running import run_stale
from helpers.course.grading.seating import Seating, apply_roster
from helpers.course.grading.sorting import Sorted, main_lessons, sort_upload
from helpers.course.grading.students import Account
from helpers.course.grading.upgrade import upgrade
from helpers.course.lessons import CHECKOUT, solutions_folder
from helpers.errors import UsageError, blaming


@dataclass(frozen=True)
class Answers:
    """What the instructor has decided, each as its option gives it. The grades folder remembers all of it."""

    who: Sequence[str] = ()
    use: Sequence[Path] = ()
    lms_columns: Sequence[str] = ()
    lms_scale: bool | None = None
    forget_file_times: bool = False


def grade(
    source: Path,
    out: Path,
    console: Console,
    wanted: Sequence[str] = (),
    roster: Path | None = None,
    due: str | None = None,
    file_times: bool = False,
    jobs: int | None = None,
    limits: Limits = Limits(),  # noqa: B008
    *,
    lms_gradebook: Path | None = None,
    answers: Answers = Answers(),
    announce: Callable[[str], None] = lambda text: None,
) -> tuple[int, list[Row]]:
    """Return how many notebooks were run, and the rows of grades.csv. `announce` is given the run's closing words."""
    asked = instructor.choose_lessons(wanted) if wanted else []
    source, out = source.resolve(), out.resolve()
    _refuse_overlap(source, out)
    deadline = parse_due(due) if due else None
    export = _read_export(lms_gradebook, out, answers)
    people = export.people if export else read_roster(roster) if roster else []
    every = {name: Lesson.read(name, solutions_folder()) for name in instructor.choose_lessons(())}

    with uploads.opened(source, every) as (students, found):
        files = [sort_upload(file, list(every.values())) for file in found]
        if not asked and not any(file.lesson for file in files):
            raise UsageError(f"{source} holds no lesson's notebook; pass a folder of STUDENT/*.ipynb, or an LMS's zip.")
        with _locked(out):
            run = _Run(CourseFolder(out), Records(out), every, asked)
            run.take_in(source, students, files, people, file_times, answers)
            if export:
                run.find_columns(export, answers)
            run.assign()
            if deadline:
                run.notices += set_due_dates(run.course, run.records, run.taken, run.main, deadline, bool(asked))
            count = run.run_notebooks(limits, jobs, console)
            return count, run.report(count, export, announce)


@dataclass
class _Run:
    """The steps of one run, in order. A refusal before `assign` leaves every mark and record as it was."""

    course: CourseFolder
    records: Records
    every: dict[str, Lesson]
    asked: list[str]
    """The lessons that `--lesson` names."""
    main: list[str] = field(default_factory=list)
    """The lessons that the download is for."""
    assigned: dict[str, Lesson] = field(default_factory=dict)
    """The lessons whose notebooks this run may grade."""
    columns: list[Column] = field(default_factory=list)
    taken: list[Receipt] = field(default_factory=list)
    seating: Seating = field(default_factory=Seating)
    notices: list[Notice] = field(default_factory=list)

    def take_in(
        self,
        source: Path,
        students: set[str],
        files: list[Sorted],
        people: list[Person],
        file_times: bool,
        answers: Answers,
    ) -> None:
        upgrade(self.course)
        self.records.load()
        records, register = self.records, self.records.register
        digests = {file.digest for file in files}
        graded_before = {one.lesson for one in records.receipts if not one.held and one.digest not in digests}
        self.main = self.asked or main_lessons(files, graded_before)
        if people:
            worksheet = {"worksheet": " ".join(self.main)}
            register.roster = Roster([one | worksheet if "moodle number" in one else one for one in people])

        students = students - {file.upload.student for file in files}
        if source == records.root / "submitted":
            students, files = students - register.students.keys(), _not_filed_by_us(records, files)
        senders = {file.upload.sender: file.upload.student for file in files}
        admit(register, senders | {Sender(name): name for name in sorted(students)}, self.main)
        questions.settle(register, answers.who)
        open_questions = questions.ask(register, apply_roster(register))

        doubted = {question.account.handle for question in open_questions if question.remark == questions.NAMESAKE}
        by_file_times = file_times or (False if answers.forget_file_times else None)
        intake = Intake(records, source, self.main, not self.asked, by_file_times, self._hand_marked(), doubted)
        intake.take(files)
        release_settled(records)
        used = [use(records, path) for path in answers.use]
        self.taken, self.seating = intake.taken, apply_roster(register)
        extra = {one.lesson for one in (*self.taken, *used) if not one.problem and not one.held}
        records.lessons = sorted({*records.lessons, *self.main, *extra} & self.every.keys())

    def find_columns(self, export: ClassList, answers: Answers) -> None:
        settings = self.records.platform
        settings.scale = settings.scale if answers.lms_scale is None else answers.lms_scale
        remember_columns(settings, export, answers.lms_columns)
        upload.refuse_other_assignment(export, self.records.register, self.main)
        lessons = {name: self.every[name] for name in self.records.lessons}
        self.columns = find_columns(export, settings, lessons, required=self.main)

    def assign(self) -> None:
        """Under `--lesson`, another lesson is touched only if one of its uploads has changed hands or been chosen."""
        names = [name for name in self.records.lessons if not self.asked or name in self.asked or self._pending(name)]
        self.assigned = {name: instructor.current_lesson(name) for name in names}
        for lesson in self.assigned.values():
            self.course.assign(lesson)
        self.records.save_class()

    def run_notebooks(self, limits: Limits, jobs: int | None, console: Console) -> int:
        course, records = self.course, self.records
        counted = filing.file_uploads(course, records)
        count = run_stale(course, records, counted, self.assigned, limits, jobs, console)
        for lesson in records.lessons:
            course.enter_stand_ins(lesson, [student.id for student in records.register.current])
        course.update_times({key: receipt.time for key, receipt in counted.items()})
        return count

    def report(self, count: int, export: ClassList | None, announce: Callable[[str], None]) -> list[Row]:
        course, records = self.course, self.records
        leavers = filing.leavers(records, self.seating, self._hand_marked())
        open_questions = questions.ask(records.register, self.seating)
        rows = [row for row in make_rows(course, records, self.seating, open_questions) if row.student not in leavers]
        every_change = changes.find_changes(records, rows)
        marked_before = {record.lesson for record in records.all.values() if record.reported}
        listed = [change for change in every_change if change.lesson in marked_before]

        self.notices += notices.about_people(open_questions)
        self.notices += notices.about_held_uploads(records, self.taken, bool(self.asked))
        self.notices += notices.about_manual_marks(rows)
        outcomes = Counter(row.outcome for row in rows)
        lines = [
            f"{', '.join(f'{number} {outcome}' for outcome, number in sorted(outcomes.items()))}; {count} run now."
        ]
        lines.append(f"See grades.csv, report.html, feedback/ and {feedback.ZIP} in {course.root}.")
        lines += self._hand_back(rows, export, marks_changed=bool(every_change))
        reports.write_grades(course.root, rows)
        reports.write_report(course.root, rows, self.notices, listed)
        changes.log(records, every_change)

        if self.notices:
            lines += [
                "",
                "For your attention. To choose an option, add it to the same command:",
                *map(str, self.notices),
            ]
        announce("\n".join([*lines, "", *changes.summary(every_change, listed)]))
        changes.remember(records, rows)
        filing.retire(course, records, leavers)
        return rows

    def _hand_back(self, rows: list[Row], export: ClassList | None, marks_changed: bool) -> list[str]:
        """Write feedback.zip and upload.csv, and return what to say of them."""
        zipped = {*self.main, *(receipt.lesson for receipt in self.taken if not receipt.held)}
        if unnamed := feedback.write_feedback(self.course, self.records.register, rows, self.every, zipped):
            labels = "; ".join(dict.fromkeys(row.student.label for row in unnamed))
            text = f"The platform has no upload from these students, so send their pages from feedback/: {labels}."
            self.notices.append(Notice(text))
        if export is None:
            if marks_changed and (self.course.root / upload.FILE).exists():
                option = ("--lms-gradebook FILE", "with a new export")
                self.notices.append(Notice(f"{upload.FILE} is from an earlier run, and is out of date.", [option]))
            return []
        filling = upload.Filling(export, self.records, self.seating, rows)
        self.notices += filling.write(self.columns)
        return [
            f"{upload.FILE} has {filling.counts[one.heading]} marks of {' + '.join(one.lessons)} under {one.heading!r}."
            for one in self.columns
        ]

    def _pending(self, lesson: str) -> bool:
        for student, receipts in self.records.receipts_by_student().items():
            receipt = counting(receipts, lesson)
            graded = self.course.autograded(student, lesson).exists() and self.records.get(student, lesson).upload
            if receipt and receipt.path != graded:
                return True
        return lesson not in self.course.lessons()

    def _hand_marked(self) -> set[tuple[str, str]]:
        entries = {lesson: self.course.entries(lesson) for lesson in self.records.lessons}
        return {
            (student, lesson)
            for lesson, by_student in entries.items()
            for student, entry in by_student.items()
            if entry.by_hand or entry.comments
        }


def _read_export(path: Path | None, out: Path, answers: Answers) -> ClassList | None:
    if path is None:
        if answers.lms_columns or answers.lms_scale is not None:
            raise UsageError("--lms-column and --lms-scale are about an exported gradebook; add --lms-gradebook FILE.")
        return None
    if path.resolve() == out / upload.FILE:
        raise UsageError(f"{path} is the file that this command writes; pass the gradebook as you exported it.")
    with blaming(f"The gradebook {path}"):
        return read_class_list(path)


def _not_filed_by_us(records: Records, files: list[Sorted]) -> list[Sorted]:
    """submitted/ holds what the exchange collected, and also our copies of other uploads, under their students' ids."""
    register, receipts = records.register, records.receipts_by_student()
    theirs = []
    for file in files:
        folder = file.upload.path.parts[0]
        if not any(one.digest == file.digest and not one.collected for one in receipts.get(folder, [])):
            theirs.append(file)
            if receipts.get(folder):
                register.accounts.setdefault(file.upload.sender.handle, Account(file.upload.sender, folder, "number"))
    return theirs


def _refuse_overlap(source: Path, out: Path) -> None:
    if out.is_relative_to(source) or (source.is_relative_to(out / "submitted") and source != out / "submitted"):
        raise UsageError(f"{out} would write among the submissions; choose an --out beside them.")
    if source.is_relative_to(out / archive.FOLDER):
        raise UsageError(f"{source} holds uploads that were graded already; to make one count, pass it to --use.")
    if out == CHECKOUT.resolve():
        raise UsageError(f"{out} is the checkout itself; choose a folder of its own for the grades.")


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    if not out.exists():
        out.mkdir(parents=True)
        (out / ".gitignore").write_text("# Students' work and marks.\n*\n")
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise UsageError(f"Another `decodelab grade` is writing to {out}; wait until it ends.") from None
