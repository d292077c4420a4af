"""`lm.engine()`, and what it gives every caller: errors of one request, threads, and prefixes that outlive a call."""

import copy
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import pytest
import torch

import helpers
from helpers.decoding import batch_limit
from helpers.decoding.engine import Engine
from helpers.decoding.request import Request
from helpers.decoding.sampler import Sampler
from helpers.decoding.sampling import Sampling
from tests.support import fast_copy, tiny_fast_lm, tiny_lm, user

PROMPTS = ["Hi", "The capital of France is Paris, and of Italy?", [user("Who are you?")], "Monday, Tuesday"]
POISON = " pirate"


@pytest.fixture(params=[tiny_lm, tiny_fast_lm], ids=["transformers", "fast"])
def lm(request):
    return request.param()


@pytest.fixture(params=[lambda lm: lm, fast_copy], ids=["transformers", "fast"])
def poisoned(request):
    """A model whose embedding of one token is NaN."""
    lm = tiny_lm()
    lm.as_transformers().model.embed_tokens.weight.data[lm.tokenizer.encode(POISON)[-1]] = torch.nan
    return request.param(lm)


def drain(engine):
    updates = []
    while engine.has_work:
        updates += engine.step()
    return updates


def count_fed(lm):
    fed, forward = [], lm.backend.forward

    def counting(cache, feeds, last=1):
        fed.append(sum(map(len, feeds.values())))
        return forward(cache, feeds, last)

    lm.backend.forward = counting
    return fed


def test_requests_that_are_added_at_any_time_get_generates_replies(lm):
    options = [{}, {"temperature": 0.9, "top_k": 20, "seed": 1}, {"repetition_penalty": 1.5}, {"draft": "lookup"}]
    engine, requests, updates = lm.engine(), [], []
    for prompt, each in zip(PROMPTS, options, strict=True):
        requests.append(engine.add(prompt, 9, **each))
        updates += engine.step()
    updates += drain(engine)
    for request, prompt, each in zip(requests, PROMPTS, options, strict=True):
        own = [update for update in updates if update.request is request]
        assert request.completion() == lm.generate([prompt], 9, **each)[0]
        assert "".join(update.text for update in own) == request.text
        assert [token for update in own for token in update.token_ids] == request.token_ids


def test_abort_ends_one_request_where_it_is(lm):
    engine = lm.engine(batch_size=2)
    first, second, waiting = (engine.add(prompt, 8) for prompt in PROMPTS[:3])
    engine.step()
    for request in (first, waiting, first):
        engine.abort(request)
    assert {update.request for update in drain(engine)} == {second}
    assert [(len(each.token_ids), each.finish_reason) for each in (first, waiting)] == [(1, "abort"), (0, "abort")]
    engine.abort(second)
    assert second.completion() == lm.generate([PROMPTS[1]], 8)[0]
    assert engine.step() == []


def test_a_request_that_gives_nan_fails_alone(poisoned):
    start = " Paris" * 40
    prompts = [start + POISON + start, start, "Hi", start + " day"]
    engine = poisoned.engine()
    bad, *good = (engine.add(prompt, 5) for prompt in prompts)
    drain(engine)
    assert bad.finish_reason == "error" and "NaN" in str(bad.error)
    assert [request.completion() for request in good] == tiny_lm().generate(prompts[1:], 5)
    with pytest.raises(helpers.UsageError, match=r"Row 2: .*NaN"):
        poisoned.generate(["Hi", start, POISON], 5)
    assert poisoned.generate([start], 5) == [good[0].completion()]


def test_a_request_that_raises_fails_alone(lm):
    forward, poison = lm.backend.forward, lm.tokenizer.encode(POISON)[-1]

    def failing(cache, feeds, last=1):
        if any(poison in tokens for tokens in feeds.values()):
            raise RuntimeError("out of memory")
        return forward(cache, feeds, last)

    expected = lm.generate(PROMPTS, 6)
    lm.backend.forward = failing
    engine = lm.engine()
    good = [engine.add(prompt, 6) for prompt in PROMPTS]
    engine.step()
    bad = engine.add(POISON)
    drain(engine)
    assert [request.completion() for request in good] == expected
    with pytest.raises(RuntimeError, match="out of memory"):
        bad.completion()


def test_an_engine_goes_on_after_ctrl_c(lm):
    forward, expected = lm.backend.forward, lm.generate(PROMPTS, 6)

    def interrupted(*arguments):
        forward(*arguments)
        raise KeyboardInterrupt

    engine = lm.engine()
    requests = [engine.add(prompt, 6) for prompt in PROMPTS]
    engine.step()
    lm.backend.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    lm.backend.forward = forward
    drain(engine)
    assert [request.completion() for request in requests] == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda lm, **options: lm.engine().add("Hi", **options),
        lambda lm, **options: lm.stream("Hi", **options),
        lambda lm, **options: lm.chat().send("Hi", **options),
    ],
)
def test_a_misspelt_option_is_named(call):
    with pytest.raises(helpers.UsageError, match="no option temprature; did you mean temperature"):
        call(tiny_lm(), temprature=1)


def test_a_second_call_computes_the_same_start_no_more(lm):
    start, fed = " Paris" * 200, count_fed(lm)
    lm.generate([start + " day"], 2)
    fed.clear()
    (second,) = lm.generate([start + " hours"], 5)
    assert second.cached_tokens >= 192 and fed[0] == second.prompt_tokens - second.cached_tokens
    lm.backend.forget_prefixes()
    (fresh,) = lm.generate([start + " hours"], 5)
    assert (fresh, fresh.cached_tokens) == (second, 0)


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_threads_get_the_replies_that_they_would_get_alone(lm, frequent_switches):
    def work(number):
        text = " Paris" * (8 * number) + " <|eot_id|> Hi"
        chat = lm.chat()
        chat.send(text, 3)
        replies = lm.generate([text, [user(text)]], 6, temperature=0.8, seed=number)
        return replies, "".join(lm.stream(text, 4)), chat.send("Thanks", 3)

    expected = [work(number) for number in range(8)]
    lm.backend.forget_prefixes()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == expected


def test_other_threads_add_and_abort_while_one_steps(lm, frequent_switches):
    engine, kept = lm.engine(batch_size=4), []

    def client():
        for prompt in PROMPTS * 3:
            kept.append((prompt, engine.add(prompt, 5)))
            engine.abort(engine.add(prompt, 200))

    clients = [Thread(target=client) for _ in range(2)]
    for thread in clients:
        thread.start()
    while any(thread.is_alive() for thread in clients) or engine.has_work:
        engine.step()
    assert [request.completion() for _, request in kept] == lm.generate([prompt for prompt, _ in kept], 5)
    assert len(kept) == 24


def test_the_progress_bar_counts_prompts_and_is_off_by_default(capsys):
    lm = tiny_lm()
    replies = lm.generate(PROMPTS, 2)
    assert capsys.readouterr().err == ""
    assert lm.generate(PROMPTS, 2, progress=True) == replies
    assert "4/4" in capsys.readouterr().err


def test_logprobs_are_the_models_own_and_a_mask_binds_only_its_request():
    lm = tiny_lm()
    allowed = torch.arange(lm.backend.vocab_size) < 3
    masked = Request([5, 6], 1, sampling=Sampling(temperature=3.0), num_logprobs=2, token_mask=lambda reply: allowed)
    plain = Request([5, 6], 1)
    engine = Engine(lm.backend)
    engine.add(masked)
    engine.add(plain)
    (sample,), (other,) = (output.samples for output in engine.step())
    logprobs = lm.as_transformers()(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1).detach()
    assert sample.token_id < 3 <= other.token_id == logprobs.argmax() and other.logprob is None
    assert sample.logprob == pytest.approx(float(logprobs[sample.token_id]), abs=1e-4)
    assert sample.top == pytest.approx({int(token): float(logprobs[token]) for token in logprobs.topk(2)[1]}, abs=1e-4)


def test_the_repetition_penalty_reads_only_the_prompt_and_only_once():
    class Counted(list):
        read = 0

        def __getitem__(self, index):
            Counted.read += len(super().__getitem__(index))
            return super().__getitem__(index)

        def __iter__(self):
            return iter(self[:])

    request, sampler = Request([1] * 50, 99, sampling=Sampling(repetition_penalty=2.0)), Sampler()
    request.tokens = Counted(request.tokens)
    for _ in range(20):
        request.append(sampler.sample(torch.arange(30.0, 60.0)[None], [request])[0].token_id)
    assert Counted.read == 50
    assert request.reply == list(range(29, 9, -1))


def test_a_copy_of_a_model_gives_the_same_replies(lm):
    prompts = [" Paris" * 80, "Hi"]
    expected = lm.generate(prompts, 4)
    assert copy.deepcopy(lm).generate(prompts, 4) == expected


@pytest.mark.parametrize("count", [-1, None])
def test_a_bad_limit_on_prefixes_is_named(lm, count):
    with pytest.raises(helpers.UsageError, match=f"prefix_tokens is {count}"):
        lm.backend.prefix_tokens = count
        lm.generate(["Hi"], 1)


def test_load_counts_requests_and_blocks_and_an_aborted_request_leaves_the_queue_at_once(lm):
    engine, is_paged = lm.engine(batch_size=1), bool(lm.backend.block_size)
    running, head, middle, tail = (engine.add([token] * 40, 9) for token in (5, 6, 7, 8))
    assert engine.load() == (0, 4, 0, 0)
    engine.step()
    engine.abort(middle)
    assert engine.load() == (1, 2, 3 * is_paged, 0)
    for request in (running, tail, head):
        engine.abort(request)
    assert engine.load()._asdict() == {"running": 0, "waiting": 0, "blocks_in_use": 0, "blocks_evictable": 2 * is_paged}


def test_an_abort_in_the_last_moment_of_a_step_frees_its_blocks():
    engine = tiny_fast_lm().engine()
    request, retire = engine.add("Hi", 9), engine._engine._retire

    def retire_and_abort():
        retire()
        engine.abort(request)  # As another thread would, while the step still holds its lock.

    engine._engine._retire = retire_and_abort
    engine.step()
    assert engine.load() == (0, 0, 0, 0)


@pytest.mark.parametrize("part", ["text", "mask"])
@pytest.mark.parametrize("max_new_tokens", [2, 6])
def test_an_exception_in_one_replys_text_or_mask_fails_that_request_alone(lm, part, max_new_tokens, caplog):
    def broken(*_):
        raise KeyError("broken")

    engine = lm.engine()
    bad, *good = [engine.add("Hi", max_new_tokens), *(engine.add(prompt, 6) for prompt in PROMPTS)]
    updates = engine.step()
    if part == "text":
        bad._reader.add = broken
    else:
        bad.request.token_mask = broken
    updates += drain(engine)
    assert (bad.finish_reason, repr(bad.error), caplog.text) == ("error", "KeyError('broken')", "")
    assert [update.request for update in updates].count(bad) == 2 and engine.load()[:3] == (0, 0, 0)
    streamed = ["".join(update.text for update in updates if update.request is request) for request in good]
    assert streamed == [completion.text for completion in lm.generate(PROMPTS, 6)]


@pytest.mark.parametrize("aborts", [False, True])
def test_an_idle_engine_keeps_no_request_alive(lm, aborts):
    lm.backend.cache_tokens = 64  # The second request has to wait.
    engine = lm.engine()
    replies = [engine.add([5] * 40, 4, temperature=1, presence_penalty=1)]
    engine.step()
    replies += [engine.add([6] * 40, 4, regex="a+"), engine.add("Hi", 4, draft=lm)]
    engine.step()
    references = [weakref.ref(reply.request) for reply in replies]
    if aborts:
        engine.abort(replies.pop(1))
        assert references[1]() is None
    while aborts and replies:
        engine.abort(replies.pop())
    drain(engine)
    replies.clear()
    assert [reference() for reference in references] == [None] * 3


def test_a_busy_engine_grows_back_to_its_batch_size_after_a_failure(monkeypatch):
    monkeypatch.setattr(batch_limit, "STEPS_BEFORE_GROWING", 3)
    lm = tiny_fast_lm()
    engine, sizes = lm.engine(batch_size=6), []
    for _ in range(9):
        engine.add("Hi", 99, ignore_eos=True)
    with monkeypatch.context() as patch:
        patch.setattr(lm.backend, "forward", None)
        assert engine.step() == engine.step() == []
    for _ in range(14):
        sizes.append(len(engine.step()))
    assert sizes == [1] * 3 + [2] * 3 + [4] * 3 + [6] * 5
