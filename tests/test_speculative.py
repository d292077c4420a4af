"""Drafts change the work and not the result."""

from collections import Counter
from functools import cache

import pytest
import torch
from transformers.generation import PromptLookupCandidateGenerator

import helpers
from helpers.course.checks.props import recording
from helpers.course.tiny import plain_tokenizer, tiny_model
from helpers.decoding import speculative
from helpers.decoding.drafts import LookupDrafter, ModelDrafter, prompt_lookup
from helpers.decoding.engine import Engine
from helpers.decoding.request import Request
from helpers.decoding.sampling import Sampling
from tests.support import GPT2, SMOL, tiny_fast_lm, tiny_lm, user

PROMPTS = ["Hi", "Monday, Tuesday, Monday, Tuesday, Monday,", [user("Who are you? Who are you?")]]


@cache
def target(name):
    return tiny_fast_lm() if name == "fast" else tiny_lm(name)


def near_copy(**overrides):
    """A model that agrees with the tiny Llama on some tokens and not on others."""
    lm = tiny_lm(**overrides)
    head = lm.as_transformers().lm_head.weight.data
    head += 0.1 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    return lm


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "fast"])
@pytest.mark.parametrize("draft", ["lookup", near_copy()], ids=["lookup", "model"])
def test_greedy_output_is_identical(name, draft):
    lm = target(name)
    stop_id = lm.generate(PROMPTS[:1], 12)[0].token_ids[-1]
    for options in (
        {"max_new_tokens": [25, 1, 9]},
        {"max_new_tokens": 14, "repetition_penalty": 1.3, "stop_ids": [stop_id]},
    ):
        assert lm.generate(PROMPTS, draft=draft, **options) == lm.generate(PROMPTS, **options)


def test_a_good_draft_saves_passes_and_a_stop_string_inside_one_still_stops():
    lm, twin = target("llama"), tiny_lm()
    with recording(lm.as_transformers()) as fed:
        whole = lm.generate(["Hi"], 28, draft=twin)[0]
    assert len(fed) == 3 and len(whole.token_ids) == 28
    stop = lm.tokenizer.decode(whole.token_ids[5:8]).strip("\ufffd").partition("\ufffd")[0]
    assert lm.generate(["Hi"], 28, stop=[stop], draft=twin) == lm.generate(["Hi"], 28, stop=[stop])
    assert "".join(lm.stream("Hi", 28, draft=twin)) == whole.text


@pytest.mark.parametrize("name", ["llama", "fast"])
def test_a_chat_with_a_draft_keeps_both_caches(name):
    draft, plain, drafted = near_copy(), target(name).chat(), target(name).chat()
    for text in ["What is the capital of France?", "Hi", "Thanks"]:
        with recording(draft.as_transformers()) as fed:
            reply = drafted.send(text, 7, draft=draft)
        assert reply.token_ids == plain.send(text, 7).token_ids
    assert fed[0][1] < reply.prompt_tokens / 2


def test_a_chat_sets_its_draft_model_up_once(monkeypatch):
    draft, chat, made = near_copy(), target("llama").chat(), []
    new_cache = draft.backend.new_cache
    monkeypatch.setattr(draft.backend, "new_cache", lambda: made.append(None) or new_cache())
    for option in (draft, draft, None, draft):
        with recording(draft.as_transformers()) as fed:
            chat.send("Hi", 3, draft=option)
        assert bool(fed) == (option is draft)
    assert len(made) == 1


def test_a_draft_with_a_shorter_context_or_a_padded_head_is_used_while_it_can_be():
    lm = target("llama")
    for vocab_size in (len(lm.tokenizer), len(lm.tokenizer) + 9):
        draft = helpers.LanguageModel(tiny_model("gpt2", vocab_size, max_position_embeddings=8), lm.tokenizer)
        assert lm.generate(["Hi"], 12, draft=draft) == lm.generate(["Hi"], 12)


@pytest.mark.parametrize(
    ("draft", "message"), [(tiny_lm(tokenizer=plain_tokenizer()), "another vocabulary"), ("ngram", "'lookup'")]
)
def test_a_draft_that_cannot_work_is_refused(draft, message):
    with pytest.raises(helpers.UsageError, match=message):
        target("llama").generate(["Hi"], draft=draft)


@pytest.mark.parametrize("tokens", [[1, 2, 3, 4, 5, 1, 2], [7, 7, 7], [1, 2, 3], [5, 1, 2, 9, 1, 2], [1]])
def test_lookup_agrees_with_transformers_where_there_is_one_match(tokens):
    theirs = PromptLookupCandidateGenerator(torch.tensor([99]), 3, max_matching_ngram_size=2, max_length=99)
    assert prompt_lookup(tokens, 2, 3) == theirs.get_candidates(torch.tensor([tokens]))[0][0, len(tokens) :].tolist()


def test_lookup_prefers_the_latest_match():
    assert prompt_lookup([1, 2, 8, 1, 2, 9, 1, 2], 2, 1) == [9]


class Chain:
    """A backend whose next token depends on the last one alone, so that any sequence's probability is known."""

    block_size, short_context, context_length, vocab_size = None, None, 99, 3

    def __init__(self, transitions):
        self.probs = torch.tensor(transitions)

    def new_cache(self):
        return NoCache()

    def forward(self, _, feeds, last=1):
        (tokens,) = feeds.values()
        return self.probs[tokens[-last:]].log()[None]


class NoCache:
    reuse_prefix = num_reused = crop = free = lambda *_: 0


TARGET = Chain([[0.5, 0.3, 0.2], [0.2, 0.2, 0.6], [0.3, 0.4, 0.3]])
DRAFTERS = [LookupDrafter(), ModelDrafter(Chain([[0.2, 0.2, 0.6], [0.5, 0.3, 0.2], [0.3, 0.6, 0.1]]), 3)]
LIMIT = 54.1  # Chi-squared with 26 degrees of freedom, at p = 0.001.


def chi_squared(drafter, samples=1000):
    seen = Counter()
    for seed in range(samples):
        request = Request([0, 1, 0, 1, 0], 3, sampling=Sampling(temperature=1.0), seed=seed)
        engine = Engine(TARGET)
        engine.add(request, drafter)
        while engine.num_requests:
            engine.step()
        seen[tuple(request.reply)] += 1
    due = {
        (a, b, c): samples * float(TARGET.probs[0, a] * TARGET.probs[a, b] * TARGET.probs[b, c])
        for a, b, c in torch.cartesian_prod(*[torch.arange(3)] * 3).tolist()
    }
    return sum((seen[reply] - count) ** 2 / count for reply, count in due.items())


@pytest.mark.parametrize("drafter", DRAFTERS, ids=["lookup", "model"])
def test_samples_have_the_targets_distribution(drafter):
    assert chi_squared(drafter) < LIMIT


@pytest.mark.parametrize("drafter", DRAFTERS, ids=["lookup", "model"])
@pytest.mark.parametrize(
    ("rule", "wrong"),
    [("acceptance_probability", lambda *_: torch.tensor(1.0)), ("leftover", lambda target, drafted: target)],
)
def test_a_wrong_rule_fails_that_test(monkeypatch, drafter, rule, wrong):
    monkeypatch.setattr(speculative, rule, wrong)
    assert chi_squared(drafter) > LIMIT


@pytest.mark.slow
def test_on_real_models():
    smol, gpt2 = helpers.load(SMOL, dtype="float32", fast=True), helpers.load(GPT2, dtype="float32")
    chats = [[user("Repeat this exactly: The quick brown fox jumps over the lazy dog by the river.")]]
    assert smol.generate(chats, 24, draft="lookup") == smol.generate(chats, 24)
    with pytest.raises(helpers.UsageError, match="another vocabulary"):
        smol.generate(chats, draft=gpt2)
