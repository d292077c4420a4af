"""Lesson 14's references against transformers' `generate` and the tokenizer's own decoding."""

from collections import deque

import pytest
import torch

from helpers.course.checks.your_engine.reference import packed_attention, send, serve, stream_text
from helpers.course.engine import Request
from helpers.course.narrow import with_narrow_weights
from helpers.course.short_decoder import ShortDecoder
from helpers.course.tiny import chatml_tokenizer, tiny_model
from helpers.course.widgets.your_engine import counting

PROMPTS = [[1, 2, 3, 4], [1, 2, 3, 9, 9, 9], [7], [1, 2, 3, 4], [1, 2]]


def generated(model, prompt, limit, end=None):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False, eos_token_id=end)
    return [token for token in output[0, len(prompt) :].tolist() if token != end]


def served(model, requests, kept, batch_size, stop_ids=frozenset()):
    list(serve(ShortDecoder(model, packed_attention), requests, kept, batch_size, stop_ids))
    return [request.reply for request in requests]


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("keep", [0, 1, 8])
def test_the_engine_says_what_generate_says(batch_size, keep):
    model = tiny_model()
    end = generated(model, PROMPTS[0], 4)[-1]
    requests = [Request(prompt, 9 - index) for index, prompt in enumerate(PROMPTS)]
    expected = [generated(model, request.prompt, request.max_new_tokens, end) for request in requests]
    assert served(model, requests, deque(maxlen=keep), batch_size, {end}) == expected


def test_a_chat_gets_generates_replies_and_does_not_compute_its_history_again():
    tokenizer = chatml_tokenizer()
    model, kept, messages = tiny_model(vocab_size=len(tokenizer)), deque(), [{"role": "system", "content": "Be brief"}]

    def encode(chat):
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def complete(prompt):
        return tokenizer.decode(served(model, [Request(prompt, 3)], kept, 1)[0], skip_special_tokens=True)

    earlier = 0
    for text in ["Hi!", "Who are you?", "Thanks"]:
        prompt = encode([*messages, {"role": "user", "content": text}])
        with counting(model) as fed:
            reply = send(messages, text, encode, complete, 1000)
        assert reply == tokenizer.decode(generated(model, prompt, 3), skip_special_tokens=True)
        assert fed[0] <= len(prompt) - earlier
        earlier = len(prompt)


@pytest.mark.parametrize("stop", ["day, Fri", "本", "never"])
def test_a_stream_joins_to_the_decoded_text(stop):
    tokenizer, text = chatml_tokenizer(), "é 日本語 🙂 Thursday, Friday"
    assert "".join(stream_text(tokenizer, iter(tokenizer.encode(text)), [stop])) == text.partition(stop)[0]


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_narrow_weights_lose_nothing_and_leave_the_model_alone(stored):
    model, ids = tiny_model(attention_bias=True), torch.tensor(PROMPTS[:1])
    for weight in model.parameters():
        weight.data = weight.data.to(stored).float()
    narrow = with_narrow_weights(model)
    with torch.no_grad():
        torch.testing.assert_close(narrow(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    assert type(model.lm_head) is torch.nn.Linear and narrow.lm_head.linear.weight.dtype == stored
