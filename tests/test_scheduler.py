"""The engine and its scheduler over the real cache, with a stand-in for the model that checks every slot it reads."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.decoding.engine import Engine
from helpers.decoding.request import Request
from tests.backends.ledger import Ledger, next_token
from tests.support import tiny_fast_lm


def alone(request):
    reply = []
    while len(reply) < request.max_new_tokens and (token := next_token(request.prompt + reply)) not in request.stop_ids:
        reply.append(token)
    return reply


def start(requests, num_blocks=99, batch_size=8, token_budget=512):
    engine = Engine(Ledger(num_blocks), batch_size, token_budget)
    for number, request in enumerate(requests):
        request.sequence = number
        engine.add(request)
    return engine


def finish(engine):
    while engine.num_requests:
        engine.step()
        engine.backend.assert_balanced(engine.cache)
        assert set(engine.cache.sequences) == {request.sequence for request in engine.scheduler.running}
    return engine.backend.steps


def run(requests, *settings, **more):
    steps = finish(start(requests, *settings, **more))
    assert [request.reply for request in requests] == [alone(request) for request in requests]
    return steps


starts = st.sampled_from([[], [1] * 16, [1] * 37, [2] * 32])
prompts = st.builds(list.__add__, starts, st.lists(st.integers(0, 1), min_size=1, max_size=20))
requests = st.builds(Request, prompts, st.integers(1, 30), st.frozensets(st.just(0)))


@settings(max_examples=60)
@given(st.lists(requests, max_size=8), st.integers(3, 16), st.integers(1, 6), st.sampled_from([1, 7, 16, 512]))
def test_every_request_gets_its_solo_reply_and_no_block_leaks(requests, num_blocks, batch_size, token_budget):
    for step in run(requests, num_blocks, batch_size, token_budget):
        assert len(step) <= batch_size and sum(step.values()) <= token_budget


def test_a_request_is_admitted_in_the_step_after_another_ends():
    steps = run([Request([0], 5), Request([1], 2), Request([2, 2], 1)], batch_size=2)
    assert steps == [{0: 1, 1: 1}, {0: 1, 1: 1}, {0: 1, 2: 2}, {0: 1}, {0: 1}]


def test_the_newest_request_is_preempted_when_blocks_run_out_and_later_reuses_the_blocks_that_are_left():
    steps = run([Request([0] * 16, 3), Request([1] * 16, 2), Request([2], 1)], num_blocks=3, batch_size=2)
    assert steps == [{0: 16, 1: 16}, {0: 1}, {0: 1}, {1: 1, 2: 1}]


def test_a_running_request_gets_a_token_in_every_step_while_a_long_prompt_is_admitted():
    engine = start([Request([0], 20)], token_budget=100)
    engine.step()
    engine.add(Request([1] * 400, 1, sequence=1))
    assert finish(engine)[1:7] == [{0: 1, 1: 99}] * 4 + [{0: 1, 1: 4}, {0: 1}]


@given(st.integers(1, 8), st.integers(1, 3), st.sampled_from([20, 512]))
def test_a_shared_prefix_is_computed_once(batch_size, reply_length, token_budget):
    requests = [Request([3] * 48 + [index // 4, index % 4], reply_length) for index in range(12)]
    steps = run(requests, 99, batch_size, token_budget)
    assert sum(sum(step.values()) for step in steps) == 48 + 12 * (2 + reply_length - 1)
    assert [request.num_reused for request in requests] == [0] + [48] * 11


@given(st.integers(0, 3), st.integers(0, 4))
def test_an_aborted_request_gets_no_more_tokens_and_holds_no_block(victim, steps_before):
    requests = [Request([index] * 20, 9) for index in range(4)]
    engine = start(requests, batch_size=2, token_budget=16)
    for _ in range(steps_before):
        engine.step()
    reply, num_steps = requests[victim].reply, len(engine.backend.steps)
    engine.abort(requests[victim])
    assert victim not in engine.cache.sequences
    assert not any(victim in step for step in finish(engine)[num_steps:])
    assert [each.reply for each in requests] == [reply if each.sequence == victim else alone(each) for each in requests]


def lines_in_a_steady_step(length, is_blocked):
    """Count the lines that the engine and the cache run for 16 rows. A 17th, with a cached prompt, may be waiting."""
    requests = [Request([1] * length + [index % 4, index // 4], 9) for index in range(16)]
    engine = start(requests, num_blocks=length // 16 + 16, batch_size=17, token_budget=9999)
    engine.backend.step = lambda pools, batch: torch.ones(len(batch.logits_indices), 5)
    engine.step()
    engine.step()
    if is_blocked:
        engine.add(Request([1] * length + [2] * 20, 9, sequence=16))
    engine.step()
    lines = []

    def trace(frame, event, _):
        if frame.f_globals["__name__"].startswith(("helpers.decoding", "helpers.backends.fast.cache")):
            lines.append(event)
            return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        outputs = engine.step()
    finally:
        sys.settrace(previous)
    assert (len(outputs), len(engine.scheduler.waiting)) == (16, is_blocked)
    return len(lines)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_the_hosts_work_in_a_step_does_not_grow_with_the_rows_lengths(is_blocked):
    assert lines_in_a_steady_step(32, is_blocked) == lines_in_a_steady_step(2000, is_blocked)


def test_an_idle_engine_does_nothing():
    engine = start([Request([1] * 20, 2)])
    steps = list(finish(engine))
    assert (engine.step(), engine.backend.steps, engine.backend.store.allocator.ref_counts) == ([], steps, {})


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 30)), min_size=2, max_size=6), st.sampled_from([48, 96, None])
)
@settings(max_examples=10)
def test_on_the_fast_decoder_sharing_and_preemption_change_no_reply(shapes, cache_tokens):
    lm, fresh = tiny_fast_lm(), tiny_fast_lm()
    lm.backend.cache_tokens = cache_tokens
    fresh.backend.prefix_tokens = 0
    prompts = [" Paris" * shared + f" {row}" for row, (shared, _) in enumerate(shapes)]
    limits, options = [limit for _, limit in shapes], {"temperature": 0.8, "seed": 1}
    solo = [fresh.generate([prompt], limit, **options)[0] for prompt, limit in zip(prompts, limits, strict=True)]
    assert lm.generate(prompts, limits, batch_size=3, **options) == solo


def test_the_fast_decoder_reports_what_was_shared_and_keeps_to_its_limit():
    lm, sizes = tiny_fast_lm(), []
    lm.backend.cache_tokens, step = 128, lm.backend.step
    lm.backend.step = lambda pool, batch: sizes.append(pool[0].shape[2]) or step(pool, batch)
    completions = lm.generate([" Paris" * 40 + f" {row}" for row in range(6)], 30)
    assert [c.cached_tokens for c in completions] == [0] + [32] * 5
    assert max(sizes) == 128
