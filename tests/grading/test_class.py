"""`decodelab grade` on a class that holds every kind of submission, and then on later days."""

import csv
import shutil
import sys
import zipfile
from contextlib import suppress
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from bs4 import BeautifulSoup
from nbgrader.api import Gradebook

from helpers.course.lessons import CHECKOUT, lesson_names
from tests.grading import cohort
from tests.grading.submissions import Work, kinds
from tests.grading.toy import LESSON, OTHER, POINTS, SEED, decodelab, drawn, public_inputs, start
from tests.waiting import wait_until

pytestmark = pytest.mark.slow
KINDS = [student for student, *_ in kinds(lesson_names()[0], CHECKOUT)]
DIE_AT_ONCE = "else:\n    os._exit(1)"
SKIPS_FIRST = "def total(xs):\n    return sum(xs[1:])"


def student(name, work, lesson=LESSON):
    return name, {f"{lesson}.ipynb": bytes(work)}, [], ""


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def grades(out):
    return {(row["student"], row["lesson"]): row for row in cohort.read_grades(out)}


def page(path):
    return BeautifulSoup(path.read_bytes(), "html.parser")


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def graded(checkout, tmp_path_factory):
    root = tmp_path_factory.mktemp("class")
    known = public_inputs("total")
    memorised = f"def total(xs):\n    return sum(xs) if xs in {known} else sum(xs[1:])"
    spy = "import os; print(os.environ.get('DECODELAB_SEED'), os.environ.get('HF_TOKEN'), os.listdir())"
    telling = (
        f"seen = []\ndef total(xs):\n    seen.append(xs)\n    {spy}\n    assert xs in {known}, seen\n    return sum(xs)"
    )
    daemon = (
        "import os, time\nif not os.fork():\n    os.setsid()\n    if not os.fork():\n"
        f"        print(os.getpid(), file=open({str(root / 'pids')!r}, 'a'), flush=True)\n        time.sleep(600)\n"
        "    os._exit(0)\ntime.sleep(0.2)"
    )
    students = [
        *kinds(LESSON, checkout),
        *(student(f"skipper{n}", Work(LESSON, checkout).write("total", SKIPS_FIRST)) for n in range(2)),
        student("memoriser", Work(LESSON, checkout).write("total", memorised)),
        student("spy", Work(LESSON, checkout).write("total", telling).add(spy + "; print(seen)")),
        student("daemon", Work(LESSON, checkout).add(daemon)),
        student("daemon, then death", Work(LESSON, checkout).add(daemon.replace("time.sleep(0.2)", DIE_AT_ONCE))),
        student("flood", Work(LESSON, checkout).add("print('x' * 10**7)")),
    ]
    cohort.write_class(root / "in", students)
    (root / "roster.csv").write_bytes("Name;Group\r\nZoë Núñez;1\r\nRené Absent;2\r\n".encode("cp1252"))
    before = snapshot(root / "in")
    options = ["--out", root / "out", "--roster", root / "roster.csv", "--timeout", 3, "--memory", 200]
    decodelab(checkout, "grade", root / "in", *options, HF_TOKEN="a-made-up-token")
    assert snapshot(root / "in") == before
    rows = {row["student"]: row for row in cohort.read_grades(root / "out")}

    def file(step, name):
        return next((root / "out" / step / rows[name]["nbgrader_id"] / LESSON).glob(f"{LESSON}.*"))

    expected = {name: (lost, words) for name, _, lost, words in students}
    return SimpleNamespace(root=root, out=root / "out", rows=rows, expected=expected, file=file)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_submission_gets_its_marks_and_its_reason(kind, graded):
    lost, words = graded.expected[kind]
    row = graded.rows[f"'{kind}" if kind.startswith("=") else kind]  # The apostrophe keeps it text in a spreadsheet.
    assert (float(row["score"]), row["max_score"]) == (7 - sum(POINTS[name] for name in lost), "7")
    assert row["status"] and row["reason"] and words in row["status"] + row["reason"]


def test_the_roster_gives_the_missing_a_row(graded):
    assert graded.rows["René Absent"]["status"] == "missing"
    assert (graded.rows["Núñez, Zoë"]["status"], graded.rows["Núñez, Zoë"]["roster"]) == ("graded", "Zoë Núñez")
    assert graded.rows["solved"]["status"] == "graded; not on the roster"
    assert (graded.out / "grades.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_nbgraders_own_export_agrees_and_leaves_our_table_alone(graded):
    before = (graded.out / "grades.csv").read_bytes()
    cohort.nbgrader(graded.out, "export")
    assert (graded.out / "grades.csv").read_bytes() == before
    with (graded.out / "nbgrader-export.csv").open() as file:
        exported = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
    ours = {row["nbgrader_id"]: float(row["score"]) for row in graded.rows.values()}
    assert exported == ours


def test_feedback_names_the_mistake_with_a_public_counterexample(graded):
    text = page(graded.file("feedback", "skipper0")).get_text()
    assert "Mistake: first one skipped." in text and "9 1 5" in text and "hidden=True" not in text


def test_memorised_outputs_earn_nothing(graded):
    assert graded.rows["memoriser"]["score"] == "5"
    assert "right on the public inputs" in page(graded.file("feedback", "memoriser")).get_text()


def test_nothing_private_can_be_printed(graded):
    assert "None None ['profile_default']" in graded.file("autograded", "spy").read_text(), (
        "no seed, token or file but IPython's"
    )
    written = b"".join(data for data, _ in snapshot(graded.out).values())
    assert graded.rows["spy"]["score"] == "5"
    for secret in (SEED, "a-made-up-token", str(drawn("total", SEED)[0])):
        assert secret.encode() not in written


def test_the_report_counts_each_named_mistake(graded):
    mistakes, exercises, _ = page(graded.out / "report.html").find_all("table")
    (row,) = mistakes.find_all("tr")[1:]
    assert row.td.text == "Students: 3" and "first one skipped. You left out the first number." in row.text
    assert exercises.code.text == "total", "the hardest comes first"


def test_students_text_stays_text(graded):
    feedback = page(graded.file("feedback", "markup & co"))
    assert "<script>" in feedback.get_text()
    assert not feedback.find(["script", "img"]) and not page(graded.out / "report.html").find(["script", "img"])
    notebook = nbformat.read(graded.file("autograded", "markup & co"), as_version=4)
    nbformat.validate(notebook)
    assert [cell.source[:8] for cell in notebook.cells if cell.cell_type == "markdown"][1:] == ["```text\n"]


def test_output_is_limited(graded):
    assert graded.rows["flood"]["score"] == "7" and graded.file("autograded", "flood").stat().st_size < 50_000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt its orphaned descendants")
def test_nothing_outlives_a_submission(graded):
    pids = [int(line) for line in (graded.root / "pids").read_text().split()]
    assert pids and not any(map(is_alive, pids))


def test_later_runs_regrade_only_what_changed_and_keep_manual_marks(checkout, tmp_path):
    home, out = shutil.copytree(checkout, tmp_path / "checkout"), tmp_path / "out"
    wrong, other = Work(LESSON, home).write("total", SKIPS_FIRST), Work(OTHER, home)
    uploads = {
        "first.zip": {f"ann_1_101_{LESSON}.ipynb": wrong, "bob_2_102_a.ipynb": wrong, "bob_2_103_b.ipynb": other},
        "late.zip": {f"ann_LATE_1_200_{LESSON}-1.ipynb": Work(LESSON, home)},
    }
    for name, files in uploads.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for filename, work in files.items():
                archive.writestr(filename, bytes(work))

    def grade(name):
        return decodelab(home, "grade", tmp_path / name, "--out", out, DECODELAB_SEED="")

    assert "3 run now" in grade("first.zip")
    seed = (home / ".private/seed").read_text()
    with Gradebook(f"sqlite:///{out / 'gradebook.db'}") as book:
        book.find_grade("double-check", LESSON, LESSON, "ann_1").manual_score = 0.5
        book.find_comment("double", LESSON, LESSON, "ann_1").manual_comment = "Too <b>long</b>."
        book.db.commit()

    assert "1 run now" in grade("late.zip")
    assert "0 run now" in grade("first.zip")
    ann = grades(out)["ann_1", LESSON]
    assert (ann["score"], ann["late"], grades(out)["bob_2", LESSON]["score"]) == ("6.5", "yes", "5")
    assert "latest of 2 uploads" in ann["status"]
    assert page(out / "feedback/ann_1" / LESSON / f"{LESSON}.html").blockquote.text == "Too <b>long</b>."

    checks = home / "helpers/course/checks/other.py"
    checks.write_text(checks.read_text().replace("return min(xs)", "return -min(xs)"))
    assert "1 run now" in grade("late.zip")
    assert grades(out)["bob_2", OTHER]["score"] == "0" and grades(out)["ann_1", LESSON] == ann
    assert (home / ".private/seed").read_text() == seed


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_killed_run_leaves_nothing_running_and_resumes(checkout, tmp_path):
    note = tmp_path / "pid"
    stuck = f"import os\nif not os.path.exists({str(note)!r}):\n    open({str(note)!r}, 'w').write(str(os.getpid()))\n"
    work = Work(LESSON, checkout).add(stuck + "    while True: pass")
    cohort.write_class(tmp_path / "in", [student("a", Work(LESSON, checkout)), student("b", work)])
    arguments = ("grade", tmp_path / "in", "--out", tmp_path / "out", "--jobs", 1, "--timeout", 600)
    with start(checkout, *arguments, TMPDIR=str(tmp_path)) as process:
        try:
            record = tmp_path / "out/records" / LESSON / "a.json"
            wait_until(lambda: note.exists() and note.read_text() and record.exists(), seconds=120)
            assert "Another `decodelab grade`" in decodelab(checkout, *arguments, expect=2)
        finally:
            process.kill()
    wait_until(lambda: not is_alive(int(note.read_text())), seconds=20)
    assert "2 graded; 1 run now" in decodelab(checkout, *arguments)
    assert [row["score"] for row in cohort.read_grades(tmp_path / "out")] == ["7", "7"]
