"""A lesson's first cell, with pip's commands recorded and not run. `python -m tests.colab` runs them for real."""

import subprocess
import sys
from importlib import util
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement

from helpers.course import hosted
from helpers.course.lessons import lesson_names
from helpers.course.notice import Notice
from helpers.course.publishing import learner_version

ADDRESS = "https://git.example.org/ada/course"
NEEDS = {
    "decodelab": ["torch>=2.11", "transformers>=5.17", "peft>=0.19", "ipywidgets>=8", "jupyterlab", "nbgrader"],
    "nbgrader": ["ipython>=8.10", "notebook>=7", "jupyterlab", "rapidfuzz"],
}
COLAB = {"torch": "2.11.0+cu128", "torchao": "0.10.0", "transformers": "5.15.0", "peft": "0.20.0"}
COLAB |= {"ipython": "7.34.0", "ipywidgets": "7.7.1", "notebook": "6.5.7"}


def run_cell(address, commands):
    """Run the cell, and add each of its magics to `commands`, with the variables filled in."""
    source = nbformat.reads(learner_version(lesson_names()[0], address), as_version=4).cells[1].source
    shell = SimpleNamespace(run_line_magic=lambda name, line: commands.append(f"{name} {line.format(**names)}"))
    names = {"get_ipython": lambda: shell}
    exec(TransformerManager().transform_cell(source), names)


def test_after_an_ordinary_install_the_cell_does_nothing(monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(hosted, "_pip_install", lambda *arguments: commands.append(arguments))
    run_cell(ADDRESS, commands)
    assert commands == [] and capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("address", "source", "cure"),
    [(ADDRESS, f"git+{ADDRESS}", "is public"), (None, "--no-index --find-links . decodelab", "Upload its wheel")],
)
def test_without_the_course_the_cell_installs_it_alone_and_explains_a_failure(monkeypatch, address, source, cure):
    commands, find_spec = [], util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda name, *rest: None if name == "helpers" else find_spec(name, *rest))
    with pytest.raises(RuntimeError, match=cure):
        run_cell(address, commands)
    assert commands == [f"pip install --quiet --no-deps {source}"]


@pytest.fixture
def service(monkeypatch):
    """Colab's packages, and a pip that installs version 99 of whatever it is asked for."""
    service = SimpleNamespace(versions=dict(COLAB), asked=[], pins="", status=0)

    def pip(command, **options):
        pins, *wanted = command[command.index("--constraint") + 1 :]
        service.pins = Path(pins).read_text()
        service.asked.append(wanted)
        if not service.status:
            service.versions |= {Requirement(one).name: "99" for one in wanted if one != "--no-deps"}
        return subprocess.CompletedProcess(command, service.status, "", "No route to host")

    monkeypatch.setattr(hosted, "subprocess", SimpleNamespace(run=pip))
    monkeypatch.setattr(hosted, "_version", service.versions.get)
    monkeypatch.setattr(hosted, "_versions", service.versions.copy)
    monkeypatch.setattr(hosted, "_requirements", lambda name: [*map(Requirement, NEEDS[name])])
    monkeypatch.setattr(hosted, "sys", SimpleNamespace(executable=sys.executable, modules={}))
    return service


def test_only_what_is_lacking_is_installed_and_only_once(service, capsys):
    hosted.install_what_is_lacking()
    hosted.install_what_is_lacking()
    assert service.asked == [["--no-deps", "nbgrader"], ["transformers>=5.17", "rapidfuzz", "peft>=0.22"]]
    assert {"torch==2.11.0+cu128", "ipython==7.34.0", "ipywidgets==7.7.1"} <= set(service.pins.split())
    assert "newer runtime" not in capsys.readouterr().out


def test_a_failed_install_is_explained_and_can_be_run_again(service):
    service.status = 1
    with pytest.raises(Notice, match=r"No route to host\n.*run this cell again"):
        hosted.install_what_is_lacking()
    service.status = 0
    hosted.install_what_is_lacking()
    assert service.versions["transformers"] == "99"


def test_a_replaced_package_that_was_imported_calls_for_a_restart(service):
    hosted.sys.modules.update(transformers=object(), torch=object())
    with pytest.raises(Notice, match=r"an older transformers\.\nRestart"):
        hosted.install_what_is_lacking()


def test_an_old_torch_is_kept_and_reported(service, capsys):
    service.versions["torch"] = "2.9.0"
    hosted.install_what_is_lacking()
    assert service.versions["torch"] == "2.9.0" and "has 2.9.0. Choose a newer runtime" in capsys.readouterr().out
