"""`decodelab serve` as a process: what it says, and how it stops."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import helpers
from helpers.cli import app
from helpers.serve import running
from tests.serve.support import ENDLESS, Clients, read_all
from tests.support import SMOL, save_tiny, user
from tests.waiting import wait_until

HELD = """
import pathlib, sys, time
from helpers.cli import main
from helpers.text_engine import TextEngine

def held_step(self, step=TextEngine.step, go=pathlib.Path(sys.argv.pop())):
    while not go.exists():
        time.sleep(0.01)
    return step(self)

TextEngine.step = held_step
main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def start(tmp_path):
    """Start a server whose engine takes no step until the file `go` exists."""
    processes = []

    def start(*flags):
        command = [sys.executable, "-c", HELD, "serve", "--port", "0", *flags, tmp_path / "go"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        processes.append(process)
        return process, Clients(process.stdout.readline().split()[-1])

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows can't send Ctrl-C to one process")
@pytest.mark.parametrize("twice", [False, True])
def test_ctrl_c_lets_replies_finish_and_a_second_stops_at_once(start, model, tmp_path, twice):
    process, server = start("--model", model)
    client = server.start(ENDLESS | {"stream": True})
    assert client.recv(12) == b"HTTP/1.1 200"
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in process.stderr.readline(), seconds=60)
    if twice:
        process.send_signal(signal.SIGINT)
    else:
        (tmp_path / "go").touch()
        assert b'"finish_reason": "length"' in read_all(client)
    assert process.wait(60) == (130 if twice else 0)
    assert process.stderr.read() == ""


@pytest.mark.slow
def test_the_real_model_answers_as_generate_does(start, tmp_path):
    (tmp_path / "go").touch()
    _, server = start("--model", SMOL, "--fast", "--temperature", "0")
    messages = [user("What is the capital of France?")]
    [choice] = server.openai.chat.completions.create(model=SMOL, messages=messages).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert choice.message.content == helpers.load(SMOL, fast=True).generate([messages])[0].text


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "secret"], False)],
)
def test_it_listens_on_loopback_and_warns_if_it_is_open_to_all(model, monkeypatch, flags, warns):
    hosts = []

    def bind_only(host, port):  # A socket that never listens lets nobody in.
        hosts.append(host)
        listener = socket.socket()
        listener.bind((host, 0))
        return listener

    monkeypatch.setattr(running, "listen", bind_only)
    monkeypatch.setattr(running.ForegroundServer, "run", lambda self, sockets: None)
    result = CliRunner().invoke(app, ["serve", "--model", model, *flags])
    assert result.exit_code == 0 and ("--api-key" in result.output) == warns
    assert hosts == ["0.0.0.0" if flags else "127.0.0.1"] and "secret" not in result.output


def test_the_flags_size_the_cache_and_the_batch(model, monkeypatch):
    seen = []
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    monkeypatch.setattr(running.ForegroundServer, "__init__", lambda self, *given: seen.extend(given))
    monkeypatch.setattr(running.ForegroundServer, "run", lambda self, sockets: None)
    flags = ["--cache-tokens", "640", "--prefix-tokens", "0", "--batch-size", "3", "--max-queue", "4"]
    CliRunner().invoke(app, ["serve", "--model", model, "--port", "0", "--fast", *flags], catch_exceptions=False)
    lm, settings, _ = seen
    assert (lm.backend.cache_tokens, lm.backend.prefix_tokens, settings.capacity) == (640, 0, 7)


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["serve", "--model", "/missing", "--port", str(taken.getsockname()[1])])
    assert "--port" in str(result.exception)
