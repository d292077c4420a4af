"""What a step asks of a GPU, apart from the forward pass: its copies, its waits and its launches."""

import random
import warnings
from collections import Counter
from contextlib import nullcontext
from itertools import cycle, islice

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers import RepetitionPenaltyLogitsProcessor as Penalty

from helpers.decoding import sampling_batch
from helpers.decoding.engine import Engine
from helpers.decoding.request import Request
from helpers.decoding.sampler import BadLogitsError, Sampler
from helpers.decoding.sampling import Sampling
from helpers.decoding.speculative import Draft
from helpers.decoding.teacher_forcing import TeacherForcing
from tests.stand_in_gpu import CUDA, OnGpu, stand_in_gpu

VOCAB = 40
LOGITS = 2 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
EVERYTHING = Sampling(0.9, top_k=20, top_p=0.9, min_p=0.02, repetition_penalty=1.6)
OPENAI = Sampling(0.9, repetition_penalty=1.2, frequency_penalty=0.7, presence_penalty=0.4, logit_bias={3: 2, 9: -100})
MIXED = [EVERYTHING, Sampling(), Sampling(1.3), Sampling(repetition_penalty=3.0), Sampling(0.7, top_p=0.6)]


class Bigram:
    """A backend whose logits depend on the last token alone. It is its own cache, and it copies nothing."""

    block_size, short_context = 16, None
    reuse_prefix = fork = num_reused = free = lambda *_, **__: 0

    def __init__(self, logits):
        self.logits = logits

    def new_cache(self):
        return self

    def fits(self, lengths):
        return True

    def crop(self, sequence, length):
        return length

    def forward(self, cache, feeds, last=1):
        rows = [self.logits[token] for tokens in feeds.values() for token in tokens[-last:]]
        return torch.stack(rows).view(len(feeds), last, VOCAB)


def engine_with(requests, logits=None, drafter=None, **options):
    engine = Engine(Bigram(LOGITS.as_subclass(OnGpu) if logits is None else logits), **{"batch_size": 99} | options)
    for request in requests:
        engine.add(request, drafter)
    return engine


def mixed_requests(count):
    return [
        Request([seed % VOCAB, 7], 30, sampling=sampling, seed=seed, num_logprobs=[3, None, 0][seed % 3])
        for seed, sampling in enumerate(islice(cycle(MIXED), count))
    ]


def cost_of_step(engine, counts):
    counts.clear()
    outputs = engine.step()
    assert outputs and not any(output.request.error for output in outputs), outputs
    return counts.copy()


def alone(request):
    """The request's reply, by transformers' processors and the request's own stream of noise."""
    sampling, tokens = request.sampling, list(request.prompt)
    generator = torch.Generator().manual_seed(request.seed)
    kinds = [Penalty, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper]
    values = [sampling.repetition_penalty, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p]
    for _ in range(request.max_new_tokens):
        scores = LOGITS[tokens[-1]][None].clone()
        for token, bias in (sampling.logit_bias or {}).items():
            scores[0, token] += bias
        for kind, value in zip(kinds, values, strict=True):
            scores = kind(value)(torch.tensor([tokens]), scores) if value else scores
            if kind is Penalty and sampling.counts_tokens:
                for token, count in Counter(tokens[len(request.prompt) :]).items():
                    scores[0, token] -= count * (sampling.frequency_penalty or 0) + sampling.presence_penalty
        if not sampling.greedy:
            scores = scores - (-torch.rand(VOCAB, generator=generator).log()).log()
        tokens.append(int(scores.argmax()))
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize(
    ("action", "copies"),
    [
        (lambda x: torch.tensor([1], device=x.device), 1),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), 1),
        (lambda x: x[[0, 1]], 0),
        (lambda x: x[x.argmax()], 0),
        (lambda x: bool(x.any()), 0),
    ],
)
def test_the_stand_in_notices_a_wait(action, copies):
    with stand_in_gpu() as counts:
        action(torch.ones(3, device=CUDA))
    assert (counts["copies"], counts["waits"]) == (copies, 1)


def test_a_steady_step_copies_nothing_waits_once_and_launches_the_same_ops_for_any_batch():
    launches = set()
    for size in (1, 8, 64):
        requests = mixed_requests(size)
        engine = engine_with(requests)
        with stand_in_gpu() as counts:
            first, *steady = (cost_of_step(engine, counts) for _ in range(4))
        assert (first["copies"], first["waits"]) == (1, 1)
        num_sampled = sum(not request.sampling.greedy for request in requests)
        assert {(cost["copies"], cost["waits"], cost["noise"]) for cost in steady} == {(0, 1, num_sampled)}
        launches |= {cost["launches"] for cost in steady}
    assert len(launches) == 1 and launches.pop() < 50


@pytest.mark.parametrize("size", [1, 8, 64])
def test_a_change_of_batch_is_one_queued_copy_and_a_prefill_chunk_adds_no_wait(size):
    engine = engine_with(requests := mixed_requests(size), token_budget=200)
    with stand_in_gpu() as counts:
        engine.step()
        engine.add(Request([3] * 500, 9, sampling=EVERYTHING))
        costs = [cost_of_step(engine, counts) for _ in range(5)]
        engine.abort(requests[0])
        costs.append(cost_of_step(engine, counts))
    assert {cost["waits"] for cost in costs} == {1}
    # The long prompt joins, it gets its first token, and another request leaves.
    assert sorted(cost["copies"] for cost in costs) == [0, 0, 0, 1, 1, 1]


def test_penalties_and_biases_stay_on_the_device_and_no_history_is_sent_twice(monkeypatch):
    sent, send = [], sampling_batch.send
    monkeypatch.setattr(
        sampling_batch, "send", lambda *lists, device: sent.append(lists) or send(*lists, device=device)
    )
    engine = engine_with([Request([3] * 400, 30, sampling=OPENAI), *mixed_requests(4)])
    with stand_in_gpu() as counts:
        costs = [cost_of_step(engine, counts) for _ in range(20)]
        engine.add(Request([5, 6], 9, sampling=OPENAI))
        costs.append(cost_of_step(engine, counts))
    assert [(cost["copies"], cost["waits"]) for cost in costs] == [(1, 1), *[(0, 1)] * 19, (1, 1)]
    first, second = (sum(map(len, lists)) for lists in sent)
    assert first > 400 > 100 > second


def test_a_setting_that_is_unused_or_zero_launches_nothing():
    def launches(**settings):
        engine = engine_with([Request([1, 2], 9, sampling=Sampling(**settings))])
        with stand_in_gpu() as counts:
            return [cost_of_step(engine, counts)["launches"] for _ in range(2)]

    assert launches() == launches(frequency_penalty=0, presence_penalty=0, logit_bias={}) < launches(presence_penalty=1)


def test_token_masks_are_one_more_queued_copy():
    requests = mixed_requests(8)
    for request in requests[:3]:
        request.token_mask = lambda reply: torch.arange(VOCAB) < 5
    engine = engine_with(requests)
    with stand_in_gpu() as counts:
        engine.step()
        cost = cost_of_step(engine, counts)
    assert (cost["copies"], cost["waits"]) == (1, 1)
    assert [max(request.reply) < 5 for request in requests[:4]] == [True, True, True, False]


class GreedyDrafter:
    """Guesses the likeliest tokens, so that sampling accepts some drafts and rejects others."""

    def __init__(self, probs=None):
        self.probs, self.best = probs, LOGITS.argmax(dim=-1).tolist()

    def propose(self, request, max_length, sampler):
        tokens = request.tokens[-1:]
        for _ in range(max_length):
            tokens.append(self.best[tokens[-1]])
        return Draft(tokens[1:], None if self.probs is None else self.probs.expand(max_length, -1))


@pytest.mark.parametrize("sampling", [*MIXED, OPENAI])
@pytest.mark.parametrize("probs", [None, torch.full([VOCAB], 0.5).as_subclass(OnGpu)], ids=["certain", "sampled"])
def test_checking_a_draft_waits_once(sampling, probs):
    request = Request([1, 2], 40, sampling=sampling)
    engine, costs = engine_with([request], drafter=GreedyDrafter(probs)), []
    with stand_in_gpu() as counts:
        while engine.num_requests:
            costs.append(cost_of_step(engine, counts))
    assert len(costs) < len(request.reply) == 40
    assert {cost["waits"] for cost in costs} == {1}
    assert {cost["copies"] for cost in costs[1:]} == {1 if sampling.repetition_penalty else 0}


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "stand-in"])
def test_a_reply_does_not_depend_on_who_joins_leaves_or_is_preempted(on_gpu):
    rng = random.Random(0)
    requests = [
        Request(rng.choices(range(VOCAB), k=rng.randint(1, 25)), rng.randint(1, 20), sampling=sampling, seed=seed)
        for seed, sampling in enumerate([*MIXED, OPENAI, Sampling(presence_penalty=2)] * 4)
    ]
    engine = engine_with(requests, None if on_gpu else LOGITS, batch_size=6, token_budget=12)
    with stand_in_gpu() if on_gpu else nullcontext():
        while engine.num_requests:
            engine.step()
            if engine.scheduler.running and rng.random() < 0.2:
                engine.scheduler.preempt(rng.choice(engine.scheduler.running))
    assert [request.reply for request in requests] == [alone(request) for request in requests]


def test_logprobs_come_back_from_the_device_as_they_do_on_a_cpu():
    expected = [output.samples for output in engine_with(mixed_requests(8), LOGITS).step()]
    engine = engine_with(mixed_requests(8))
    with stand_in_gpu():
        samples = [output.samples for output in engine.step()]
    assert repr(samples) == repr(expected) and len(samples[0][0].top) == 3


def test_scores_and_a_drafts_masks_and_logprobs_come_back_from_the_device_as_they_do_on_a_cpu():
    def results(logits):
        request = Request([1, 2], 9, num_logprobs=2, token_mask=lambda reply: torch.arange(VOCAB) != len(reply))
        drafted = [output.samples for output in engine_with([request], logits, GreedyDrafter()).step()]
        return repr((drafted, TeacherForcing(Bigram(logits)).score([1, 2], [[3], [4, 5], [6, 7, 8]])))

    expected = results(LOGITS)
    with stand_in_gpu():
        assert results(LOGITS.as_subclass(OnGpu)) == expected


def test_a_token_that_was_never_appended_is_not_penalized():
    """Ctrl-C can come between the sampler and the request."""
    request, sampler = Request([0], 9, sampling=Sampling(repetition_penalty=9.0)), Sampler()
    assert [sampler.sample(torch.arange(5.0)[None], [request])[0].token_id for _ in range(2)] == [4, 4]


@pytest.mark.parametrize(("value", "fails"), [(torch.nan, True), (torch.inf, False)])
def test_only_nan_fails_a_prompt_in_the_middle(value, fails):
    logits = LOGITS.clone()
    logits[3, 9] = value
    engine = engine_with([request := Request([3] * 20 + [1], 1)], logits, token_budget=8)
    while engine.num_requests:
        engine.step()
    assert isinstance(request.error, BadLogitsError) == fails


def test_nan_anywhere_in_a_sampled_draft_fails_the_request():
    drafter, logits = GreedyDrafter(), LOGITS.clone()
    logits[drafter.best[drafter.best[2]], 9] = torch.nan
    engine = engine_with([request := Request([1, 2], 9, sampling=Sampling(50.0))], logits, drafter)
    engine.step()
    assert isinstance(request.error, BadLogitsError)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "drafter"), [(1, None), (64, None), (1, GreedyDrafter())], ids=["1", "64", "draft"])
def test_on_a_real_gpu_each_step_waits_once(size, drafter):
    requests = mixed_requests(size)
    requests[0].num_logprobs = None if drafter else 3
    engine = engine_with(requests, LOGITS.cuda(), drafter)
    engine.step()
    engine.add(Request([3] * 700, 9, sampling=EVERYTHING))
    engine.add(Request([3], 9, sampling=OPENAI))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            outputs = [engine.step() for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(output.samples for step in outputs for output in step)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 3
