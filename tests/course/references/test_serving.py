"""Lesson 19's references against the library, numpy and the openai client, and its engine, simulation and server."""

import random
import threading
from itertools import pairwise

import numpy as np
import openai
import pytest
from openai._streaming import SSEDecoder

from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.backends.fast.prefix_cache import PrefixCachingAllocator, hash_block
from helpers.course.checks.serving import reference
from helpers.course.serving import simulation
from helpers.course.serving.engine import Engine, Request
from helpers.course.serving.real_model import RealModel
from helpers.course.serving.server import chat_chunks, small_server, wait_until_idle
from helpers.course.serving.visitors import HEAD_START, watch_streams
from helpers.course.tiny import chatml_tokenizer, tiny_model
from helpers.decoding import request as library
from helpers.decoding.scheduler import Scheduler
from helpers.loader import load
from tests.support import solo_generate, user

SETTINGS = {"token_budget": 64, "cache_blocks": 128}


def test_the_budget_is_shared_as_the_librarys_scheduler_shares_it():
    rng = random.Random(0)
    for _ in range(200):
        uncached = [rng.choice([1, rng.randint(1, 30)]) for _ in range(rng.randint(1, 6))]
        budget = len(uncached) + rng.randint(0, 40)
        scheduler = Scheduler(None, 8, budget, BLOCK_SIZE)
        scheduler.running = [library.Request([0] * count, 1) for count in uncached]
        assert reference.share_budget(uncached, budget) == list(scheduler.share_budget().values())


def reused_by_the_library(allocator, tokens, capacity):
    """Run one prompt through the allocator, with blocks of 2, and count the blocks that it found."""
    table, parent, found = [], b"", 0
    for start in range(0, len(tokens) - 1, 2):
        parent = hash_block(parent, tokens[start : start + 2])
        if parent in allocator.block_by_hash:
            table.append(allocator.block_by_hash[parent])
            allocator.share(table[-1])
            found += 1
        else:
            table.append(allocator.allocate())
            allocator.register(table[-1], parent)
    for block in reversed(table):
        allocator.release(block)
    allocator.evict_down_to(capacity)
    return found


@pytest.mark.parametrize("capacity", [0, 3, 10, 40])
def test_the_prefix_cache_finds_what_the_librarys_allocator_finds(capacity):
    rng, cache, allocator = random.Random(0), reference.PrefixCache(capacity), PrefixCachingAllocator(99)
    ours, theirs = [], []
    for _ in range(300):
        tokens = rng.choices([1, 2], weights=[3, 1], k=rng.randint(1, 11))
        hashes = reference.block_hashes(tokens, 2)
        ours.append(len(cache.lookup(hashes)))
        cache.store(hashes, hashes)
        theirs.append(reused_by_the_library(allocator, tokens, capacity))
    assert ours == theirs and any(ours) == bool(capacity)


def test_percentiles_are_numpys():
    rng = random.Random(0)
    for count in range(1, 40):
        values = [rng.random() for _ in range(count)]
        for p in (1, 25, 50, 75, 90, 95, 99, 100):
            assert reference.percentile(values, p) == np.percentile(values, p, method="inverted_cdf")


def test_the_openai_client_reads_our_events_as_we_do_wherever_they_are_cut():
    rng = random.Random(0)
    pieces = ["a", " ", "\n", "é", "茶", ":", "data: ", "\N{LINE SEPARATOR}"]
    for _ in range(200):
        sent = ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(3)]
        stream = b"".join(map(reference.sse_event, sent))
        cuts = [0, *sorted(rng.sample(range(1, len(stream)), 6)), len(stream)]
        reads = [stream[start:end] for start, end in pairwise(cuts)]
        assert [event.data for event in SSEDecoder().iter_bytes(iter(reads))] == sent
        assert list(reference.read_events(reads)) == sent


def test_a_simulated_request_takes_the_time_that_the_lesson_states():
    [stream] = simulation.simulate(reference, [Request([1] * 100, 3)], [5.0], token_budget=64)
    assert reference.latencies(stream.arrival, stream.token_times) == pytest.approx((0.138 + 0.082, 0.012, 0.012))


def replies_a_second(run):
    return len(run) / max(stream.token_times[-1] for stream in run)


def test_the_capacities_and_the_waits_are_those_that_the_lesson_states():
    no_cache = simulation.open_loop(reference, 4, token_budget=64)
    opened, closed = simulation.open_loop(reference, 4, **SETTINGS), simulation.closed_loop(reference, 8, **SETTINGS)
    assert list(map(replies_a_second, (no_cache, opened, closed))) == pytest.approx([1.2, 2.8, 2.8], abs=0.1)
    assert opened[-1].token_times[0] - opened[-1].arrival > 15
    assert max(stream.token_times[0] - stream.arrival for stream in closed[50:]) < 3
    refusing = simulation.open_loop(reference, 4, max_queue=4, **SETTINGS)
    assert 0.27 < sum(not stream.token_times for stream in refusing) / len(refusing) < 0.33


@pytest.fixture(scope="module")
def tiny():
    tokenizer = chatml_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    return model, load(model, tokenizer=tokenizer, fast=True)


def test_chunks_and_reused_blocks_leave_each_reply_as_transformers_writes_it(tiny):
    model, lm = tiny
    rng = random.Random(0)
    openings = [rng.choices(range(200), k=2 * BLOCK_SIZE) for _ in range(2)]
    requests = [Request(openings[n // 3 % 2] + rng.choices(range(200), k=7 * (n % 4)), 5) for n in range(20)]
    engine = Engine(RealModel(lm.backend), reference, token_budget=11, cache_blocks=4)
    assert all(map(engine.add, requests))
    while engine.has_work:
        engine.step()
    assert {request.reused for request in requests} == {0, BLOCK_SIZE, 2 * BLOCK_SIZE}
    assert [request.reply for request in requests] == [solo_generate(model, r.prompt, 5, {-1}) for r in requests]
    assert engine.model.blocks_in_use == 0


class Site:
    """The lesson's server, on the tiny model."""

    def __init__(self, lm, **settings):
        self.tokenizer, self.log = lm.tokenizer, []
        self.engine = Engine(RealModel(lm.backend), reference, 16, **settings)

    def respond(self, engine, body, connection):
        prompt = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
        self.log.append(request := Request(prompt, body["max_tokens"]))
        if not engine.add(request):
            return connection.refuse(429, "Full.")
        chunks = chat_chunks(request, self.tokenizer)
        reference.stream_reply(chunks, lambda data: connection.write(reference.sse_event(data)), request.abort)

    def serving(self):
        return small_server(self.engine, self.respond)


def ask(url, max_tokens, stream=True):
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(
        base_url=url, api_key="unused", http_client=direct, max_retries=0, _strict_response_validation=True
    )
    return client.chat.completions.create(model="m", messages=[user("Hi")], max_tokens=max_tokens, stream=stream)


@pytest.mark.slow
def test_the_openai_client_reads_a_reply_and_its_hang_up_frees_the_request(tiny):
    site = Site(tiny[1])
    with site.serving() as url:
        choices = [chunk.choices[0] for chunk in ask(url, 12)]
        with ask(url, 4000) as stream:
            next(stream)
        wait_until_idle(site.engine)
        whole, dropped = site.log
        assert dropped.finish_reason == "abort" and site.engine.model.blocks_in_use == 0
    expected = site.tokenizer.decode(solo_generate(tiny[0], whole.prompt, 12, {-1}), skip_special_tokens=True)
    assert "".join(choice.delta.content for choice in choices) == expected and choices[-1].finish_reason == "length"


@pytest.mark.slow
def test_a_full_queue_and_a_request_with_no_stream_are_refused(tiny):
    with Site(tiny[1], max_queue=0).serving() as url:
        with pytest.raises(openai.RateLimitError):
            ask(url, 5)
        with pytest.raises(openai.BadRequestError, match="stream=True"):
            ask(url, 5, stream=False)


@pytest.mark.slow
def test_an_interrupt_ends_the_replies_and_the_threads(tiny):
    site, before = Site(tiny[1]), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), site.serving() as url:
        stream = ask(url, 4000)
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before and site.engine.model.blocks_in_use == 0
    with pytest.raises(openai.APIError, match="ended this reply early"):
        list(stream)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_step_that_fails_leaves_no_client_waiting(tiny):
    site = Site(tiny[1])
    site.engine.model.feed = lambda counts: 1 / 0
    with site.serving() as url, pytest.raises(openai.APIError, match="early: error"):
        list(ask(url, 5))


@pytest.mark.slow
@pytest.mark.parametrize("read_events", [None, reference.read_events])
def test_the_four_users_get_their_replies_whatever_proxy_is_set(tiny, monkeypatch, read_events):
    with Site(tiny[1], max_queue=0).serving() as refusing_proxy, Site(tiny[1]).serving() as url:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, refusing_proxy.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        streams = watch_streams(url, "Hi there. " * 20, 40, read_events)
    assert list(streams) == list("ABCD") and all(stream.token_times for stream in streams.values())
    assert streams["D"].arrival >= streams["A"].token_times[HEAD_START - 1]
