"""What run_autograder starts: `python -m helpers.course.grading.gradescope ROOT USER [--self-test]`."""

import argparse
import sys
import traceback
from pathlib import Path

from helpers.course.grading.gradescope import results, submission, worker
from helpers.course.grading.gradescope.source import COURSE, SETTINGS, SOLUTIONS, Settings
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import lesson_names, notebook_path

BROKEN = (
    "The autograder failed, for the reason above, so this submission has no score. "
    "If that reason is a killed or stopped process, raise the memory and the CPU in the assignment's settings. "
    "Otherwise mend the cause, and upload a new zip. Then regrade."
)


def autograde(root: Path, user: str, self_test: bool) -> None:
    source = root / "source"
    settings = Settings.from_json((source / SETTINGS).read_text(encoding="utf-8"))
    lesson = Lesson.read(settings.lesson, source / COURSE / "notebooks")
    solved = notebook_path(lesson.name, source / SOLUTIONS).read_bytes()
    if self_test:
        worker.run(lesson, settings, solved, solved, user)
        print(f"The solution of {lesson.name} earns all {sum(lesson.points.values()):g} points.")
        return

    if not (root / "submission").is_dir():
        raise worker.BrokenAutograder(f"{root / 'submission'} does not exist; put the student's files there.")
    every_lesson = [Lesson.read(name, source / SOLUTIONS) for name in lesson_names(source / SOLUTIONS)]
    found = submission.find(root / "submission", lesson, every_lesson)
    if found.notebook:
        outcomes = worker.run(lesson, settings, found.notebook.read_bytes(), solved, user)
    else:
        outcomes = [worker.Outcome(name, 0, points, found.message) for name, points in lesson.points.items()]
    results.write(root / "results" / "results.json", lesson, outcomes, found.message, settings.visibility)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run_autograder")
    parser.add_argument("root", type=Path, help="The folder that holds source/, submission/ and results/.")
    parser.add_argument("user", help="The user who runs the student's code. If empty, the current user.")
    parser.add_argument("--self-test", action="store_true", help="Only check that the solution earns full marks.")
    try:
        autograde(**vars(parser.parse_args()))
    except Exception as error:
        # Any valid results.json holds a score. Without the file, Gradescope reports that the autograder failed.
        reason = str(error) if isinstance(error, worker.BrokenAutograder) else traceback.format_exc()
        sys.exit(f"{reason}\n{BROKEN}")


if __name__ == "__main__":
    main()
