"""Lesson 12's references against transformers' solo replies and the engine's scheduler, and its widget."""

import random

import pytest

from helpers.backends.fast.blocks import BLOCK_SIZE, BlockAllocator
from helpers.course.checks import props
from helpers.course.checks.continuous_batching.reference import schedule
from helpers.course.paged_decoder import PagedDecoder, Request
from helpers.course.widgets.continuous_batching import TRAFFIC, scheduler_explorer, simulate
from helpers.decoding import request
from helpers.decoding.engine import Engine
from tests.support import solo_generate, tiny_fast_lm


def steps(requests, capacity, batch_size, block_size):
    """Yield the running requests of each step, for the caller to advance."""
    waiting, running, allocator = list(requests), [], BlockAllocator(capacity)
    while True:
        schedule(waiting, running, allocator, batch_size, block_size)
        if not running:
            break
        yield running
    assert not waiting and allocator.can_allocate(capacity)


@pytest.mark.parametrize(("capacity", "preempts"), [(40, False), (7, True)])
def test_each_reply_is_transformers_solo_reply(capacity, preempts):
    rng, model = random.Random(0), props.model()
    requests = [Request(name, [1, 2, 3, 4, *props.token_ids(rng, 1, 4)], rng.randint(2, 10)) for name in "ABCDEFG"]
    decoder, shared, recomputed = PagedDecoder(model, capacity, block_size=3), False, False
    for running in steps(requests, capacity, batch_size=3, block_size=3):
        shared |= any(each.cached and not each.reply for each in running)
        recomputed |= any(each.reply and len(each.unfed) > 1 for each in running)
        for each, logits in zip(running, decoder(running), strict=True):
            each.advance(int(logits.argmax()))
    assert shared and recomputed == preempts
    for each in requests:
        assert each.reply == solo_generate(model, each.prompt, each.max_new_tokens, {-1})


@pytest.mark.parametrize("capacity", [4, 6, 40])
def test_with_nothing_to_share_every_step_is_the_engines(capacity):
    rng, backend = random.Random(capacity), tiny_fast_lm().backend
    requests = [Request(str(row), [row, *props.token_ids(rng, 8, 30)], rng.randint(2, 24)) for row in range(7)]
    backend.cache_tokens = capacity * BLOCK_SIZE
    backend.prefix_tokens = 0  # Lesson 12 computes a preempted request again from its start.
    engine, forward, fed = Engine(backend, batch_size=3), backend.forward, []
    backend.forward = lambda cache, feeds: fed.append(feeds) or forward(cache, feeds)
    twins = {each.name: request.Request(each.prompt, each.max_new_tokens, sequence=int(each.name)) for each in requests}
    for twin in twins.values():
        engine.add(twin)
    for running in steps(requests, capacity, batch_size=3, block_size=BLOCK_SIZE):
        engine.step()
        assert list(fed[-1].items()) == [(int(each.name), each.tokens[each.cached :]) for each in running]
        for each in running:
            each.advance(twins[each.name].tokens[-1])
    assert not engine.num_requests


def test_the_widget_shows_what_the_lesson_asks_to_find():
    static, continuous = (simulate(schedule, BlockAllocator(10), static) for static in (True, False))
    assert len(continuous) < len(static)
    assert [[each.name for each in run[2].running] for run in (static, continuous)] == [["A", "C"], ["A", "C", "D"]]
    assert any(each.reply for step in simulate(schedule, BlockAllocator(6), False) for each in step.waiting)

    controls, view = scheduler_explorer(schedule, BlockAllocator).children
    step, blocks = controls.children
    for size in range(blocks.min, blocks.max + 1):
        blocks.value = size
        run = simulate(schedule, BlockAllocator(size), False)
        assert sum(len(each.running) for each in run) == sum(reply for _, reply in TRAFFIC.values())
        for number in (step.min, len(run), step.max):
            step.value = number
            assert f"continuous: {len(run)} steps" in view.value
