"""Lessons 01 to 03."""

import random

import pytest
import torch
from transformers import TemperatureLogitsWarper

from helpers.course.checks import props
from helpers.course.checks.batching.reference import choose_pad_id, cut_replies, greedy_batch, left_pad
from helpers.course.checks.chat_templates.cases import LLAMA3, RENDER_HEADERS
from helpers.course.checks.chat_templates.reference import encode_once, encode_safely, fit_turns, render_headers
from helpers.course.checks.generation_loop.reference import best, generate_until, greedy_generate, to_probabilities
from helpers.course.tiny import llama3_tokenizer
from tests.support import solo_generate, user

both_models = pytest.mark.parametrize("model", [props.model("llama"), props.model("gpt2")], ids=["llama", "gpt2"])
PROMPTS = [[5], [6, 7, 0, 3], [4, 9]]
STOP_IDS = set(range(3, 32, 5))


@both_models
@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_loops_equal_generate(model, prompt):
    assert greedy_generate(model, prompt, 9) == solo_generate(model, prompt, 9, {99})
    reply, _ = generate_until(model, prompt, 9, STOP_IDS, best)
    assert reply == solo_generate(model, prompt, 9, STOP_IDS)


def test_temperature_is_transformers():
    logits = torch.randn(2, 9, generator=torch.Generator().manual_seed(0))
    expected = TemperatureLogitsWarper(0.6)(None, logits).softmax(-1)
    torch.testing.assert_close(to_probabilities(logits, 0.6), expected)


@both_models
def test_the_rectangle_and_its_replies_equal_generate(model):
    ids, mask = left_pad(PROMPTS, 1)
    theirs = model.generate(ids, attention_mask=mask, max_new_tokens=9, eos_token_id=sorted(STOP_IDS), pad_token_id=1)
    assert greedy_batch(model, ids, mask, 9, STOP_IDS, 1).equal(theirs)
    assert cut_replies(theirs, 4, STOP_IDS) == [solo_generate(model, p, 9, STOP_IDS) for p in PROMPTS]


def test_left_padding_is_the_tokenizers():
    tokenizer = llama3_tokenizer()
    pad_id = choose_pad_id(tokenizer, len(tokenizer))
    tokenizer.pad_token = tokenizer.eos_token
    theirs = tokenizer.pad({"input_ids": PROMPTS}, padding_side="left")
    assert [grid.tolist() for grid in left_pad(PROMPTS, pad_id)] == [theirs.input_ids, theirs.attention_mask]


@pytest.mark.parametrize("seed", range(10))
def test_rendering_and_encoding_equal_apply_chat_template(seed):
    messages, prompting = RENDER_HEADERS.draw(random.Random(seed))
    tokenizer = LLAMA3
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompting)
    assert render_headers(messages, prompting) == text
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_safely(tokenizer, messages) == ids
    assert encode_once(tokenizer, render_headers(messages, True)) == ids


def test_fitting_keeps_the_longest_ending_that_the_template_renders_within_budget():
    def count(messages):
        return len(LLAMA3.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    system, turn = [{"role": "system", "content": "Obey"}], [user("Hi"), {"role": "assistant", "content": "Hello"}]
    wanted = system + turn + [user("Thanks")]
    assert fit_turns(system + turn * 3 + [user("Thanks")], count(wanted) + 1, count) == wanted
