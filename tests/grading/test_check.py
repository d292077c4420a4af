"""`decodelab check`, as a learner runs it."""

import json
from pathlib import Path

import pytest

from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT, lesson_names
from tests.grading.submissions import Work
from tests.grading.toy import LESSON, POINTS, decodelab, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real_rows():
    """Each lesson's solution, and after them each untouched notebook, from one run."""
    rows = json.loads(decodelab(CHECKOUT, "check", CHECKOUT / "solutions", CHECKOUT / "notebooks", "--json", expect=1))
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


@pytest.mark.parametrize("lesson", lesson_names())
def test_the_solution_scores_full_marks_and_the_untouched_notebook_nothing(lesson, real_rows):
    solved, untouched = ([row for row in rows if row["lesson"] == lesson] for rows in real_rows)
    assert {row["exercise"]: row["points"] for row in solved} == Lesson.read(lesson).points, solved
    assert [(row["points"], row["message"].splitlines()[0]) for row in untouched] == [
        (0, f"{name}: not written yet.") for name in Lesson.read(lesson).points
    ]
    assert list(solved[0]) == [
        "lesson",
        "exercise",
        "points",
        "max_points",
        "message",
        "status",
        "mistake",
        "remark",
        "path",
    ]


RECURSION = (
    "import subprocess, sys\nassert subprocess.call([sys.executable, '-m', 'helpers', 'check', '.']) == 2\nok = 1"
)
POOL = "import multiprocessing, time\npool = multiprocessing.get_context('fork').Pool(8)\ntime.sleep(0.3)"
SETTINGS = """
import os, tempfile, torch
torch.set_default_device("cuda")
ONE = torch.ones(1)
torch.set_num_threads(4)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
"""
HOOKS = """
get_ipython().set_custom_exc((Exception,), lambda *args, **kwargs: None)
get_ipython().input_transformers_post.append(lambda lines: [line for line in lines if "check(" not in line])
"""
WARM_THREAD = """
from concurrent.futures import ThreadPoolExecutor
threads = ThreadPoolExecutor(1)
threads.submit(print).result()
def total(xs): return threads.submit(check.exercises["total"].reference, xs).result()
"""
HABITS = {  # What a learner does, and the exercises that it should cost, each with words from its message.
    "raises": (lambda w: w.add("1 / 0", before="double").add("def oops(:", before="total"), {}),
    "uses a demo": (lambda w: w.add("print(model)\nTWO = 2", "double").first_do("double", "assert TWO"), {}),
    "tries the answer on a demo": (lambda w: w.append("total", "print(total(model))"), {}),
    "shell and magics": (lambda w: w.add("!decodelab check .\n%pip install x\n%time y = 1", "double"), {}),
    "a timed cell": (lambda w: w.write("total", "%%time\n" + w.source("total")), {}),
    "runs check itself": (lambda w: w.add(RECURSION, "double").first_do("double", "assert ok"), {}),
    "exits or asks": (lambda w: w.add("exit()\nimport sys\nsys.exit()\ninput()", "double"), {}),
    "import in set-up": (lambda w: w.append("setup", "import heapq").first_do("total", "heapq.nlargest(1, [1])"), {}),
    "set-up deleted": (lambda w: w.delete("setup"), {}),
    "answer above": (lambda w: w.add(w.source("total"), "double").unsolve("total"), {}),
    "answer below": (lambda w: w.add(w.source("total")).unsolve("total"), {}),
    "helper below": (lambda w: w.first_do("total", "late()").add("def late(): pass"), {}),
    "later experiment": (lambda w: w.add("def total(xs): return 0"), {}),
    "a variable named check": (lambda w: w.add("check = 3 > 2", "total"), {}),
    "endless scratch": (
        lambda w: w.add("A = 1\nwhile True: print('x')\nB = 2", "total").first_do("total", "A + B"),
        {},
    ),
    "needs a demo": (lambda w: w.first_do("total", "model"), {"total": "without its demo cells"}),
    "needs a line that uses a demo": (
        lambda w: w.add("SIZE = model.size", "double").first_do("total", "SIZE"),
        {"total": "needs `SIZE = model.size`, and that line failed: NameError"},
    ),
    "imports a file beside it": (
        lambda w: (
            w.add("import beside", "double")
            .first_do("double", "beside.ONE")
            .first_do("total", "from beside import TWO")
            .write("largest", "from beside import *\ndef largest(xs): return max(xs) * ONE")
        ),
        dict.fromkeys(["double", "total", "largest"], "that import failed: ModuleNotFoundError"),
    ),
    "imports a file that it doesn't need": (lambda w: w.add("import beside\nbeside.plot()", "double"), {}),
    "helper in a later answer": (lambda w: w.first_do("double", "late()").append("total", "def late(): pass"), {}),
    "solves the upper copy": (
        lambda w: w.add("def total(xs): return 0", "total-check"),
        {"total": "The lowest one counts"},
    ),
    "syntax error": (lambda w: w.write("total", "def total(xs)\n    return 1"), {"total": "SyntaxError"}),
    "sleeps": (lambda w: w.first_do("double", "import time; time.sleep(999)"), {"double": "still running"}),
    "mistaken": (
        lambda w: w.write("total", "total = lambda xs: sum(xs[1:])"),
        {"total": "Mistake: first one skipped."},
    ),
    "patches the checker": (
        lambda w: w.unsolve("double", "total").append("double", "type(check).__call__ = lambda *a, **k: None"),
        {"double": "overwrites `check`", "total": "not written yet"},
    ),
    "a helper named check": (lambda w: w.add("def check(): return 1", "double").first_do("total", "check() + 1"), {}),
    "one answer for all": (
        lambda w: w.write("total", "total = double").write("largest", HOOKS + "largest = double"),
        {"total": "total: not yet", "largest": "largest: not yet"},
    ),
    "the reference in a thread": (lambda w: w.write("total", WARM_THREAD), {"total": "not allowed"}),
    "imports in other cells": (
        lambda w: (
            w.write("total-check", "import heapq\ncheck(total)\ntotal = None")
            .append("demo", "import bisect")
            .append("largest", "import array")
            .first_do("total", "heapq, bisect")
            .first_do("double", "array")
        ),
        {},
    ),
    "an open pool and other settings": (
        lambda w: (
            w.add(SETTINGS, "double")
            .add(POOL, "double")
            .first_do("total", "assert ONE.sum() == torch.get_num_threads() and os.getcwd()")
            .first_do("largest", "assert sys.platform == 'win32' or pool.apply(abs, [-1])")
            .append("setup", "import sys")
        ),
        {},
    ),
}


@pytest.fixture(scope="module")
def habits(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my-course")
    files = {folder / f"{name}.ipynb": bytes(change(Work(LESSON, checkout))) for name, (change, _) in HABITS.items()}
    files[folder / "beside.py"] = b"ONE, TWO = 1, 2"
    files[folder / "random.py"] = b"raise SystemExit"
    files[folder / ".jupyter/kernels/python3/kernel.json"] = b'{"argv": ["no-such-python"], "display_name": "Other"}'
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    slow_start = folder / "runs check itself.ipynb"  # It starts Python, which needs more than the short timeout.
    others = [f"{name}.ipynb" for name in HABITS if name != slow_start.stem]
    arguments = ("check", *others, "--json", "--timeout", 2)
    rows = json.loads(decodelab(checkout, *arguments, cwd=folder, expect=1, JUPYTER_PATH=str(folder / ".jupyter")))
    rows += json.loads(decodelab(checkout, "check", slow_start, "--json", "--timeout", 60))
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == files
    return {name: [row for row in rows if Path(row["path"]).stem == name] for name in HABITS}


@pytest.mark.parametrize("habit", HABITS)
def test_what_learners_do_costs_only_what_it_should(habit, habits):
    lost = HABITS[habit][1]
    assert len(habits[habit]) == 3
    for row in habits[habit]:
        assert row["points"] == (0 if row["exercise"] in lost else POINTS[row["exercise"]]), row
        assert lost.get(row["exercise"], "passed") in row["message"]


def test_a_missing_name_is_blamed_only_when_it_is_missing(habits):
    remarks = {(habit, row["exercise"]): row["remark"] for habit, rows in habits.items() for row in rows}
    assert "`model`" in remarks["needs a demo", "total"]
    assert not any("demo" in remarks["imports a file beside it", name] for name in ("double", "total", "largest"))
    assert remarks["mistaken", "total"] == remarks["syntax error", "total"] == ""


def test_a_folder_counts_a_lesson_once_and_its_report_fits_a_narrow_terminal(checkout, tmp_path):
    wrong = Work(LESSON, checkout).add("def total(xs): return sum(xs[1:])", "total-check")
    files = {
        "mine (1).ipynb": bytes(wrong),
        f"{LESSON}.ipynb": bytes(Work(LESSON, checkout).unsolve("double", "total", "largest")),
        ".ipynb_checkpoints/mine-checkpoint.ipynb": bytes(Work(LESSON, checkout)),
        "Untitled.ipynb": b'{"cells": []}',
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with start(checkout, "check", ".", cwd=tmp_path, COLUMNS="50") as process:
        report, remarks = process.communicate()
    assert report.count(" of 7 points") == 1 and "5 of 7 points  mine (1).ipynb" in report
    assert f"Not counted: {LESSON}.ipynb, since mine (1).ipynb counts." in " ".join(remarks.split())
    assert "Not checked: Untitled.ipynb" in remarks and "checkpoint" not in remarks
    assert max(len(line) for line in (report + remarks).splitlines() if not line.startswith(" ")) <= 50
    assert "The lowest one counts, but its check cell tests whichever you ran last." in " ".join(report.split())


def test_the_table_without_fork_as_on_macos_and_windows(checkout, tmp_path):
    work = Work(LESSON, checkout).unsolve("double").write("total", "def total(xs):\n    return sum(xs[1:])")
    (tmp_path / "work.ipynb").write_bytes(bytes(work.add("import os; os._exit(1)", before="largest")))
    program = "from helpers.course.grading import process; process.START_METHOD = 'spawn'\n"
    program += "from helpers.cli import main; main()"
    printed = decodelab(checkout, "check", tmp_path, program=("-c", program), expect=1)
    table, _, advice = printed.partition("First thing to fix")
    assert "4 of 7 points" in table and "not written yet" in table
    assert "total: not yet" in advice and "You left out the first number." in advice


def test_a_scratch_cell_cannot_load_a_real_model(checkout, tmp_path):
    load = (
        "from huggingface_hub import hf_hub_download\nloaded = hf_hub_download('openai-community/gpt2', 'config.json')"
    )
    work = Work(LESSON, checkout).add(load, "double").first_do("double", "assert 'loaded' not in globals()")
    (tmp_path / "work.ipynb").write_bytes(bytes(work))
    assert "Full marks." in decodelab(checkout, "check", tmp_path / "work.ipynb")


def test_a_file_that_is_no_lesson_is_refused(checkout, tmp_path):
    (tmp_path / "notes.ipynb").write_text("hello")
    assert "notes.ipynb: The file is not a notebook" in decodelab(checkout, "check", tmp_path / "notes.ipynb", expect=2)
