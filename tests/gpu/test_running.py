"""The runner, on a CPU: that it goes on past any failure, and that a rehearsal needs only five packages."""

import os
import subprocess
import sys
import sysconfig
import time
import venv
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement

from tests.gpu import running
from tests.gpu.parts import ROOT, Part, run_part
from tests.gpu.report import REHEARSAL

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")

TROUBLE = """
import os, signal, subprocess, threading, pytest, torch

pytestmark = pytest.mark.gpu

def test_fails(record_property):
    record_property("figure", {"contender": "read", "quantity": "bandwidth", "unit": "GB/s", "samples": [123]})
    assert 6 * 7 == 41

def test_crashes():
    os.kill(os.getpid(), signal.SIGSEGV)

def test_hangs():
    child = subprocess.Popen(["sleep", "600"])
    open(__file__ + ".child", "w").write(str(child.pid))
    threading.Event().wait()

def test_breaks_the_device():
    def rand(*_, **__):
        raise RuntimeError("an illegal memory access")
    torch.rand = rand

def test_skips():
    pytest.skip("needs three GPUs")

def test_passes():
    torch.rand(1)
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    folder = tmp_path / "suite"
    folder.mkdir()
    (folder / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--rehearse', nargs='?')")
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    return folder


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@slow
def test_a_run_goes_on_past_every_kind_of_trouble(suite, tmp_path):
    (suite / "test_trouble.py").write_text(TROUBLE)
    (suite / "test_unreadable.py").write_text("import no_such_package")
    (suite / "last.py").write_text(
        "import pathlib, pytest\n@pytest.mark.gpu\ndef test_sees_the_report_so_far():\n"
        f"    assert 'last: not finished' in (text := pathlib.Path({str(tmp_path / 'report.md')!r}).read_text())\n"
        "    assert 'test_crashes' in text"
    )
    parts = [
        Part("trouble", ["-q", str(suite)], seconds=300, test_seconds=3),
        Part("bad command", ["--no-such-option", str(suite)], seconds=100, test_seconds=60),
        Part("last", ["-q", str(suite / "last.py")], seconds=100, test_seconds=60),
    ]
    assert running.run(parts, tmp_path, torch.device("cpu"), time.monotonic()) == 1
    report = (tmp_path / "report.md").read_text()
    expected = {
        "failed: `test_unreadable.py`": "no_such_package",
        "failed: `test_trouble.py::test_fails`": "assert 6 * 7 == 41",
        "crashed: `test_trouble.py::test_crashes`": "Segmentation fault",
        "timed out: `test_trouble.py::test_hangs`": "in test_hangs",
        "failed: `test_trouble.py::test_breaks_the_device`": "an illegal memory access",
        "crashed: `bad command: starting pytest`": "--no-such-option",
    }
    details = dict(block.split("\n", 1) for block in report.split("\n### ")[1:])
    assert list(details) == list(expected)
    assert all(text in details[heading] for heading, text in expected.items())
    assert "- skipped: `test_trouble.py::test_skips`: needs three GPUs" in report
    assert "- passed: `test_trouble.py::test_passes`" in report and "- last: 1 passed" in report
    assert f"123 GB/s ({REHEARSAL})" in report
    assert has_ended(int((suite / "test_trouble.py.child").read_text()))


@slow
def test_workers_share_the_tests_and_stop_when_the_time_is_up(suite, tmp_path, monkeypatch):
    """The clock jumps past the deadline once each of the two workers hangs in a test."""
    (suite / "test_hanging.py").write_text(
        "import pytest, threading\n@pytest.mark.parametrize('number', range(3))\ndef test_hangs(number):\n"
        "    open(f'{__file__}.{number}.started', 'x')\n    threading.Event().wait()"
    )
    monkeypatch.setattr(time, "monotonic", lambda: len(list(suite.glob("*.started"))))
    records = run_part(Part("hanging", [str(suite)], 0, test_seconds=200, workers=2), tmp_path / "a", deadline=2)
    assert [record.outcome for record in records] == ["timed out", "timed out", "not run"]
    [record] = run_part(Part("late", [str(suite)], 0, test_seconds=200), tmp_path / "b", deadline=2)
    assert record.is_failure and "no time" in record.details


def test_the_time_limits_add_up_to_under_ten_minutes():
    assert sum(part.seconds for part in running.plan()) <= 585


@slow
def test_with_no_gpu_the_command_says_so(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", "--out", tmp_path]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert result.returncode == 2 and "no CUDA GPU" in result.stderr and "--rehearse" in result.stderr


def python_with_only(names, folder):
    """Make a venv that links to these installed packages and to what they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        package = metadata.distribution(wanted.name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / entry).is_symlink():
                (site / entry).symlink_to(package.locate_file(entry))
        for needed in map(Requirement, package.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ["", *wanted.extras]):
                waiting.append(needed)
    return folder / "bin" / "python"


@slow
def test_a_rehearsal_passes_with_only_five_packages(tmp_path):
    python = python_with_only(["torch", "triton", "transformers", "peft", "pytest"], tmp_path / "venv")
    assert subprocess.run([python, "-c", "import hypothesis"], capture_output=True).returncode
    command = [python, "-m", "tests.gpu", "--out", tmp_path, "--rehearse", "--patience", "3"]
    command += ["--tests", "not (gemma3 or w4_g32 or w8_g32)"]  # These slow cases only repeat others with new data.
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, report + result.stderr
    assert report.startswith(f"# {REHEARSAL}") and "not measured" not in report
    assert all(REHEARSAL in line for line in report.splitlines() if " tok/s" in line or " µs" in line)
    for text in ("- passed: `tests/quant/", "on TritonOps", "on TorchOps", "profile of one step: NF4", "cuBLAS"):
        assert text in report
