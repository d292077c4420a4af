"""`lm.score`, `logprobs` and prompts of token ids, against one plain pass of transformers."""

from functools import cache

import numpy as np
import pytest
import torch

import helpers
from helpers import UsageError
from helpers.course.tiny import chatml_tokenizer, plain_tokenizer
from helpers.decoding import teacher_forcing
from tests.backends import hf_models
from tests.backends.support import SHORT_CONTEXT, fast, random_tokens, variant
from tests.support import GPT2, SMOL, fast_copy, tiny_lm, user
from tests.test_text import sentencepiece_tokenizer

BACKENDS = ["transformers", "fast"]


@cache
def pair(backend):
    lm = tiny_lm()
    return (fast_copy(lm) if backend == "fast" else lm), lm.as_transformers()


@torch.no_grad()
def all_logprobs(model, ids):
    """Row i is the distribution of the token after ids[i]."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(dim=-1)


def assert_scored(score, model, whole):
    start = len(whole) - len(score.token_ids)
    table = all_logprobs(model, whole[:-1])[start - 1 :]
    expected = table[range(len(table)), whole[start:]].tolist()
    assert score.token_ids == whole[start:]
    assert score.logprobs == pytest.approx(expected, abs=1e-3)
    assert score.logprob == pytest.approx(sum(score.logprobs))
    assert score.greedy == (table.argmax(dim=-1).tolist() == score.token_ids)


def watch_passes(lm, monkeypatch):
    """Record the tokens fed and the positions with logits, for each pass."""
    passes, forward = [], lm.backend.forward

    def watched(cache, feeds, last=1):
        passes.append((sum(map(len, feeds.values())), last * len(feeds)))
        return forward(cache, feeds, last)

    monkeypatch.setattr(lm.backend, "forward", watched)
    return passes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("prompt", ["The capital of France is", "The capital of France is ", "The capi", ""])
def test_a_prompt_and_its_continuation_are_scored_as_one_text(backend, prompt):
    lm, model = pair(backend)
    continuations = ["Paris", " Paris", "tal", "Paris. There are 24 hours", "!", "日本", "Paris"]
    for text, score in zip(continuations, lm.score(prompt, continuations), strict=True):
        assert_scored(score, model, lm.tokenizer.encode(prompt + text))
        assert lm.tokenizer.decode(score.token_ids).endswith(text)


def test_a_token_that_spans_the_join_is_scored_whole():
    lm, _ = pair("transformers")
    spanning, apart = lm.score("France is ", ["Paris", "日"])
    assert lm.tokenizer.convert_ids_to_tokens(spanning.token_ids) == ["ĠParis"]
    assert lm.tokenizer.decode(apart.token_ids) == "日"
    assert spanning.logprob == pytest.approx(lm.score("France is", [" Paris"])[0].logprob, abs=1e-4)


def test_with_no_bos_the_first_token_follows_the_end_of_a_text():
    lm = tiny_lm(tokenizer=plain_tokenizer())
    for prompt, text in [("", "Hello there"), ("T", "he capital")]:
        (score,) = lm.score(prompt, [text])
        assert score.token_ids == lm.tokenizer.encode(prompt + text)
        assert_scored(score, lm.as_transformers(), [lm.tokenizer.eos_token_id, *score.token_ids])


def test_after_messages_a_continuation_starts_the_reply_and_stays_text():
    lm = tiny_lm(tokenizer=chatml_tokenizer())
    rendered = lm.tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False)
    plain, forged = lm.score([user("Hi")], ["\nParis", "<|im_end|>"])
    assert_scored(plain, lm.as_transformers(), lm.tokenizer.encode(rendered + "\nParis"))
    assert lm.tokenizer.decode(forged.token_ids) == "<|im_end|>"
    assert lm.tokenizer.eos_token_id not in forged.token_ids


def test_text_after_token_ids_gains_no_space():
    lm = tiny_lm(tokenizer=sentencepiece_tokenizer())
    scores = lm.score(lm.tokenizer.encode("Hi"), ["a", " a"])
    assert [lm.tokenizer.convert_ids_to_tokens(score.token_ids) for score in scores] == [["a"], ["▁a"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_greedy_reply_scores_as_greedy(backend):
    lm, _ = pair(backend)
    reply = lm.generate(["Hello"], 5)[0].token_ids
    assert [score.greedy for score in lm.score("Hello", [reply, [*reply[:-1], reply[-1] + 1]])] == [True, False]


@pytest.mark.parametrize("backend", BACKENDS)
def test_continuations_share_the_prompts_cache(backend, monkeypatch):
    lm, model = pair(backend)
    lm.backend.forget_prefixes()
    passes = watch_passes(lm, monkeypatch)
    prompt, continuations = random_tokens(96), [[7], [8], [9, 1, 2], [9, 3], [4, 5, 6]]
    seen = []
    hook = model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True)
    scores = lm.score(prompt, continuations)
    hook.remove()
    assert passes == [(96, 1), (6, 6)]
    assert sum(ids.numel() for ids in seen) == (102 if backend == "transformers" else 0)
    for tokens, score in zip(continuations, scores, strict=True):
        assert_scored(score, model, prompt + tokens)
    lm.score(prompt[:80], [[1]])  # And a later call starts from what this one left.
    assert passes[-1][0] <= 16


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_eight_thousand_tokens_never_have_all_their_logits_at_once(backend, monkeypatch):
    reference = tiny_lm(max_position_embeddings=8192)
    lm = fast_copy(reference) if backend == "fast" else reference
    passes = watch_passes(lm, monkeypatch)
    tokens = random_tokens(8001)
    (score,) = lm.score(tokens[:1], [tokens[1:]])
    assert max(num_logits for _, num_logits in passes) == 256
    assert sum(num_fed for num_fed, _ in passes) == 8000
    assert_scored(score, reference.as_transformers(), tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted((hf_models.WITH_STATES | hf_models.WITHOUT_STATES).keys() - {"phi3"}))
def test_every_kind_of_cache_scores_in_groups_and_in_chunks(name, monkeypatch):
    monkeypatch.setattr(teacher_forcing, "MAX_LOGITS", 8)
    model = hf_models.build(name)
    lm = helpers.LanguageModel(model, plain_tokenizer())
    prompt = random_tokens(36)
    continuations = [random_tokens(length, seed) for seed, length in enumerate([2, 11, 1, 2, 4, 3, 10, 4])]
    for tokens, score in zip(continuations, lm.score(prompt, continuations), strict=True):
        assert_scored(score, model, prompt + tokens)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("room", [3, 1, 0, -1])
def test_under_longrope_each_token_is_scored_as_decoding_would(backend, room):
    model = variant("phi4")
    lm = helpers.LanguageModel(model, plain_tokenizer())
    if backend == "fast":
        lm.backend = fast(model)
    prompt = random_tokens(SHORT_CONTEXT - room)
    continuations = [random_tokens(length, seed) for seed, length in enumerate([2, 2, 4, 7, 5])]
    for tokens, score in zip(continuations, lm.score(prompt, continuations), strict=True):
        expected = [float(all_logprobs(model, prompt + tokens[:i])[-1, token]) for i, token in enumerate(tokens)]
        assert score.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_is_an_error_and_not_a_score(backend):
    lm = tiny_lm()
    lm.as_transformers().get_input_embeddings().weight.data[7] = torch.nan
    lm = fast_copy(lm) if backend == "fast" else lm
    with pytest.raises(UsageError, match="NaN"):
        lm.score([5, 6], [[8, 9], [7, 1]])
    assert lm.score([5, 6], [[8, 9]])[0].logprob < 0


@pytest.mark.parametrize(
    ("prompt", "continuations", "message"),
    [
        ("Hi", " there", r"write score\(prompt, \[continuation\]\)"),
        ("Hi", ["a", ""], "Continuation 1: the continuation adds no token"),
        ("Hi", [3], "pass a string, or a list of token ids"),
        ("Hi", [[3, -100]], "no token id is negative"),
        ([3, 10**6], ["a"], "the prompt holds token 1000000"),
        ("Hi", [[3] * 300], "score a long text in windows"),
        ("Hi", ["word " * 10**6], "over 5,000,000 characters"),
        (["Hi", "Ho"], ["a"], "message 0"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_to_score_is_named(prompt, continuations, message):
    with pytest.raises(UsageError, match=message):
        pair("transformers")[0].score(prompt, continuations)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 2.0, "top_k": 5, "repetition_penalty": 2.0}, {"regex": "[a-z]{30}"}, {"draft": "itself"}],
)
def test_logprobs_are_the_models_own_whatever_chose_the_token(backend, options):
    lm, model = pair(backend)
    options = options | {"seed": 0, "logprobs": 3} | ({"draft": lm} if "draft" in options else {})
    prompt = lm.tokenizer.encode("Hello there")
    completion, _ = lm.generate([prompt, "A neighbour"], 8, **options)
    assert [entry.token_id for entry in completion.logprobs] == completion.token_ids != []
    table = all_logprobs(model, prompt + completion.token_ids)[len(prompt) - 1 :]
    for entry, row in zip(completion.logprobs, table, strict=False):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-3)
        assert entry.top == pytest.approx({int(token): float(row[token]) for token in row.topk(3).indices}, abs=1e-3)
    streamed = [entry.token_id for piece in lm.stream(prompt, 8, **options) for entry in piece.logprobs]
    assert streamed == completion.token_ids


def test_logprobs_come_only_when_asked_for_and_in_a_chat_too():
    lm, _ = pair("transformers")
    assert lm.generate(["Hi"], 2)[0].logprobs is None
    assert [entry.top for entry in lm.chat().send("Hi", 2, logprobs=0).logprobs] == [{}, {}]
    for bad in (True, -1, 1001, "5"):
        with pytest.raises(UsageError, match="how many of the best tokens"):
            lm.generate(["Hi"], logprobs=bad)


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor])
def test_token_ids_are_a_prompt_as_they_stand(convert):
    lm, _ = pair("transformers")
    ids = lm.tokenizer.encode("Hello there")
    assert lm.generate([convert(ids)], 6) == lm.generate(["Hello there"], 6)
    assert lm.generate([convert(ids[1:])], 1)[0].prompt_tokens == len(ids) - 1  # No BOS is added.


@pytest.mark.parametrize(
    ("prompts", "message"),
    [([[5, -1]], "negative"), ([[5, 2.5]], "whole numbers"), ([[5] * 256], "256 tokens"), ([5, 6], r"\[prompt\]")],
)
def test_bad_token_ids_are_named(prompts, message):
    with pytest.raises(UsageError, match=message):
        pair("transformers")[0].generate(prompts)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_score_as_transformers_does(name):
    lm = helpers.load(name, device="cpu")
    prompt, continuations = "The capital of France is ", ["Paris", "Rome, I think", "1"]
    scores = lm.score(prompt, continuations)
    for text, score in zip(continuations, scores, strict=True):
        assert_scored(score, lm.as_transformers(), lm.tokenizer.encode(prompt + text))
    assert lm.tokenizer.decode(scores[0].token_ids) == " Paris"
