"""`decodelab release`, and the student who installs what it makes."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from helpers.course.lessons import CHECKOUT, START_PAGE, lesson_names, notebook_path
from tests.grading.submissions import Work
from tests.grading.toy import LESSON, decodelab

pytestmark = pytest.mark.slow


def test_a_bundle_holds_the_chosen_lessons_and_nothing_private(tmp_path):
    decodelab(CHECKOUT, "release", "--out", tmp_path, "--lesson", "1,2")
    decodelab(CHECKOUT, "release", "--out", tmp_path, "--lesson", "2")
    assert [path.stem for path in tmp_path.rglob("*.ipynb")] == lesson_names()[1:2]
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"helpers", "notebooks"}
    lesson = lesson_names()[1]
    assert notebook_path(lesson, tmp_path / "notebooks").read_bytes() == notebook_path(lesson).read_bytes()


def test_a_student_installs_it_works_and_checks(checkout, tmp_path):
    bundle, site = tmp_path / "bundle", tmp_path / "site"
    decodelab(checkout, "release", "--out", bundle, "--lesson", LESSON, DECODELAB_SEED="")
    everything = b"".join(path.read_bytes() for path in bundle.rglob("*") if path.is_file())
    for private in ((checkout / ".private/seed").read_bytes().strip(), b"BEGIN SOLUTION", b"BEGIN HIDDEN"):
        assert private not in everything

    offline = ["--no-build-isolation", "--no-index"] if find_spec("hatchling") else []
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *offline, "-t", site, bundle], check=True
    )
    decodelab(site, "start", "--no-lab", cwd=tmp_path)
    assert f"({LESSON}/{LESSON}.ipynb) |  | 0 of 7 |" in (tmp_path / "my-course" / START_PAGE).read_text()
    notebook_path(LESSON, tmp_path / "my-course").write_bytes(bytes(Work(LESSON, checkout)))
    rows = json.loads(decodelab(site, "check", "my-course", "--json", cwd=tmp_path))
    assert [row["points"] for row in rows] == [1, 2, 4]
    for command in (["release"], ["grade", "my-course"]):
        assert "only a checkout has" in decodelab(site, *command, "--out", "new", cwd=tmp_path, expect=2)


def test_a_folder_with_other_files_is_refused(checkout, tmp_path):
    (tmp_path / "exam.txt").write_text("answers")
    assert "holds other files" in decodelab(checkout, "release", "--out", tmp_path, expect=2)
    assert [path.name for path in tmp_path.iterdir()] == ["exam.txt"]
