"""course.py: what it refuses, and which .venv it keeps. It installs a stand-in for the course, with no network."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import course
from helpers.course.lessons import CHECKOUT

LINUX = {
    **{"version": [3, 13, 0], "standard": True, "bits": 64, "ensurepip": True},
    **{"system": "Linux", "machine": "x86_64", "release": [2, 36]},
}
MAC = LINUX | {"system": "macOS", "machine": "arm64", "release": [14, 0]}
WINDOWS = LINUX | {"system": "Windows", "machine": "amd64", "release": []}
BASE_PYTHON = sys._base_executable
PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "decodelab"
version = "0"
optional-dependencies.test = []
[tool.hatch.build.targets.wheel]
packages = ["helpers"]
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses links and shell scripts")


@pytest.mark.parametrize(
    "facts",
    [
        *(LINUX | {"version": version} for version in ([3, 11, 0], [3, 14, 0], [3, 14, 2], [3, 15, 1])),
        LINUX | {"machine": "aarch64", "release": [2, 28]},
        MAC,
        MAC | {"release": [10, 16]},
        WINDOWS,
    ],
)
def test_a_supported_python_is_accepted(facts):
    assert course.refusal(facts) == ""


@pytest.mark.parametrize(
    ("facts", "cause", "cure"),
    [
        (LINUX | {"version": [3, 10, 13]}, "3.10.13", "python3.13 course.py"),
        (LINUX | {"version": [3, 14, 1]}, "3.14.1", "python3.13 course.py"),
        (LINUX | {"version": [3, 16, 0]}, "3.11 to 3.15", "python3.13 course.py"),
        (LINUX | {"standard": False}, "free-threaded", "python3.13 course.py"),
        (LINUX | {"ensurepip": False}, "ensurepip", "apt install python3.13-venv"),
        (LINUX | {"release": [2, 17]}, "glibc 2.17", "Colab"),
        (LINUX | {"release": []}, "no glibc", "Colab"),
        (LINUX | {"machine": "armv7l", "bits": 32}, "armv7l", "Colab"),
        (LINUX | {"system": "freebsd14"}, "freebsd14", "Colab"),
        (MAC | {"machine": "x86_64", "version": [3, 9, 6]}, "Intel processors", "Colab"),
        (MAC | {"machine": "rosetta"}, "Apple silicon", "python.org"),
        (MAC | {"release": [13, 7]}, "macOS 13.7", "Update macOS"),
        (WINDOWS | {"machine": "arm64"}, "x64 build", "not ARM64"),
        (WINDOWS | {"machine": "win32", "bits": 32}, "32-bit", "64-bit installer"),
    ],
)
def test_a_refusal_gives_the_cause_and_then_the_cure(facts, cause, cure):
    first, second = course.refusal(facts).splitlines()
    assert cause in first and cure in second


def test_paths_that_cannot_work_are_refused(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: "locked" not in path)
    monkeypatch.setattr(course, "allows_long_paths", lambda: False)
    longest = "C:\\".ljust(course.LONGEST_WINDOWS_ROOT, "a")
    assert course.path_problem(longest, WINDOWS) == course.path_problem("/é" * 100, LINUX) == ""
    assert course.path_problem(r"C:\José", WINDOWS) == ""
    assert r"C:\decodelab" in course.path_problem(longest + "a", WINDOWS)
    assert "outside ASCII" in course.path_problem(r"C:\José", WINDOWS | {"version": [3, 11, 9]})
    assert "':'" in course.path_problem("/week 1: loops", MAC)
    assert "can't write" in course.path_problem("/locked", LINUX)
    monkeypatch.setattr(course, "allows_long_paths", lambda: True)
    assert course.path_problem(longest + "a", WINDOWS) == ""


def test_the_script_has_no_syntax_that_an_old_python_lacks():
    tree = ast.parse((CHECKOUT / "course.py").read_text(), feature_version=(3, 4))
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) or getattr(node, "returns", None)]


class Folder:
    """course.py beside a project with no dependencies, whose commands print their arguments."""

    def __init__(self, root):
        self.root = root
        for package in ("helpers", "tests"):
            (root / package).mkdir(parents=True)
            (root / package / "__init__.py").touch()
            (root / package / "__main__.py").write_text(f"import sys; print({package!r}, *sys.argv[1:])")
        (root / "pyproject.toml").write_text(PROJECT)
        (root / "constraints.txt").write_text("# No pins.\n")
        shutil.copy(CHECKOUT / "course.py", root)

    @property
    def venv(self):
        return self.root / ".venv"

    def make_venv(self):
        """As a user makes one, with a file that stands for their own torch."""
        subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", self.venv], check=True)
        (self.venv / "own torch").touch()

    def run(self, *arguments, expect=0):
        # pip, and the build's hatchling, are borrowed from the tests' environment.
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": sysconfig.get_path("purelib")}
        command = [BASE_PYTHON, self.root / "course.py", *arguments]
        done = subprocess.run(command, cwd=self.root.parent, env=os.environ | offline, capture_output=True, text=True)
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip(), done.stderr


@pytest.fixture
def folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("c") / "my course")


@pytest.mark.slow
def test_a_users_venv_is_kept_and_the_test_tools_wait_for_test(folder):
    folder.make_venv()
    printed, said = folder.run()
    assert printed == "helpers start" and "Installing the course into" in said
    assert folder.run("check", "a b") == ("helpers check a b", "")
    printed, said = folder.run("test", "--quick")
    assert printed == "tests --quick" and "and its test tools" in said
    assert folder.run() == ("helpers start", "") and folder.run("test") == ("tests", "")
    assert (folder.venv / "own torch").exists()


@pytest.mark.slow
def test_only_test_needs_the_test_tools_and_a_moved_venv_is_made_again(folder):
    (folder.root / "pyproject.toml").write_text(PROJECT.replace("test = []", 'test = ["absent-test-tool"]'))
    assert folder.run()[0] == "helpers start"
    assert "absent-test-tool" in folder.run("test", expect=1)[1]
    folder.root = folder.root.rename(folder.root.with_name("moved"))
    printed, said = folder.run()
    assert printed == "helpers start" and "was moved" in said


def lose_python(venv):
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(venv / "uninstalled")


def replace_python(venv):
    settings = (venv / "pyvenv.cfg").read_text()
    (venv / "pyvenv.cfg").write_text(settings.replace(f"version = 3.{sys.version_info.minor}", "version = 3.9"))


def claim_to_be_broken(venv):
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "version.pth").write_text("import sys; sys.version_info = (3, 14, 1, 'final', 0)")


@pytest.fixture
def here(folder, monkeypatch):
    """The folder, with course.py's functions pointed at it."""
    for name, path in {"ROOT": folder.root, "VENV": folder.venv, "PYTHON": folder.venv / "bin/python"}.items():
        monkeypatch.setattr(course, name, str(path))
    monkeypatch.setattr(course, "run_step", lambda *command: subprocess.run(command, check=True))
    folder.make_venv()
    return folder


@posix_only
@pytest.mark.parametrize(
    ("damage", "reason"), [(lose_python, "is gone"), (replace_python, "3.9 made it"), (claim_to_be_broken, "3.14.1")]
)
def test_a_venv_that_cannot_work_is_made_again(here, capsys, damage, reason):
    damage(here.venv)
    assert course.working_venv()["version"] == list(sys.version_info[:3])
    assert reason in capsys.readouterr().err and not (here.venv / "own torch").exists()


@posix_only
def test_an_unsupported_python_uses_a_good_venv_and_never_deletes_a_bad_one(here, monkeypatch):
    monkeypatch.setattr(course, "describe", lambda: LINUX | {"version": [3, 9, 6]})
    assert course.working_venv()["version"] == list(sys.version_info[:3])
    lose_python(here.venv)
    with pytest.raises(SystemExit, match=r"3\.9\.6"):
        course.working_venv()
    assert (here.venv / "own torch").exists()


@posix_only
@pytest.mark.parametrize("kind", ["a link", "no venv"])
def test_what_is_not_a_venv_of_its_own_is_not_deleted(here, kind):
    lose_python(here.venv)
    if kind == "a link":
        here.venv.symlink_to(here.venv.rename(here.root / "shared"))
    else:
        (here.venv / "pyvenv.cfg").unlink()
    with pytest.raises(SystemExit, match="Move it away or delete it"):
        course.working_venv()
    assert (here.venv / "own torch").exists()


def test_an_incomplete_folder_is_explained(folder):
    shutil.rmtree(folder.root / "tests")
    assert "check my-course" in folder.run("test", expect=1)[1]
    (folder.root / "constraints.txt").unlink()
    assert "Unpack the whole folder" in folder.run(expect=1)[1]
    assert not folder.venv.exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows can't send Ctrl-C to one process")
def test_ctrl_c_does_not_kill_a_command_that_is_waited_for():
    child = "import os, signal, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(0.5); raise SystemExit(7)"
    parent = f"import course, sys; sys.exit(course.wait_for([sys.executable, '-c', {child!r}]))"
    assert subprocess.call([sys.executable, "-c", parent], cwd=CHECKOUT) == 7
