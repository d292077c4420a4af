"""Whatever one client does, the others get their replies, and nothing is left behind."""

import gc
import json
import logging
import socket
import threading

import openai
import pytest

from helpers.completion import Reply
from helpers.serve.dispatcher import MAX_COMPILING
from helpers.text import grammar
from helpers.text_engine import TextEngine
from tests.serve.support import ENDLESS, Gate, read_all, served
from tests.support import tiny_fast_lm
from tests.waiting import wait_until

SECRET = "my private words"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks_within_a_step(stream):
    lm = tiny_fast_lm()
    gate = Gate(lm)
    with served(lm) as server:
        with server.start(ENDLESS | {"stream": stream, "n": 2}):
            gate.wait_at(3)
            assert server.metric("kv_blocks_in_use") == server.metric("requests_running") == 2
        server.wait_for("replies_total", 2, finish_reason="abort")
        gate.open()
        server.wait_for("kv_blocks_in_use", 0)
        assert len(gate.widths) == 3 and lm.backend.store.allocator.num_in_use == 0


def test_a_client_that_hangs_up_in_the_queue_is_never_run():
    lm = tiny_fast_lm()
    gate = Gate(lm)
    with served(lm, batch_size=1) as server:
        running = server.start(ENDLESS | {"max_tokens": 5})
        gate.wait_at(1)
        with server.start(ENDLESS | {"stream": True}) as waiting:
            assert waiting.recv(12) == b"HTTP/1.1 200"
            gate.wait_at(2)
            assert server.metric("requests_waiting") == 1
        server.wait_for("replies_total", 1, finish_reason="abort")
        gate.open()
        assert b'"completion_tokens": 5' in read_all(running) and len(gate.widths) == 5


def test_a_stream_sends_no_chunk_before_its_first_token():
    lm = tiny_fast_lm()
    gate = Gate(lm)
    with served(lm) as server:
        stream = server.chat([{"role": "user", "content": "Hi"}], max_tokens=1, stream=True)
        gate.wait_at(1)
        connection = stream.response.extensions["network_stream"]
        assert not connection.get_extra_info("is_readable")
        gate.open()
        assert next(stream).choices[0].delta.role == "assistant"


def test_a_client_that_stops_reading_holds_nobody_up(lm, monkeypatch):
    create_server = socket.create_server

    def with_small_buffers(*address, **options):  # So that a short reply is enough to fill them.
        listener = create_server(*address, **options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        return listener

    monkeypatch.setattr(socket, "create_server", with_small_buffers)
    with served(lm, batch_size=8, max_queue=0) as server:
        stalled = server.start(ENDLESS | {"stream": True, "n": 8, "logprobs": 20})
        server.wait_for("replies_total", 8, finish_reason="length")
        assert server.metric("kv_blocks_in_use") == 0
        assert len(server.complete("Hi", n=8, max_tokens=2).choices) == 8
        received = read_all(stalled)
        assert len(received) > 300_000 and received.count(b"data: {") == 800 and b"[DONE]" in received


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_in_the_engine_fails_alone_and_is_logged_without_its_prompt(stream, caplog):
    caplog.set_level(logging.DEBUG, "helpers")
    caplog.set_level(logging.DEBUG, "uvicorn")
    lm = tiny_fast_lm()
    [solo] = lm.generate(["Once"], 20, ignore_eos=True)
    forward, poison = lm.backend.forward, lm.tokenizer.encode(SECRET)

    def failing(cache, feeds, **options):
        if poison in feeds.values():
            raise RuntimeError(SECRET)
        return forward(cache, feeds, **options)

    lm.backend.forward = failing
    gate = Gate(lm)
    with served(lm) as server:
        good = server.start(ENDLESS | {"max_tokens": 20, "temperature": 0})
        gate.wait_at(2)
        bad = server.start({"prompt": SECRET, "stream": stream})
        wait_until(lambda: gate.wait_at(len(gate.widths) + 1) or gate.widths[-1] == 2)
        gate.open()
        failure = read_all(bad)
        assert b'"server_error"' in failure and failure.startswith(b"HTTP/1.1 200" if stream else b"HTTP/1.1 500")
        assert json.dumps(solo.text).encode() in read_all(good)
        assert server.post({"prompt": SECRET, "temperature": SECRET}).status_code == 400
    assert "RuntimeError" in caplog.text and SECRET not in caplog.text


def test_schemas_that_are_slow_to_compile_hold_up_no_plain_request(server, monkeypatch):
    compiling, may_end = [], threading.Event()
    monkeypatch.setattr(grammar, "is_affordable", lambda source: compiling.append(source) or not may_end.wait(60))
    slow = [server.start({"prompt": "Hi", "regex": "a+"}) for _ in range(40)]  # More than there are worker threads.
    wait_until(lambda: len(compiling) >= MAX_COMPILING)
    assert server.complete("Hi", max_tokens=1).choices and len(compiling) == MAX_COMPILING
    may_end.set()
    assert all(read_all(client).startswith(b"HTTP/1.1 400") for client in slow)


def test_a_fault_in_the_step_itself_leaves_no_client_waiting(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TextEngine, "step", lambda self: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.complete("Hi")
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(server.complete("Hi", stream=True))
    assert server.complete("Hi", max_tokens=1).choices


def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_error(lm, caplog):
    with served(lm) as server:
        server.start(ENDLESS, length=1000).close()
        server.wait_for("refusals_total", 1, status="400")
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.slow
def test_replies_are_not_kept(server):
    def count_replies():
        gc.collect()
        return sum(type(each) is Reply for each in gc.get_objects())

    before = count_replies()
    for _ in range(10):
        server.complete("Hi", n=2, max_tokens=2)
        with server.start(ENDLESS | {"stream": True, "n": 2}) as client:
            client.recv(1)
    wait_until(lambda: count_replies() <= before + 4, seconds=30)  # A thread's last local variables may hold a few.


def test_the_end_of_the_block_hangs_up_and_frees_every_block():
    lm = tiny_fast_lm()
    with served(lm) as server:
        client = server.start(ENDLESS | {"stream": True, "n": 64, "logprobs": 20})
        wait_until(lambda: server.metric("kv_blocks_in_use"))
    client.close()
    assert lm.backend.store.allocator.num_in_use == 0


def test_the_metrics_count_tokens_and_time_each_reply(lm):
    with served(lm) as server:
        usage = server.complete(list(range(200, 220)), n=2, max_tokens=3, extra_body={"ignore_eos": True}).usage
        assert server.metric("generated_tokens_total") == usage.completion_tokens == 6
        assert (server.metric("prompt_tokens_total"), server.metric("cached_tokens_total")) == (40, 16)
        for name in ("time_to_first_token", "time_per_output_token"):
            assert server.metric(f"{name}_seconds_count") == 2 and server.metric(f"{name}_seconds_sum") > 0
