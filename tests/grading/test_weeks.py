"""Which upload counts as the weeks go by, and what the instructor is told."""

import csv
import os
import sqlite3

import pytest
from bs4 import BeautifulSoup
from nbgrader.api import get_alembic_version

from helpers.course.grading import changes, running
from helpers.errors import UsageError
from tests.grading import cohort
from tests.grading.term import ONE, THREE, TWO, moodle

pytestmark = pytest.mark.slow


def due_date(term, lesson):
    with term.gradebook() as book:
        return book.find_assignment(lesson).duedate


def canvas_week(term, lesson, serial, **others):
    """Ann, Bob and Cat hand in the lesson, but for those who are given another file."""
    files = {name: others.get(name) or term.work(lesson) for name in ("ann", "bob", "cat")}
    return term.zip({f"{name}_{n}_{serial + n}_x.ipynb": data for n, (name, data) in enumerate(files.items(), 1)})


@pytest.mark.slow
@pytest.mark.parametrize("points", [0, 3], ids=["blank", "with answers"])
def test_last_weeks_lesson_in_this_weeks_zip_replaces_nothing(points, term):
    week_1 = canvas_week(term, ONE, 100)
    term.grade(week_1, due="2020-01-10")
    due, wrong = due_date(term, ONE), term.work(ONE, points)
    week_2 = canvas_week(term, TWO, 200, ann=wrong)
    said = term.grade(week_2, due="2020-01-17")
    for again in (None, week_1, week_2):
        if again:
            assert "No mark changed." in term.grade(again)
        assert term.scores(ONE)["ann_1"] == 7 and due_date(term, ONE) == due < due_date(term, TWO)
        assert term.rows(TWO)["ann_1"]["status"] == "wrong lesson"
    assert f"{ONE} from ann_1" in said and wrong in term.kept()

    option = said.partition("--use ")[2].split()[0]
    assert f"ann_1, {ONE}: 7 -> {points}" in term.grade(week_2, use=[term.out / option])
    term.grade(week_1)
    assert term.scores(ONE)["ann_1"] == points, "the choice is remembered"


@pytest.mark.slow
def test_in_a_class_of_two_the_lesson_that_is_new_is_the_downloads(term):
    term.grade(term.zip({"ann_1_1_x.ipynb": term.work(), "bob_2_2_x.ipynb": term.work()}))
    week_2 = term.zip({"ann_1_3_x.ipynb": term.work(ONE, 1), "bob_2_4_x.ipynb": term.work(TWO)})
    for _ in range(2):
        term.grade(week_2)
        assert (term.scores(ONE)["ann_1"], term.scores(TWO)["bob_2"]) == (7, 3)
    term.grade(week_2, wanted=[ONE])
    assert term.scores(ONE)["ann_1"] == 1, "--lesson asks for it"


def test_a_missed_lesson_cannot_be_slipped_into_a_later_week(term):
    term.grade(term.zip({"bob_2_1_x.ipynb": term.work()}))
    files = {"ann_1_2_a.ipynb": term.work(), "ann_1_3_b.ipynb": term.work(TWO), "bob_2_4_x.ipynb": term.work(TWO)}
    term.grade(term.zip(files))
    assert term.rows()["ann_1"]["status"] == "missing; copy in another lesson's download not counted"


def test_a_wrong_lesson_or_an_unreadable_file_makes_no_rows_for_that_lesson(term):
    files = {f"{name}/x.ipynb": term.work() for name in ("ann", "bob", "cat")}
    files |= {f"dan/{THREE}.ipynb": b'{"cells": [', f"ann/{THREE}.ipynb": term.work(THREE, 0)}
    term.grade(term.folder(files))
    assert term.rows()["dan"]["status"] == "unreadable" and not term.rows(THREE)
    term.grade(canvas_week(term, TWO, 200, ann=term.work(THREE)))
    assert not term.rows(THREE)


def test_a_stray_pdf_does_not_make_another_lesson_unreadable(term):
    files = {"ann/a.ipynb": term.work(), "ann/notes.pdf": b"%PDF", "cat/notes.pdf": b"%PDF"}
    term.grade(term.folder(files | {"bob/a.ipynb": term.work(), "bob/b.ipynb": term.work(TWO)}), wanted=[ONE, TWO])
    assert [row["status"] for row in term.rows(TWO).values()][::2] == ["missing", "unreadable"]


def test_a_folder_that_grows_each_week_keeps_each_due_date(term):
    folder = term.folder({f"{name}/a.ipynb": term.work() for name in ("ann", "bob", "cat")}, "class")
    term.grade(folder, due="2020-01-10")
    due = due_date(term, ONE)
    term.folder({f"{name}/b.ipynb": term.work(TWO) for name in ("ann", "bob")}, "class")
    assert f"{ONE} stays due" in term.grade(folder, due="2020-01-17")
    assert due_date(term, ONE) == due < due_date(term, TWO) and term.rows(TWO)["cat"]["status"] == "missing"


def test_a_due_date_moves_with_its_own_download_and_not_with_a_straggler(term):
    week = canvas_week(term, ONE, 100)
    term.grade(week, due="2020-01-10")
    assert "has moved" in term.grade(week, due="2020-01-11")
    due = due_date(term, ONE)
    term.grade(term.zip({"ann_LATE_1_300_x.ipynb": term.work()}), due="2020-01-17")
    assert due_date(term, ONE) == due


def test_canvas_says_who_is_late_whatever_the_file_times(term):
    week = term.zip({"ann_1_1_x.ipynb": term.work(), "bob_LATE_2_2_x.ipynb": term.work()}, day=20)
    assert "--file-times" not in term.grade(week, due="2020-01-10")
    term.grade(week, file_times=True)
    assert [(row["late"], row["hours_late"]) for row in term.rows().values()] == [("", ""), ("yes", "")]


def test_file_times_are_kept_until_they_are_taken_back(term):
    week = term.zip({moodle("Ann Ash", 1): term.work()}, day=12)
    assert "--file-times" in term.grade(week, due="2020-01-10 00:00")
    for options, hours in [({"file_times": True}, "48"), ({}, "48"), ({"forget": True}, "")]:
        term.grade(week, **options)
        assert term.rows()["Ann Ash"]["hours_late"] == hours


@pytest.mark.slow
def test_every_version_is_kept_and_every_change_is_listed_with_its_cause(term, monkeypatch):
    versions = [term.work(ONE, 3), term.work(ONE, 7), b'{"cells": [']
    assert "first 1 marks" in term.grade(term.zip({"ann_1_1_x.ipynb": versions[0]}))
    late = term.zip({"ann_1_2_y.ipynb": versions[1], "ann_1_3_z.ipynb": versions[2], "bob_2_4_x.ipynb": term.work()})
    last_lines = term.grade(late).splitlines()[-2:]
    assert last_lines[0].startswith(
        f"- ann_1, {ONE}: 3 -> 7, because the upload y.ipynb from ann_1 was graded in place"
    )
    assert last_lines[1].startswith(f"- bob_2, {ONE}: no mark -> 7")
    assert term.kept() >= set(versions)

    term.mark_by_hand("bob_2", "total", 0.5)
    assert term.grade(late).endswith("7 -> 5.5, because a mark was changed by hand.")
    score = running.score
    monkeypatch.setattr(running, "score", lambda lesson, cells, *rest: score(lesson, [], *rest))
    monkeypatch.setenv("DECODELAB_SEED", "another")
    assert term.grade(late).count("because the lesson's checks, its points or the seed changed") == 2
    with (term.out / "changes.csv").open(encoding="utf-8-sig") as file:
        assert [row["after"] for row in csv.DictReader(file)] == ["3", "7", "7", "5.5", "0", "0.5"]


def test_the_changes_of_a_killed_run_are_listed_by_the_next(term, monkeypatch):
    term.grade(term.zip({"ann_1_1_x.ipynb": term.work(ONE, 3)}))
    late = term.zip({"ann_1_2_x.ipynb": term.work()})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(changes, "find_changes", lambda *_: 1 / 0)
        term.grade(late)
    said = term.grade(late)
    assert "0 run now" in said and "3 -> 7" in said


def test_an_earlier_download_never_undoes_a_later_one(term):
    first, second = (term.zip({moodle("Ann Ash", 1): term.work(ONE, points)}) for points in (1, 2))
    term.grade(second)
    assert "is older than" in term.grade(first)
    term.grade(term.folder({"Ann Ash/x.ipynb": term.work(ONE, 4)}))
    for download in (first, second):
        term.grade(download)
        assert term.scores() == {"Ann Ash": 4}


def test_a_student_may_go_back_to_an_earlier_version(term):
    one, two = term.work(ONE, 1), term.work(ONE, 2)
    downloads = [term.zip({moodle("Ann Ash", 1): data}) for data in (one, two, one)]
    for download, points in zip([*downloads, *downloads], [1, 2, 1, 1, 1, 1], strict=True):
        term.grade(download)
        assert term.scores() == {"Ann Ash": points}


def test_a_file_replaced_in_its_folder_counts_even_with_an_older_time(term):
    term.grade(term.folder({"ann/x.ipynb": term.work(ONE, 1)}, "class"))
    folder = term.folder({"ann/x.ipynb": term.work(ONE, 2)}, "class")
    os.utime(folder / "ann/x.ipynb", (1e9, 1e9))
    term.grade(folder)
    assert term.scores() == {"ann": 2}


def test_of_two_files_in_one_upload_the_same_one_counts_in_every_download(term):
    files = {moodle("Ann Ash", 1, "a.ipynb"): term.work(ONE, 1), moodle("Ann Ash", 1, "b.ipynb"): term.work(ONE, 2)}
    term.grade(term.zip(files))
    assert term.grade(term.zip(files)).endswith("No mark changed.")
    term.grade(term.folder({"bob/new.ipynb": term.work(ONE, 4)}, "class"))
    folder = term.folder({"bob/draft.ipynb": term.work(ONE, 1)}, "class")
    os.utime(folder / "bob/draft.ipynb", (1e9, 1e9))
    assert term.grade(folder).endswith("No mark changed.")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["gradebook.db", f"autograded/ann_1/{ONE}/{ONE}.ipynb"])
def test_what_was_deleted_is_made_again_from_the_kept_uploads(lost, term):
    term.grade(canvas_week(term, ONE, 100))
    week_2 = canvas_week(term, TWO, 200)
    term.grade(week_2)
    (term.out / lost).unlink()
    assert term.grade(week_2, wanted=[TWO]).endswith("No mark changed.") and (term.out / lost).exists()


def test_a_file_edited_in_submitted_is_not_lost(term):
    week = term.zip({"ann_1_1_x.ipynb": term.work(ONE, 1), "bob_2_2_x.ipynb": term.work()})
    term.grade(week)
    edited = term.work(ONE, 5)
    (term.out / "submitted/ann_1" / ONE / f"{ONE}.ipynb").write_bytes(edited)
    term.grade(week)
    assert edited in term.kept() and term.scores() == {"ann_1": 1, "bob_2": 7}


def test_the_exchange_says_which_lesson_a_file_is_for(term):
    def collect(student, assignment, data, day):
        stamp = f"2020-01-{day} 10:00:00.000000 UTC".encode()
        files = {f"{assignment}.ipynb": data, "timestamp.txt": stamp, "submission_secret.txt": b"secret"}
        term.folder(files, f"grades/submitted/{student}/{assignment}")

    collect("ann", ONE, term.work(), 10)
    term.grade(term.out / "submitted")
    term.grade(term.folder({"Roy, Bob/x.ipynb": term.work()}))
    collect("ann", TWO, term.work(ONE, 1), 17)
    collect("cat", TWO, term.work(TWO), 17)
    term.grade(term.out / "submitted")
    assert term.scores(ONE) == {"ann": 7, "cat": 0, "Roy, Bob": 7}
    assert [row["status"] for row in term.rows(TWO).values()] == ["wrong lesson", "graded", "missing"]
    for page in term.out.glob("feedback/*/*/*.html"):  # `nbgrader release_feedback` opens both.
        assert page.with_name("timestamp.txt").exists() and page.with_name("submission_secret.txt").exists()


def test_a_manual_mark_on_an_answer_that_has_changed_is_pointed_out(term):
    term.grade(term.zip({"ann_1_1_x.ipynb": term.work(ONE, 1)}))
    term.mark_by_hand("ann_1", "total", 1)
    term.mark_by_hand("ann_1", "double", 0.5)
    corrected = term.zip({"ann_1_2_x.ipynb": term.work()})
    for _ in range(2):
        said, row = term.grade(corrected), term.rows()["ann_1"]
        assert "Look again at total" in said and "give it 2 of 2" in said and "Look again at double" not in said
        assert row["score"] == "5.5" and "look again" in row["status"] and "Every check passed" not in row["reason"]
    page = BeautifulSoup((term.out / "feedback/ann_1" / ONE / f"{ONE}.html").read_bytes(), "html.parser")
    assert [row.find_all("td")[2].text for row in page.find_all("tr")[1:]] == [*["Marked by hand"] * 2, "Correct"]
    term.mark_by_hand("ann_1", "total", 1)
    assert "Look again" not in term.grade(corrected)


@pytest.mark.slow
def test_a_gradebook_is_stamped_as_nbgrader_would_even_one_that_was_left_unstamped(term, monkeypatch):
    week = term.zip({"ann_1_1_x.ipynb": term.work()})
    monkeypatch.setenv("PATH", "")
    term.grade(week)
    with sqlite3.connect(term.out / "gradebook.db") as database:
        database.execute("DROP TABLE alembic_version")
    term.grade(week)
    monkeypatch.setenv("PATH", cohort.SCRIPTS)
    with sqlite3.connect(term.out / "gradebook.db") as database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [(get_alembic_version(),)]


def test_use_refuses_a_file_that_was_not_kept(term):
    week = term.zip({"ann_1_1_x.ipynb": term.work()})
    with pytest.raises(UsageError, match="is no upload that has been kept"):
        term.grade(week, use=[week])
