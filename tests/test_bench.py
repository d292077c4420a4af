"""That the benchmarks run and add up. No speed is asserted."""

import json

import pytest
import torch
from typer.testing import CliRunner

from helpers import UsageError
from helpers.bench import report
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, in_turn
from helpers.cli import app


def test_trials_take_turns():
    clock = iter(range(9))
    assert in_turn({"a": lambda: next(clock), "b": lambda: next(clock)}, 2) == {"a": [0, 2], "b": [1, 3]}


def test_ratios_and_the_share_of_the_limit():
    figures = [
        Figure("transformers", "decode", "tok/s", [9, 10, 30], "transformers"),
        Figure("fast", "decode", "tok/s", [50], "transformers"),
        Figure("llama.cpp F16", "decode", "tok/s", [40], "transformers"),
        *(Figure(name, "weights", "MB", [250]) for name in ("transformers", "fast", "llama.cpp F16")),
        Figure("chat", "wait", "s", [0.5], "generate"),
        Figure("generate", "wait", "s", [6], "generate"),
    ]
    rows = {(row["contender"], row["quantity"]): row for row in report.compare(figures, bandwidth=25)}
    assert rows["fast", "decode"]["ratios"] == {"transformers": 5, "llama.cpp F16": 1.25}
    assert rows["fast", "decode"]["share_of_limit"] == 0.5
    assert rows["chat", "wait"]["ratios"] == {"generate": 12}


def test_an_unknown_section_is_refused_with_the_list():
    error = CliRunner().invoke(app, ["bench", "--only", "decodes"]).exception
    assert isinstance(error, UsageError) and "decode, batch" in str(error)


def test_the_clock_waits_for_the_gpu_under_test(tmp_path, monkeypatch):
    """torch synchronizes the current device, so a second GPU has to be made current before anything is timed."""
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(report.machine, "bandwidth", lambda *_: [len(current)])
    monkeypatch.setattr(report.machine, "describe", lambda _: {})
    monkeypatch.setattr(report.caching, "measure", lambda _: [])
    found = report.run(Subject("random:tiny", torch.device("cuda:1"), 1, tmp_path), ["cache"], [], None)
    assert current == [torch.device("cuda:1")] and found["sections"]["machine"][0]["samples"] == [1]


@pytest.mark.slow
def test_every_section_runs_offline_on_random_weights(tmp_path, capsys):
    options = ["--model", "random:tiny", "--repeats", "1", "--contender", "fast", "--contender", "package"]
    result = CliRunner().invoke(app, ["bench", *options, "--json", "--plot", str(tmp_path / "speed.png")])
    assert result.exit_code == 0, result.exception
    found = json.loads(result.stdout)
    assert list(found["sections"]) == ["machine", *report.SECTIONS]
    assert {row["contender"] for row in found["sections"]["decode"]} == {"transformers", "fast"}
    assert "left out: needs a real checkpoint" in result.stderr
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    report.show(found)
    assert "of the limit" in capsys.readouterr().out
