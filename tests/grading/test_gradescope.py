"""`decodelab release --gradescope`, and its zip run in Gradescope's layout. setup.sh is parsed here, but not run."""

import csv
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_markdown_cell, new_notebook

from helpers.course.grading.bundle import MARKER
from helpers.course.grading.gradescope import archive, results, submission
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import START_PAGE
from helpers.errors import UsageError
from tests.grading.submissions import Work
from tests.grading.toy import LESSON, OTHER, SEED, decodelab, drawn, public_inputs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Gradescope runs Linux")]

NOTEBOOK = f"{LESSON}.ipynb"
TIMEOUT = 3


def put(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(content))


class Container:
    """The folders of Gradescope's container. A copy of the course on PYTHONPATH stands in for setup.sh's install."""

    def __init__(self, zip_path, folder):
        self.root, self.installed = folder / "autograder", folder / "installed"
        self.results = self.root / "results" / "results.json"
        with zipfile.ZipFile(zip_path) as zipped:
            for entry in zipped.infolist():
                os.chmod(zipped.extract(entry, self.root / "source"), entry.external_attr >> 16)
        shutil.copy(self.root / "source" / "run_autograder", self.root)
        shutil.copytree(self.root / "source" / "course", self.installed)
        settings = json.loads((self.root / "source" / "settings.json").read_text())
        settings["limits"]["seconds"] = TIMEOUT
        (self.root / "source" / "settings.json").write_text(json.dumps(settings))

    def run(self, files, *arguments, **variables):
        put(self.root / "submission", files)
        environment = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "PYTHONPATH": str(self.installed),
            "DECODELAB_AUTOGRADER": str(self.root),
            "DECODELAB_PYTHON": sys.executable,
            "DECODELAB_USER": "",
        }
        command = [self.root / "run_autograder", *arguments]
        return subprocess.run(
            command, cwd=self.root, env=environment | variables, capture_output=True, text=True, timeout=600
        )

    def grade(self, files, **variables):
        finished = self.run(files, **variables)
        assert finished.returncode == 0, finished.stderr
        assert SEED not in self.results.read_text() + finished.stdout + finished.stderr
        report = json.loads(self.results.read_text())
        assert report["score"] == sum(test["score"] for test in report["tests"])
        assert [(test["name"], test["max_score"]) for test in report["tests"]] == [
            ("double", 1),
            ("total", 2),
            ("largest", 4),
        ]
        assert {part["output_format"] for part in (report, *report["tests"])} == {"text"}
        assert {test["visibility"] for test in report["tests"]} == {"visible"}
        return report


@pytest.fixture(scope="module")
def released(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    printed = decodelab(checkout, "release", "--out", folder / "handout", "--lesson", "90,91", "--gradescope")
    assert str(folder / "handout-gradescope") in printed and "never post" in printed
    return folder


@pytest.fixture
def container(released, tmp_path):
    return Container(released / "handout-gradescope" / f"{LESSON}.zip", tmp_path)


def test_the_zips_are_beside_the_handout_and_hold_the_scripts(released, container):
    assert sorted(path.relative_to(released).as_posix() for path in released.rglob("*.zip")) == [
        f"handout-gradescope/{lesson}.zip" for lesson in (LESSON, OTHER)
    ]
    for public in (released / "handout", container.installed):
        assert not any(SEED.encode() in path.read_bytes() for path in public.rglob("*") if path.is_file())
    for name in ("setup.sh", "run_autograder"):
        script = container.root / "source" / name
        assert script.stat().st_mode & 0o111 and script.read_bytes().startswith(b"#!/usr/bin/env bash\n")
        subprocess.run(["bash", "-n", script], check=True)


def test_the_zips_never_land_in_a_handout(tmp_path, monkeypatch):
    put(tmp_path / "handout", {MARKER: b""})
    monkeypatch.chdir(tmp_path / "handout")
    assert archive.folder_beside(Path(".")) == tmp_path / "handout-gradescope"
    (tmp_path / "new-gradescope").symlink_to(tmp_path / "new" / "zips")
    for out in (tmp_path / "handout" / "week2", tmp_path / "new"):
        with pytest.raises(UsageError, match="hold the private seed"):
            archive.folder_beside(out)


def test_the_marks_equal_those_of_grade(checkout, container, tmp_path):
    """`double` is right only if this very seed reaches it, and `largest` only on the public inputs."""
    work = Work(LESSON, checkout).first_do(
        "double", f"assert args[0] in {public_inputs('double') + drawn('double', SEED)}"
    )
    work.first_do("total", "while True: pass").first_do("largest", f"assert args[0] in {public_inputs('largest')}")
    work.first_do("double", "import sys; assert 'nbgrader' not in sys.modules")  # Importing it takes seconds.
    files = {"my-course/week 1/homework (1).ipynb": work, f"my-course/{OTHER}.ipynb": Work(OTHER, checkout)}

    report = container.grade(files)
    assert [test["score"] for test in report["tests"]] == [1, 0, 0]
    assert "loop that never ends" in report["tests"][1]["output"]
    assert "right on the public inputs" in report["tests"][2]["output"]
    assert report["output"] == "Graded my-course/week 1/homework (1).ipynb."

    put(tmp_path / "class" / "ann", files)
    options = ["--out", tmp_path / "grades", "--lesson", LESSON, "--timeout", TIMEOUT]
    decodelab(checkout, "grade", tmp_path / "class", *options)
    (row,) = csv.DictReader((tmp_path / "grades" / "grades.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (float(row["score"]), float(row["max_score"])) == (report["score"], 7)


def test_an_upload_without_the_notebook_scores_0_and_says_what_to_do(container):
    report = container.grade({os.fsdecode(b"<b>\xff.pdf"): b"%PDF-1.7"})
    assert report["score"] == 0
    assert f"Upload {NOTEBOOK}" in report["output"] and "<b>?.pdf: The file is not a notebook" in report["output"]


def test_a_broken_autograder_gives_no_score(checkout, container):
    """The lesson's set-up cell and checks load, but every answer dies, as when the container has too little memory."""
    with (container.installed / "helpers/course/checks/toy.py").open("a") as checks:
        checks.write("\nimport os\nfrom dataclasses import replace\n")
        checks.write("EXERCISES[0] = replace(EXERCISES[0], draw=lambda rng: os._exit(1))\n")
    put(container.results.parent, {"results.json": b'{"score": 7}'})
    finished = container.run({NOTEBOOK: Work(LESSON, checkout)})
    assert finished.returncode == 1 and not container.results.exists()
    assert "own solution loses points" in finished.stderr and "raise the memory" in finished.stderr


def test_a_missing_user_fails_the_self_test(container):
    finished = container.run({}, "--self-test", DECODELAB_USER="no-such-user")
    assert finished.returncode == 1 and "run setup.sh" in finished.stderr


def python_for(user):
    """An interpreter that `user` can run with this environment's packages. Ours may be in root's home."""
    for python in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
        probe = f"import os; os.listdir({sysconfig.get_path('purelib')!r})"
        try:
            subprocess.run([python, "-c", probe], user=user, cwd="/", check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    pytest.skip(f"{user} can't run this Python")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can change user")
def test_the_students_code_runs_as_another_user(checkout, released):
    python = python_for("nobody")
    with tempfile.TemporaryDirectory() as folder:  # Only root may enter pytest's own temporary folders.
        container = Container(released / "handout-gradescope" / f"{LESSON}.zip", Path(folder))
        container.results.parent.mkdir()
        subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
        source, results_folder = str(container.root / "source"), str(container.results.parent)
        work = Work(LESSON, checkout).add("import os", before="double")
        work.first_do("double", f"assert os.access({folder!r}, os.R_OK) and not os.access({source!r}, os.X_OK)")
        work.first_do("total", f"assert not os.access({results_folder!r}, os.W_OK)")
        work.first_do("largest", "assert os.getuid() and os.getgid() and 'HARNESS_URL' not in os.environ")
        report = container.grade(
            {NOTEBOOK: work},
            DECODELAB_USER="nobody",
            DECODELAB_PYTHON=python,
            PYTHONPATH=os.pathsep.join([str(container.installed), sysconfig.get_path("purelib")]),
            HARNESS_URL="private",
        )
    assert report["score"] == 7, report


def uploads(checkout):
    """Yield (the files, the one to grade or None, a part of the message)."""
    solved, other = Work(LESSON, checkout), Work(OTHER, checkout)
    partly, blank = Work(LESSON, checkout).unsolve("total"), Work(LESSON, checkout).unsolve(*solved.names)
    damaged, own = bytes(solved)[:-500], f"my-course/{LESSON}/{NOTEBOOK}"
    yield {"homework.ipynb": Work(LESSON, checkout).strip(ids=True)}, "homework.ipynb", "Graded homework.ipynb."
    yield {f"{NOTEBOOK}.txt": solved}, f"{NOTEBOOK}.txt", "Graded"
    yield {own: partly, f"notebooks/{LESSON}/{NOTEBOOK}": blank, f"my-course/{START_PAGE}": b"{}"}, own, "2 copies"
    yield {NOTEBOOK: solved, f"{LESSON}-Copy1.ipynb": partly}, NOTEBOOK, "upload it alone"
    yield {NOTEBOOK: solved, f"{LESSON} (2).ipynb": solved}, f"{LESSON} (2).ipynb", "2 copies"
    yield {NOTEBOOK: partly, ".ipynb_checkpoints/a.ipynb": solved, "__MACOSX/a.ipynb": solved}, NOTEBOOK, "Graded"
    yield {own: damaged, "blank.ipynb": blank}, "blank.ipynb", f"{own}: The file is truncated or damaged"
    yield {NOTEBOOK: other}, None, f"is lesson {OTHER}"
    yield {own: damaged, **{f"{number}.ipynb": other for number in range(20)}}, None, "truncated or damaged"
    yield {NOTEBOOK: b""}, None, "is empty"
    yield {"work.zip": b"PK"}, None, "unzip it"
    yield {}, None, "holds no files"


def test_the_notebook_is_found_among_what_students_upload(checkout, tmp_path):
    lessons = [Lesson.read(name, checkout / "notebooks") for name in (LESSON, OTHER)]
    for number, (files, wanted, message) in enumerate(uploads(checkout)):
        folder = tmp_path / str(number)
        put(folder, files)
        found = submission.find(folder, lessons[0], lessons)
        assert found.notebook == (wanted and folder / wanted) and message in found.message, list(files)
        assert wanted or f"Upload {NOTEBOOK}" in found.message


def test_a_link_is_not_followed(checkout, tmp_path):
    (tmp_path / NOTEBOOK).symlink_to(checkout / "solutions" / LESSON / NOTEBOOK)
    lesson = Lesson.read(LESSON, checkout / "notebooks")
    found = submission.find(tmp_path, lesson, [lesson])
    assert found.notebook is None and "is a link" in found.message


def test_questions_marked_by_hand_are_named_and_left_out_of_the_score(tmp_path):
    roles = {"grade_id": "why", "grade": True, "solution": True, "locked": False, "points": 2, "schema_version": 3}
    notebook = new_notebook(cells=[new_markdown_cell("YOUR ANSWER HERE", metadata={"nbgrader": roles})])
    results.write(tmp_path / "results.json", Lesson(LESSON, nbformat.writes(notebook)), [], "Graded.", "visible")
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["score"] == 0 and report["tests"] == []
    assert "Marked by hand, and not part of this score: why (out of 2)." in report["output"]
