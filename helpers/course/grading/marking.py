"""`decodelab grade`: take in a class's uploads, run those that have changed, and write the reports."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import astuple, replace
from datetime import date, datetime, time
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from helpers.course.grading import instructor, process, reports, uploads
from helpers.course.grading.course_folder import CourseFolder
from helpers.course.grading.intake import Intake, sort_upload
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.reading import read_cells
from helpers.course.grading.records import Record, Records, student_id
from helpers.course.grading.roster import read_roster
from helpers.course.grading.scoring import Scored, score
from helpers.course.lessons import CHECKOUT, solutions_folder
from helpers.errors import UsageError


def grade(
    source: Path,
    out: Path,
    console: Console,
    wanted: Sequence[str] = (),
    roster: Path | None = None,
    due: str | None = None,
    file_times: bool = False,
    jobs: int | None = None,
    limits: process.Limits = process.Limits(),  # noqa: B008
) -> tuple[int, list[reports.Row]]:
    """Return how many notebooks were run, and the rows of grades.csv."""
    chosen = instructor.choose_lessons(wanted)
    source, out = source.resolve(), out.resolve()
    _refuse_overlap(source, out)
    deadline, people = _parse_due(due) if due else None, read_roster(roster) if roster else None
    every = {name: Lesson.read(name, solutions_folder()) for name in instructor.choose_lessons(())}

    with uploads.opened(source, every) as (students, files):
        found = [sort_upload(file, list(every.values())) for file in files]
        present = {file.lesson for file in found if file.lesson}
        names = chosen if wanted else sorted(present)
        if not names:
            raise UsageError(f"{source} holds no lesson's notebook; pass a folder of STUDENT/*.ipynb, or an LMS's zip.")
        with _locked(out):
            course, records = CourseFolder(out), Records(out)
            earlier = {record.lesson for record in records.all.values()} & every.keys()
            lessons = {name: instructor.current_lesson(name) for name in chosen if name in (*earlier, *names)}
            for name, lesson in lessons.items():
                course.assign(lesson, deadline if name in names else None)
            records.students = {student_id(student): student for student in students} | records.students
            records.roster = people or records.roster
            records.save_class()
            Intake(course, records, source, file_times).take(found, names)
            if due and not any(file.stamped or file.marked_late or file_times for file in files):
                console.print("These uploads carry no times. If the files' own are right, add --file-times.")

            count = _run_stale(course, records, lessons, limits, jobs, console)
            course.update_times(list(records.all.values()))
            return count, reports.write_all(course, records, sorted(earlier.union(names)))


def _run_stale(
    course: CourseFolder,
    records: Records,
    lessons: Mapping[str, Lesson],
    limits: process.Limits,
    jobs: int | None,
    console: Console,
) -> int:
    seed = instructor.private_seed()
    work = _stale(course, records, lessons, limits, seed)
    process.prepare(lessons[name] for name in {record.lesson for record in work})

    def run(record: Record) -> Scored:
        return score(lessons[record.lesson], read_cells((course.root / record.path).read_bytes()), limits, seed)

    # The threads only wait for processes. This one alone writes, and it saves the record last: a kill loses no more
    # than the notebooks that were running.
    pool = ThreadPoolExecutor(jobs or _cores())
    try:
        futures = {pool.submit(run, record): record for record in work}
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
            for future in progress.track(as_completed(futures), len(work), description="Grading"):
                records.save(_entered(course, futures.pop(future), future))
    finally:
        process.halted.set()
        pool.shutdown(cancel_futures=True)
    return len(work)


def _entered(course: CourseFolder, record: Record, run: Future[Scored]) -> Record:
    try:
        scored = run.result()
    except (process.BrokenLesson, OSError):
        raise
    except Exception as error:  # One notebook must not stop the class. The next run tries it again.
        return replace(record, graded="", marks=[], problem=f"Grading failed: {type(error).__name__}: {error}")
    course.enter(record, scored.notebook)
    return replace(record, problem="", marks=scored.marks, repairs=scored.repairs)


def _stale(
    course: CourseFolder, records: Records, lessons: Mapping[str, Lesson], limits: process.Limits, seed: str
) -> list[Record]:
    """The records whose notebook or tests have changed, each as it should be saved once it has been run."""
    stale = []
    for name, lesson in lessons.items():
        tests, entered = instructor.fingerprint(lesson, seed), course.entries(name)
        for record in records.all.values():
            if record.lesson != name or not (course.root / record.path).is_file():
                continue
            digest = hashlib.sha256(tests.encode() + (course.root / record.path).read_bytes()).hexdigest()
            new_limits = record.limits != [*astuple(limits)] and any(m.status == "stopped" for m in record.marks)
            if record.graded != digest or new_limits or record.id not in entered:
                stale.append(replace(record, graded=digest, limits=[*astuple(limits)]))
    return stale


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _parse_due(text: str) -> datetime:
    """A day alone means its end, and a time without a zone is this machine's."""
    try:
        moment = datetime.combine(date.fromisoformat(text), time.max) if len(text) <= 10 else None
        return (moment or datetime.fromisoformat(text)).astimezone()
    except ValueError:
        raise UsageError(f"--due is {text!r}; write it as 2027-02-01, or as '2027-02-01 17:00+01:00'.") from None


def _refuse_overlap(source: Path, out: Path) -> None:
    if out.is_relative_to(source) or (source.is_relative_to(out / "submitted") and source != out / "submitted"):
        raise UsageError(f"{out} would write among the submissions; choose an --out beside them.")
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
