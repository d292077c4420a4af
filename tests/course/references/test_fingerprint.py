"""A lesson's fingerprint covers its whole folder of checks, and the files that its references come from."""

import shutil

import pytest

from helpers.course.grading import instructor
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT


@pytest.fixture
def changes_fingerprint(tmp_path, monkeypatch):
    """Append a line to a file under helpers/, in a copy, and say whether lesson 14's fingerprint changed."""
    shutil.copytree(CHECKOUT / "helpers", tmp_path / "helpers", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(instructor, "CHECKOUT", tmp_path)
    lesson = Lesson.read("14_your_engine")

    def changes(name):
        before, path = instructor.fingerprint(lesson, "seed"), tmp_path / "helpers" / name
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write("# Changed.\n")
        return instructor.fingerprint(lesson, "seed") != before

    return changes


def test_any_file_of_the_folder_counts(changes_fingerprint):
    for name in ("__init__.py", "reference.py", "cases.py", "mistakes.py", "not_imported.py", "data.txt"):
        assert changes_fingerprint(f"course/checks/your_engine/{name}"), name


def test_a_file_that_a_reference_comes_from_counts(changes_fingerprint):
    for name in ("course/packed_decoder.py", "text/stops.py", "course/checks/kv_cache/reference.py"):
        assert changes_fingerprint(name), name


def test_bytecode_hidden_files_and_other_lessons_do_not_count(changes_fingerprint):
    for name in ("your_engine/__pycache__/cases.pyc", "your_engine/.ipynb_checkpoints/cases.py", "qlora/cases.py"):
        assert not changes_fingerprint(f"course/checks/{name}"), name
