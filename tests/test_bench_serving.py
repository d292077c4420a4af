"""That the serve section gives every contender the same work, and counts what was really made. No speed is asserted."""

import json
import sys

import gguf
import psutil
import pytest
import torch
from typer.testing import CliRunner

from helpers import UsageError
from helpers.bench import serving
from helpers.bench.gguf_files import write_gguf
from helpers.bench.prompts import queue
from helpers.bench.server_process import running
from helpers.bench.subject import Subject
from helpers.cli import app
from tests.support import save_tiny, tiny_lm


@pytest.mark.slow
def test_the_section_runs_with_no_peer_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    monkeypatch.setattr("shutil.which", lambda _: None)
    folder, children = str(save_tiny(tmp_path)), psutil.Process().children()
    options = ["--model", folder, "--device", "cpu", "--quick", "--repeats", "2", "--json"]
    options += ["--contender", "fast", "--contender", "llama.cpp F16"]
    result = CliRunner().invoke(app, ["bench", "--only", "serve", *options], catch_exceptions=False)
    assert "left out: llama-server is not on the PATH" in result.stderr
    assert psutil.Process().children() == children
    rows = {(row["contender"], row["quantity"]): row for row in json.loads(result.stdout)["sections"]["serve"]}
    _, limits = queue(tiny_lm().tokenizer, 4, Subject(folder, torch.device("cpu"), 2, tmp_path, 1 / 8).scaled)
    for name in ("fast", "fast, in generate"):
        assert rows[name, "tokens made"]["samples"] == [sum(limits)] * 2
        assert rows[name, "prompt tokens from a prefix cache"]["samples"] == [0, 0]
    assert list(rows["fast, in generate", "4 requests from 4 clients"]["ratios"]) == ["fast"]


def test_a_peer_is_reported_whole_at_its_faster_setting():
    turns = {("peer", "off"): [serving.Turn(10, 7, 1.0)], ("peer", "on"): [serving.Turn(20, 8, 2.0)]}
    figures = list(serving._figures(turns, "load"))
    assert [figure.median for figure in figures] == [20, 2.0, 8, 0] and figures[0].ops == "on"


def test_a_server_that_stops_is_quoted():
    with pytest.raises(UsageError, match="ended with:\nno model"), running([sys.executable, "-c", "print('no model')"]):
        pass


def test_the_peers_file_has_the_vocabulary(tmp_path):
    lm = tiny_lm()
    write_gguf(lm.as_transformers(), tmp_path / "peer.gguf", lm.tokenizer)
    tokens = gguf.GGUFReader(tmp_path / "peer.gguf").fields["tokenizer.ggml.tokens"].contents()
    assert {token: index for index, token in enumerate(tokens)} == lm.tokenizer.get_vocab()
