"""The commands in the README and the instructor's guide, as written, in a new clone and a shell with no venv active."""

import csv
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT, lesson_names, notebook_path
from tests.grading import cohort
from tests.grading.submissions import Work
from tests.waiting import wait_for_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="the docs are for a POSIX shell")]
FIRST, SECOND, THIRD = lesson_names()[:3]
GRADEBOOK = """\
Student,ID,SIS Login ID,Section,01 The generation loop (1),02 Batching with padding (2),03 Chat templates (3)
    Points Possible,,,,20.00,20.00,20.00
"Evans, Eve",1005,eevans,A,,,
"Wang, Wei",1006,wwang1,A,,,
"Wang, Wei",1007,wwang2,A,,,
"""


def blocks(page):
    """Each heading, with the shell block under it."""
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    found = re.findall(r"^#+ ([^\n]*)\n(?:(?!^#).)*?^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return dict(found)


README, GUIDE = blocks("README.md"), blocks("docs/instructors.md")
EXCHANGE = "JupyterHub and nbgrader's exchange"


class Shell:
    def __init__(self, home):
        self.home, self.clone = home, home / "decodelab"
        (home / "bin").mkdir()
        (home / "bin/python").symlink_to(Path(sys.executable).resolve())  # The interpreter outside any venv.
        folders = [folder for folder in os.environ["PATH"].split(os.pathsep) if folder != cohort.SCRIPTS]
        inherited = {name: value for name, value in os.environ.items() if name.startswith(("OMP_", "LD_", "LANG"))}
        self.environment = inherited | {
            "HOME": str(home),
            "PATH": os.pathsep.join([str(home / "bin"), *folders]),
            "BROWSER": "true",
            "JUPYTER_PORT": "0",  # Any free port, since other programs on the machine may use Jupyter's usual one.
            "JUPYTER_TOKEN": "test",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "isolation: no".
        }

    def make_clone(self):
        """Its venv borrows this one's packages, so that `course.py` has only the course itself to install."""
        shutil.copytree(CHECKOUT, self.clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "my-course"))
        venv.create(self.clone / ".venv", symlinks=True)
        (packages,) = self.clone.glob(".venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for shared in ("etc", "share"):  # JupyterLab's pages and extensions.
            (self.clone / ".venv" / shared).symlink_to(Path(sys.prefix, shared))

    def run(self, commands, cwd=None, **variables):
        options = {"cwd": cwd or self.clone, "env": self.environment | variables, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-e", "-c", commands], timeout=900, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, command, page):
        """Start a command that opens JupyterLab, and return one of its pages."""
        log = self.home / "lab.log"
        with log.open("w") as output:
            arguments = shlex.split(command, comments=True)
            server = subprocess.Popen(arguments, cwd=self.clone, env=self.environment, stdout=output, stderr=output)
        try:
            address = wait_for_server(server, log)
            with build_opener(ProxyHandler({})).open(f"{address}{page}?token=test", timeout=120) as response:
                return response.read().decode()
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait(60)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("home"))
    shell.make_clone()
    shell.run(GUIDE["Handing out"])
    return shell


def work(lesson, solved):
    """A notebook with its first exercises solved."""
    notebook = Work(lesson, CHECKOUT)
    return bytes(notebook.unsolve(*notebook.names[solved:]))


def points(lesson, solved):
    return str(sum(list(Lesson.read(lesson).points.values())[:solved]))


def test_every_block_of_commands_is_run_here_or_says_that_it_is_not():
    run_here = {"Handing out", "Each week", "Work that comes by email", "When the run asks who someone is"}
    assert GUIDE.keys() == {*run_here, "Manual marks", EXCHANGE, "Running students' code"}
    assert "Neither recipe is run by the tests" in (CHECKOUT / "docs/instructors.md").read_text(encoding="utf-8")
    (commands,) = README.values()
    assert [shlex.split(line, comments=True)[2:] for line in commands.splitlines()] == [[], ["test"]]  # CI is `test`.


def test_the_readmes_first_command_opens_the_lessons(shell):
    (commands,) = README.values()
    assert FIRST in shell.serve(commands.splitlines()[0], "/api/contents")


def test_three_weeks_of_a_class(shell):
    downloads, out = shell.home / "Downloads", shell.home / "grades"
    downloads.mkdir()
    (downloads / "gradebook.csv").write_text(GRADEBOOK)

    def import_marks():
        """Canvas takes upload.csv, and its next export has those marks."""
        shutil.copy(out / "upload.csv", downloads / "gradebook.csv")
        return [row[4:] for row in csv.reader((out / "upload.csv").read_text().splitlines()[2:])]

    def week(files):
        with zipfile.ZipFile(downloads / "submissions.zip", "w") as archive:
            for prefix, data in files.items():
                archive.writestr(f"{prefix}_homework.ipynb", data)
        shell.run(GUIDE["Each week"])
        with zipfile.ZipFile(out / "feedback.zip") as archive:
            assert [name[: len(prefix)] for name, prefix in zip(archive.namelist(), files, strict=True)] == [*files]
        return import_marks()

    assert (shell.home / "handout/notebooks" / THIRD).is_dir()
    one, two, three = points(FIRST, 5), points(SECOND, 1), points(THIRD, 1)
    assert week({"evanseve_1005_1": work(FIRST, 5)}) == [[one, "", ""], ["", "", ""], ["", "", ""]]
    copied = (out / "report.html").read_text().partition("match the published ones")[2].partition("</ul>")[0]
    assert "Evans, Eve" in copied and re.findall("<code>(.*?)<", copied) == ["keep_top_p"]
    marks = week({"evanseve_1005_2": work(FIRST, 0), "wangwei_LATE_1006_3": work(SECOND, 1)})
    assert marks == [[one, "", ""], ["", two, ""], ["", "", ""]]
    assert week({"evanseve_1005_4": work(THIRD, 1)})[0] == [one, "", three]

    late = {"Eve Evans": work(THIRD, 2), "Wei Wang": work(THIRD, 1)}
    cohort.write_class(shell.home / "late", [(name, {"mailed.ipynb": data}, [], "") for name, data in late.items()])
    said = shell.run(GUIDE["Work that comes by email"])
    assert f"{THIRD}: {three} -> {points(THIRD, 2)}" in said and "--who 'Wei Wang=wwang2'" in said
    assert [row[2] for row in import_marks()] == [points(THIRD, 2), "", ""]
    shell.run(GUIDE["When the run asks who someone is"])
    assert [row[2] for row in import_marks()] == [points(THIRD, 2), "", three]

    listed = shell.serve(GUIDE["Manual marks"], f"/formgrader/api/submitted_notebooks/{FIRST}/{FIRST}")
    assert listed.count('"last_name": "Wang"') == 2 and '"first_name": "Eve"' in listed


def test_a_round_trip_through_nbgraders_exchange(shell):
    """On a hub, nbgrader's commands are installed for everyone."""
    exchange, desk, course = (shell.home / name for name in ("exchange", "desk", "course"))
    for folder in (exchange, desk, shell.home / ".jupyter"):
        folder.mkdir(exist_ok=True)
    exchange.chmod(0o777)
    (shell.home / ".jupyter/nbgrader_config.py").write_text(f"c.Exchange.root = {str(exchange)!r}")
    for command in ("nbgrader", "alembic"):
        (shell.home / "bin" / command).symlink_to(Path(cohort.SCRIPTS, command))
    handing_out, grading = re.split(r"# Students fetch.*", GUIDE[EXCHANGE])

    shell.run(handing_out)
    shell.run(f"nbgrader fetch_assignment {FIRST} --course decodelab", cwd=desk)
    notebook_path(FIRST, desk).write_bytes(work(FIRST, 1))
    shell.run(f"nbgrader submit {FIRST} --course decodelab", cwd=desk)
    shell.run(grading, cwd=course)
    (row,) = cohort.read_grades(course)
    assert (row["score"], row["status"].partition(";")[0]) == (points(FIRST, 1), "graded") and row["late"]

    collected = {path: path.read_bytes() for path in course.glob("submitted/*/*/*")}
    (sent,) = exchange.glob("decodelab/inbound/*")
    assert {path.name: data for path, data in collected.items()} == {p.name: p.read_bytes() for p in sent.iterdir()}
    shell.run(f"nbgrader fetch_feedback {FIRST} --course decodelab", cwd=desk)
    assert "Not answered" in next(desk.glob(f"{FIRST}/feedback/*/{FIRST}.html")).read_text()
