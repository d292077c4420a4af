"""`generate` and `stream` against transformers, and against themselves in other batches."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers import RepetitionPenaltyLogitsProcessor as Penalty

import helpers
from helpers.course.checks.props import recording
from helpers.course.tiny import ARCHITECTURES, chatml_tokenizer, plain_tokenizer, tiny_model
from helpers.decoding.request import Request
from helpers.decoding.sampler import Sampler
from helpers.decoding.sampling import Sampling, process_logits
from helpers.text.templates import Template
from tests.support import solo_generate, tiny_lm, user

shared_lm = cache(tiny_lm)
PROMPTS = ["Hi", "The capital of France is Paris, and of Italy?", [user("Who are you?")], "Monday, Tuesday"]
texts = st.lists(st.sampled_from(["Hi", " there", " Paris", "\n", "é", "<|eot_id|>"]), min_size=1, max_size=9).map(
    "".join
)


def theirs(lm, prompt, max_new_tokens, **options):
    template = Template(lm.tokenizer)
    return solo_generate(lm.as_transformers(), template.encode(prompt), max_new_tokens, template.end_ids, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("penalty", [None, 1.7])
def test_a_ragged_batch_equals_transformers_solo_runs(architecture, penalty):
    lm, limits = shared_lm(architecture), [14, 3, 20, 9]
    completions = lm.generate(PROMPTS, limits, repetition_penalty=penalty)
    expected = [theirs(lm, *row, repetition_penalty=penalty) for row in zip(PROMPTS, limits, strict=True)]
    assert [completion.token_ids for completion in completions] == expected


@pytest.mark.parametrize("settings", [{"alibi": True, "multi_query": False}, {"new_decoder_architecture": True}])
def test_falcons_other_layouts(settings):
    lm = tiny_lm("falcon", **settings)
    assert [c.token_ids for c in lm.generate(PROMPTS, 8)] == [theirs(lm, prompt, 8) for prompt in PROMPTS]


@given(st.sampled_from(list(ARCHITECTURES)), st.lists(texts, min_size=2, max_size=5, unique=True), st.data())
def test_batch_size_order_and_neighbours_change_nothing(architecture, prompts, data):
    lm = shared_lm(architecture)
    sampled = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.3, "seed": 7}
    options = data.draw(st.sampled_from([{}, sampled])) | {"max_new_tokens": 6, "stop_ids": range(0, 400, 9)}
    alone = {prompt: lm.generate([prompt], **options)[0] for prompt in prompts}
    shuffled = data.draw(st.permutations(prompts))
    batched = lm.generate(shuffled, batch_size=data.draw(st.integers(1, 5)), **options)
    assert batched == [alone[prompt] for prompt in shuffled]


def test_copies_of_a_prompt_get_different_samples_unless_given_the_same_seed():
    lm, options = shared_lm(), {"max_new_tokens": 8, "temperature": 1.0}
    copies = lm.generate(["Hi"] * 10, seed=1, **options)
    assert len({tuple(c.token_ids) for c in copies}) == 10
    assert lm.generate(["Hi", "Yo", "Hi"], seed=1, batch_size=1, **options)[::2] == copies[:2]
    first, other, again = lm.generate(["Hi"] * 3, seed=[1, 2, 1], **options)
    assert first == again == copies[0] != other


def test_with_no_seed_torchs_generator_decides():
    def sample():
        return shared_lm().generate(["Hi"], 8, temperature=1.0)

    torch.manual_seed(0)
    first, second = sample(), sample()
    torch.manual_seed(0)
    assert sample() == first != second


@given(
    st.integers(0, 999), st.sampled_from([None, 1, 20]), st.sampled_from([None, 0.3, 0.9]), st.sampled_from([None, 0.1])
)
def test_the_distribution_is_transformers_with_no_hidden_default(seed, top_k, top_p, min_p):
    logits, seen = torch.randn(200, generator=torch.Generator().manual_seed(seed)) * 2, [3, 3, 150, 7]
    optional = [(TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p), (MinPLogitsWarper, min_p)]
    steps = [Penalty(1.4), TemperatureLogitsWarper(0.7), *(step(value) for step, value in optional if value)]
    expected = LogitsProcessorList(steps)(torch.tensor([seen]), logits[None].clone())[0]
    is_seen = torch.zeros(200, dtype=torch.bool).index_fill(0, torch.tensor(seen), True)
    samplings = [Sampling(), Sampling(0.7, top_k, top_p, min_p, 1.4), Sampling(2.0, 5, 0.5, 0.2, 3.0)]
    actual = process_logits(logits.expand(3, -1), samplings, is_seen.expand(3, -1))
    torch.testing.assert_close(actual[:2], torch.stack([logits, expected]))


def test_samples_follow_the_softmax():
    probs, request = torch.tensor([0.5, 0.3, 0.15, 0.05]), Request([0], 1, sampling=Sampling(temperature=1.0))
    samples = Sampler().sample(probs.log().expand(4000, -1), [request] * 4000)
    counts = torch.bincount(torch.tensor([sample.token_id for sample in samples]))
    assert ((counts - 4000 * probs) ** 2 / (4000 * probs)).sum() < 16.3  # Chi-squared, 3 degrees, p = 0.001.


def test_each_token_is_fed_once_and_finished_rows_are_dropped():
    lm = shared_lm()
    with recording(lm.as_transformers()) as fed:
        completions = lm.generate(["Hi", "Monday, Tuesday"], [2, 4])
    assert [list(shape) for shape in fed] == [[2, completions[1].prompt_tokens], [2, 1], [1, 1], [1, 1]]


def test_prefill_makes_logits_for_one_position():
    lm, widths = shared_lm(), []
    with lm.as_transformers().lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1])):
        lm.generate([PROMPTS[1]], 2)
    assert widths == [1, 1]


def test_end_tokens_are_the_union_of_every_source():
    said = shared_lm().generate(["Hi"], 6)[0].token_ids
    assert len({said[1], said[4], said[5], said[0]}) == 4
    lm = tiny_lm()
    lm.as_transformers().generation_config.eos_token_id = [said[4]]
    lm = helpers.LanguageModel(lm.as_transformers(), lm.tokenizer)
    assert [
        (c.token_ids, c.finish_reason)
        for ids in ([], [said[1]], [said[5]])
        for c in lm.generate(["Hi"], 6, stop_ids=ids)
    ] == [
        (said[:4], "stop"),
        (said[:1], "stop"),
        (said[:4], "stop"),
    ]


@pytest.mark.parametrize("terminator", ["<|eot_id|>", "<|end_of_text|>"])
def test_the_llama_3_1_case(terminator):
    lm = tiny_lm()
    system = {"role": "system", "content": "You are a pirate."}
    chats = [[system, user("Who are you?")], [system, user("What is the capital of France, and of Italy?")]]
    options = {"max_new_tokens": 30, "temperature": 0.6, "top_p": 0.9, "seed": 0}
    head = lm.as_transformers().lm_head.weight
    with torch.no_grad():  # Make the model say the terminator where it would have said its fourth token.
        head[lm.tokenizer.convert_tokens_to_ids(terminator)] = 3 * head[lm.generate(chats, **options)[0].token_ids[3]]
    completions = lm.generate(chats, **options)
    assert completions == [lm.generate([chat], **options)[0] for chat in chats]
    assert completions[0].finish_reason == "stop" and len(completions[0].token_ids) <= 3
    assert lm.tokenizer.pad_token is None


def test_a_pad_token_that_is_also_real_is_not_masked():
    lm, chats = tiny_lm(tokenizer=chatml_tokenizer()), [[user("Hi")], [user("What is the capital of France?")]]
    assert [c.token_ids for c in lm.generate(chats, 8)] == [theirs(lm, chat, 8) for chat in chats]


def test_the_users_objects_are_left_as_they_were():
    tokenizer = plain_tokenizer()
    model = tiny_model("gpt2", len(tokenizer)).train()
    before = copy.deepcopy((tokenizer.init_kwargs, tokenizer.special_tokens_map, tokenizer.padding_side, model.config))
    replies = helpers.LanguageModel(model, tokenizer).generate(["Hi", "Hi there"], 8)
    assert all(module.training for module in model.modules())
    assert (tokenizer.init_kwargs, tokenizer.special_tokens_map, tokenizer.padding_side, model.config) == before
    assert replies == helpers.LanguageModel(model.eval(), tokenizer).generate(["Hi", "Hi there"], 8), "dropout was on"
    model(torch.tensor([[1, 2]])).logits.sum().backward()


def test_a_reply_ends_at_the_context_while_its_neighbour_goes_on():
    lm = tiny_lm("gpt2", max_position_embeddings=32)
    prompts = [" Paris" * 28, "Hi"]
    for prompt, completion in zip(prompts, lm.generate(prompts, 100), strict=True):
        assert (completion.prompt_tokens + len(completion.token_ids), completion.finish_reason) == (32, "length")
        assert completion.token_ids == theirs(lm, prompt, len(completion.token_ids))


@given(st.integers(0, 99), st.data())
def test_a_stream_joins_to_the_text_and_both_end_at_a_stop_string(seed, data):
    lm, options = shared_lm(), {"max_new_tokens": 12, "temperature": 1.0, "seed": seed}
    whole = lm.generate(["Hi"], **options)[0]
    assert whole.text == lm.tokenizer.decode(whole.token_ids, skip_special_tokens=True)
    start = data.draw(st.integers(0, len(whole.text)))
    stop = whole.text[start : start + 3].partition("\ufffd")[0] or "never said"
    cut = lm.generate(["Hi"], stop=[stop], **options)[0]
    assert cut.text == whole.text.partition(stop)[0] == "".join(lm.stream("Hi", stop=[stop], **options))
    assert cut.finish_reason == ("stop" if stop in whole.text else whole.finish_reason)


def test_the_prompt_never_triggers_a_stop():
    whole = shared_lm().generate(["Paris"], 5)[0]
    assert shared_lm().generate(["Paris"], 5, stop=["Paris", "is" + whole.text[:1]])[0] == whole


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["Hi", ""], {}, "Row 1: the prompt is empty"),
        ([[]], {}, "Row 0: the prompt is empty"),
        (["Hi", [{"role": "usr", "content": "Hi"}]], {}, "Row 1: message 0 has the role 'usr'; use one of .*user"),
        ([[{"role": "user"}]], {}, "Row 0: message 0 .* write it as"),
        ([[user(None)]], {}, "content of message 0 is a NoneType"),
        ([user("Hi")], {}, "Row 0: a prompt can't be a dict"),
        (["Hi\ud83d"], {}, "surrogate"),
        ([" Paris" * 300], {}, "Row 0: the prompt has 301 tokens, and the context holds 256"),
        ("Hi", {}, r"generate\(\[prompt\]\)"),
        (user("Hi"), {}, r"got a dict.*generate\(\[\[message\]\]\)"),
        (["Hi"], {"temperature": -1}, "temperature is -1"),
        (["Hi"], {"temperature": float("nan")}, "temperature is nan"),
        (["Hi"], {"top_p": 90}, "top_p is 90"),
        (["Hi"], {"top_k": 0}, "top_k is 0"),
        (["Hi"], {"min_p": 2}, "min_p is 2"),
        (["Hi"], {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (["Hi", "Yo"], {"max_new_tokens": [3, 0]}, "Row 1: max_new_tokens is 0"),
        (["Hi", "Yo"], {"seed": [1]}, "1 values for 2 prompts"),
        (["Hi"], {"seed": "one"}, "seed is 'one'"),
        (["Hi"], {"stop": [""]}, "stop is"),
        (["Hi"], {"stop_ids": ["\n"]}, "stop_ids is"),
        (["Hi"], {"batch_size": 0}, "batch_size is 0"),
        (["Hi"], {"template": "chatml"}, "template is 'chatml'"),
    ],
)
def test_bad_input_is_named_before_any_work(prompts, options, message):
    with recording(shared_lm().as_transformers()) as fed, pytest.raises(helpers.UsageError, match=message):
        shared_lm().generate(prompts, **options)
    assert not fed


def test_a_stream_refuses_bad_input_when_it_is_made():
    with pytest.raises(helpers.UsageError, match="empty"):
        shared_lm().stream("")


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "top_k": 5}])
def test_nan_logits_are_reported_and_not_decoded(options):
    lm = tiny_lm()
    lm.as_transformers().model.norm.weight.data[0] = torch.nan
    with pytest.raises(helpers.UsageError, match="NaN"):
        lm.generate(["Hi"], 2, **options)


def test_no_prompts_give_no_completions():
    assert shared_lm().generate([]) == []
