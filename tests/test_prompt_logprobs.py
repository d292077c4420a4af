"""`prompt_logprobs`, against one plain pass of transformers."""

import random

import pytest
import torch

import helpers
from helpers.course.tiny import plain_tokenizer
from helpers.decoding import teacher_forcing
from tests.backends import hf_models
from tests.backends.support import SHORT_CONTEXT, fast, random_tokens, variant
from tests.support import fast_copy, tiny_lm
from tests.test_engine import drain
from tests.test_scoring import BACKENDS, all_logprobs, pair, watch_passes


def assert_prompt_scored(reply, prompt, table, num_best=2):
    """Row i of the table is the distribution of prompt[i + 1]."""
    assert [sample.token_id for sample in reply.prompt_logprobs] == prompt[1:]
    for sample, row in zip(reply.prompt_logprobs, table, strict=False):
        assert sample.logprob == pytest.approx(float(row[sample.token_id]), abs=1e-3)
        assert list(sample.top.values()) == pytest.approx(row.topk(num_best).values.tolist(), abs=1e-3)
        assert list(sample.top.values()) == pytest.approx(row[list(sample.top)].tolist(), abs=1e-3)


def drain_with_preemptions(engine, seed=0):
    rng, scheduler = random.Random(seed), engine._engine.scheduler
    while engine.has_work:
        engine.step()
        if scheduler.running and rng.random() < 0.2:
            scheduler.preempt(rng.choice(scheduler.running))
            engine._engine.backend.forget_prefixes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_prompt_is_scored_even_if_it_is_cached_and_its_reply_is_unchanged(backend, draft):
    lm, model = pair(backend)
    prompts = [random_tokens(100), random_tokens(100)[:70], [3], [3, 4]]
    plain = lm.generate(prompts, 4)
    scored = lm.generate(prompts, 4, prompt_logprobs=2, draft=draft)
    assert scored == plain and plain[0].prompt_logprobs is None
    for completion, prompt in zip(scored, prompts, strict=True):
        assert_prompt_scored(completion, prompt, all_logprobs(model, prompt))
        assert completion.cached_tokens == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chat_scores_every_turn_whole(backend):
    lm, model = pair(backend)
    chat = lm.chat()
    chat.send("Hi", 3)
    completion = chat.send("And?", 3, prompt_logprobs=2)
    prompt = [lm.tokenizer.bos_token_id, *(sample.token_id for sample in completion.prompt_logprobs)]
    assert len(prompt) == completion.prompt_tokens
    assert_prompt_scored(completion, prompt, all_logprobs(model, prompt))


def test_a_long_prompt_is_scored_once_within_the_budget_while_others_decode(monkeypatch):
    monkeypatch.setattr(teacher_forcing, "MAX_LOGITS", 16)
    lm, _ = pair("fast")
    engine, passes, steps = lm.engine(token_budget=41), watch_passes(lm, monkeypatch), []
    other = engine.add([5], 20, ignore_eos=True)
    engine.step()
    scored = engine.add(random_tokens(200), 1, prompt_logprobs=0)
    while not scored.finish_reason:
        passes.clear()
        assert other in [update.request for update in engine.step()]
        steps.append(list(passes))
    assert [sum(num_fed for num_fed, _ in step) for step in steps] == [41] * 5
    assert max(num_logits for step in steps for _, num_logits in step) == 16
    assert len(scored.prompt_logprobs) == 199


@pytest.mark.parametrize("backend", BACKENDS)
def test_preemption_changes_no_score(backend):
    lm, model = pair(backend)
    prompts, engine = [random_tokens(60)[:length] for length in (60, 33, 17, 48)], lm.engine(token_budget=20)
    replies = [engine.add(prompt, 5, prompt_logprobs=2) for prompt in prompts]
    drain_with_preemptions(engine)
    assert [reply.completion() for reply in replies] == lm.generate(prompts, 5)
    for reply, prompt in zip(replies, prompts, strict=True):
        assert_prompt_scored(reply, prompt, all_logprobs(model, prompt))


@pytest.mark.parametrize(("backend", "budget"), [("transformers", 512), ("fast", 512), ("fast", 12)])
def test_under_longrope_each_token_is_scored_as_decoding_would(backend, budget, monkeypatch):
    model = variant("phi4")
    lm = helpers.LanguageModel(model, plain_tokenizer())
    if backend == "fast":
        lm.backend = fast(model)
    tokens, engine = random_tokens(SHORT_CONTEXT + 14), lm.engine(token_budget=budget)
    table = torch.cat([all_logprobs(model, tokens[:SHORT_CONTEXT]), all_logprobs(model, tokens)[SHORT_CONTEXT:]])
    prompts = [tokens[: SHORT_CONTEXT + more] for more in (14, 2, 1, 0, -1)]
    expected = lm.generate(prompts, 3)
    replies = [engine.add(prompt, 3, prompt_logprobs=2) for prompt in prompts]
    if backend == "fast":
        sizes, step = [], lm.backend.step
        monkeypatch.setattr(
            lm.backend, "step", lambda pools, batch: sizes.append(len(batch.tokens)) or step(pools, batch)
        )
    drain_with_preemptions(engine)
    assert backend != "fast" or max(sizes) <= budget
    assert [reply.completion() for reply in replies] == expected
    for reply, prompt in zip(replies, prompts, strict=True):
        assert_prompt_scored(reply, prompt, table)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted((hf_models.WITH_STATES | hf_models.WITHOUT_STATES).keys() - {"phi3"}))
def test_every_kind_of_cache_scores_beside_other_requests(name, monkeypatch):
    monkeypatch.setattr(teacher_forcing, "MAX_LOGITS", 8)
    model = hf_models.build(name)
    engine = helpers.LanguageModel(model, plain_tokenizer()).engine()
    prompts = [random_tokens(length, length) for length in (20, 7, 11)]
    replies = [
        engine.add(each, 4, prompt_logprobs=k, ignore_eos=True) for each, k in zip(prompts, (2, 2, None), strict=True)
    ]
    drain(engine)
    assert [reply.token_ids for reply in replies] == [hf_models.reply_without_a_cache(model, each) for each in prompts]
    for reply, prompt in zip(replies[:2], prompts, strict=False):
        assert_prompt_scored(reply, prompt, all_logprobs(model, prompt))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_that_gives_nan_fails_alone_and_leaves_no_prefix(backend):
    lm = tiny_lm()
    lm.as_transformers().get_input_embeddings().weight.data[60] = torch.nan
    lm = fast_copy(lm) if backend == "fast" else lm
    start, engine = random_tokens(80), lm.engine()
    bad, good = (engine.add(prompt, 2, prompt_logprobs=2) for prompt in ([*start, 60, 1], start))
    assert [update.request for update in drain(engine)].count(bad) == 1 and "NaN" in str(bad.error)
    assert_prompt_scored(good, start, all_logprobs(pair(backend)[1], start))
    assert lm.generate([start], 2) == [good.completion()]
