import os
import shutil

import pytest
from typer.testing import CliRunner

from helpers import UsageError
from helpers.cli import app
from helpers.course.copies import all_lessons, find_copies
from helpers.course.lessons import CHECKOUT, RELEASED, lesson_names, notebook_path
from helpers.course.workspace import copy_lessons
from tests.grading.submissions import Work

pytestmark = pytest.mark.slow

FIRST, SECOND = lesson_names()[:2]
USUAL = f"{FIRST}/{FIRST}.ipynb"
LESSONS = all_lessons()


def save(folder, name, answers, time=0, note=""):
    """Lesson 01, with its first answers written."""
    work = Work(FIRST, CHECKOUT)
    work.unsolve(*work.names[answers:]).add(note)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(bytes(work))
    os.utime(folder / name, (1e9 + time, 1e9 + time))


def counted(folder, lesson=FIRST):
    return find_copies(folder, LESSONS).counted[lesson].path.relative_to(folder).as_posix()


def decodelab(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.exception
    return result.output


def test_a_second_start_restores_what_is_missing_and_overwrites_nothing(tmp_path):
    folder, (first, second) = tmp_path / "my course", lesson_names()[:2]
    assert CliRunner().invoke(app, ["start", str(folder), "--no-lab"]).exit_code == 0
    assert lesson_names(folder) == lesson_names()
    notebook_path(first, folder).write_text("my work")
    notebook_path(second, folder).unlink()
    assert copy_lessons(folder) == [second]
    assert notebook_path(first, folder).read_text() == "my work"
    assert notebook_path(second, folder).read_bytes() == notebook_path(second).read_bytes()


def test_a_folder_that_an_update_would_overwrite_is_refused():
    with pytest.raises(UsageError, match="choose another folder"):
        copy_lessons(RELEASED)


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UsageError, match="can't be written"):
        copy_lessons(tmp_path / "taken")


@pytest.mark.parametrize(
    "name",
    [f"{FIRST}/mine.ipynb", f"week 1/{FIRST}.ipynb", f"done/{USUAL}", f"{FIRST} (1).ipynb", f"{SECOND}/ONE.IPYNB"],
)
def test_a_renamed_or_moved_lesson_is_found_and_gets_no_blank_twin(tmp_path, name):
    save(tmp_path, name, answers=2)
    assert copy_lessons(tmp_path) == lesson_names()[1:]
    assert counted(tmp_path) == name and not (tmp_path / USUAL).exists()


def test_a_lesson_saved_over_another_leaves_room_for_that_one(tmp_path):
    save(tmp_path, f"{SECOND}/{SECOND}.ipynb", answers=2)
    copy_lessons(tmp_path)
    assert counted(tmp_path) == f"{SECOND}/{SECOND}.ipynb"
    assert counted(tmp_path, SECOND) == f"{SECOND}/{SECOND}-fresh.ipynb"


@pytest.mark.parametrize(
    ("usual", "other", "other_counts"),
    [
        ({"answers": 2}, {"answers": 2, "time": 1}, False),  # Duplicate, as a backup.
        ({"answers": 2}, {"answers": 3, "time": 1}, True),  # Save As, and then more work.
        ({"answers": 2}, {"answers": 2, "time": 1, "note": "x = 1"}, True),
        ({"answers": 2, "time": 1}, {"answers": 2, "note": "x = 1"}, False),
        ({"answers": 0, "time": 1}, {"answers": 1}, True),  # The blank twin that an earlier release made.
        ({"answers": 8}, {"answers": 1, "time": 1}, False),  # A second go at the lesson.
    ],
)
def test_of_two_copies_the_fuller_counts_and_then_the_later(tmp_path, usual, other, other_counts):
    names = [USUAL, f"{FIRST}/{FIRST}-Copy1.ipynb"]
    save(tmp_path, names[0], **usual)
    save(tmp_path, names[1], **other)
    assert counted(tmp_path) == names[other_counts]
    assert [copy.path for copy in find_copies(tmp_path, LESSONS).others] == [tmp_path / names[not other_counts]]


def test_checkpoints_and_the_courses_own_notebooks_are_not_the_learners(tmp_path):
    save(tmp_path, ".ipynb_checkpoints/mine-checkpoint.ipynb", answers=8)
    (tmp_path / "solutions").symlink_to(CHECKOUT / "solutions")
    (tmp_path / "circle").symlink_to(tmp_path)
    assert copy_lessons(tmp_path) == lesson_names()
    assert find_copies(tmp_path, LESSONS).others == []


def test_fresh_adds_a_blank_copy_and_changes_nothing_else(tmp_path):
    save(tmp_path, USUAL, answers=2)
    mine = (tmp_path / USUAL).read_bytes()
    for word, name in [("1", f"{FIRST}-fresh.ipynb"), (FIRST, f"{FIRST}-fresh2.ipynb")]:
        assert name in decodelab("fresh", word, tmp_path)
        assert (tmp_path / FIRST / name).read_bytes() == notebook_path(FIRST).read_bytes()
    assert (tmp_path / USUAL).read_bytes() == mine and counted(tmp_path) == USUAL


def test_a_fresh_copy_counts_in_place_of_a_damaged_one(tmp_path):
    copy_lessons(tmp_path)
    (tmp_path / USUAL).write_text("{")
    decodelab("fresh", "01", tmp_path)
    assert counted(tmp_path) == f"{FIRST}/{FIRST}-fresh.ipynb" and (tmp_path / USUAL).read_text() == "{"


@pytest.mark.parametrize(("lesson", "folder", "cure"), [("99", ".", "choose from 01_"), ("1", "absent", "run `start`")])
def test_fresh_refuses_what_is_not_there(tmp_path, lesson, folder, cure):
    assert cure in str(CliRunner().invoke(app, ["fresh", lesson, str(tmp_path / folder)]).exception)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_inside_a_working_folder_the_commands_make_no_second_one(tmp_path, monkeypatch):
    decodelab("start", tmp_path, "--no-lab")
    shutil.rmtree(tmp_path / SECOND)
    monkeypatch.chdir(tmp_path / FIRST)
    decodelab("start", "--no-lab")
    decodelab("fresh", "1")
    assert notebook_path(SECOND, tmp_path).exists() and (tmp_path / FIRST / f"{FIRST}-fresh.ipynb").exists()
    assert list(tmp_path.rglob("my-course")) == []
