import pytest
import torch

import helpers
from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.batch import MAX_STEP_TOKENS
from helpers.course.tiny import tiny_model
from helpers.quant.w8 import dequantize, quantize
from tests.backends.support import CPU, VARIANTS, assert_logits, assert_rows_come_and_go, fast, random_tokens, variant
from tests.support import save_tiny, user


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(name):
    model = variant(name)
    assert_rows_come_and_go(fast(model), model)


@pytest.mark.parametrize("last", [1, 5, MAX_STEP_TOKENS + 1])
def test_long_feeds_take_several_steps(last):
    model = variant("llama3", max_position_embeddings=2048)
    backend = fast(model)
    feeds = {0: random_tokens(2 * MAX_STEP_TOKENS + 2), 1: random_tokens(last, seed=1)}
    logits = backend.forward(backend.new_cache(), feeds, last)
    assert logits.shape == (2, last, 50)
    for row, tokens in feeds.items():
        assert_logits(logits[row], model, tokens)


def test_crop_undoes_an_interrupted_forward(monkeypatch):
    model = variant("mistral")
    backend, tokens = fast(model), random_tokens(40)
    cache, step = backend.new_cache(), backend.step
    backend.forward(cache, {0: tokens[:20]})

    def interrupted(pool, batch):
        step(pool, batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, "step", interrupted)
        backend.forward(cache, {0: random_tokens(60, seed=1), 1: [1, 2]})
    assert (cache.crop(0, 99), cache.crop(1, 99), cache.crop(0, 13)) == (20, 0, 13)
    assert len(backend.store.allocator.ref_counts) == 1
    assert_logits(backend.forward(cache, {0: tokens[13:]})[0], model, tokens)


def test_caches_are_independent():
    model = variant("llama2")
    backend = fast(model)
    first, second = backend.new_cache(), backend.new_cache()
    backend.forward(first, {0: [1, 2, 3]})
    backend.forward(second, {0: [4, 5, 6, 7]})
    assert_logits(backend.forward(first, {0: [8]})[0], model, [1, 2, 3, 8])


def test_a_cache_of_another_model_is_refused():
    first, second = fast(variant("llama2")), fast(variant("llama2", seed=1))
    with pytest.raises(helpers.UsageError, match="another model"):
        first.forward(second.new_cache(), {0: [1]})


@pytest.mark.parametrize(
    ("feeds", "last", "message"),
    [
        ({}, 1, "feed each sequence"),
        ({0: []}, 1, "feed each sequence"),
        ({0: [1, 2]}, 3, "last 3"),
        ({0: [1]}, 0, "last is 0"),
        ({0: [50]}, 1, "outside 0 to 49"),
        ({0: [-1]}, 1, "outside 0 to 49"),
        ({0: [1] * 257}, 1, "257 tokens, and the limit is 256"),
    ],
)
def test_bad_feeds_are_refused(feeds, last, message):
    backend = fast(variant("llama2"))
    with pytest.raises(helpers.UsageError, match=message):
        backend.forward(backend.new_cache(), feeds, last)


@pytest.mark.parametrize(
    ("architecture", "settings", "quant", "message"),
    [
        ("gpt2", {}, None, "not the gpt2 architecture"),
        ("llama", {"hidden_act": "gelu"}, None, "gelu"),
        ("gemma3_text", {"use_bidirectional_attention": True}, None, "bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, None, "soft-capped"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, None, "dynamic"),
        ("llama", {}, "int8", "w8"),
    ],
)
def test_other_models_are_refused_by_name(architecture, settings, quant, message):
    with pytest.raises(helpers.UsageError, match=message):
        fast(tiny_model(architecture, **settings), quant)


@pytest.mark.parametrize("name", ["llama3", "odd", "gemma3 capped", "phi4"])
def test_w8_equals_transformers_on_the_rounded_weights(name):
    model = variant(name)
    backend = fast(model, "w8")
    for linear in model.modules():
        if isinstance(linear, torch.nn.Linear):
            rounded = dequantize(*quantize(linear.weight.data))
            assert 0 < (rounded - linear.weight).abs().max() <= linear.weight.abs().max() / 250
            linear.weight.data.copy_(rounded)
    assert_rows_come_and_go(backend, model)


def test_zero_weights_quantize_to_zero():
    assert not dequantize(*quantize(torch.zeros(2, 40))).any()


@pytest.mark.parametrize("name", ["qwen2", "gemma3"])
def test_bfloat16_stays_near(name):
    model = variant(name)
    assert_rows_come_and_go(FastBackend.from_transformers(model, CPU, torch.bfloat16), model, atol=0.8)


def test_batches_streams_and_chats_work(tmp_path):
    ours, theirs = helpers.load(save_tiny(tmp_path), fast=True, device="cpu"), helpers.load(tmp_path, device="cpu")
    prompts = ["Hi", "What is the capital of France?", [user("Who are you?")]]
    expected = [reply.text for reply in theirs.generate(prompts, [3, 20, 9])]
    assert [reply.text for reply in ours.generate(prompts, [3, 20, 9], batch_size=2)] == expected
    assert "".join(ours.stream(prompts[1], 20)) == expected[1]
    chats = ours.chat(), theirs.chat()
    for chat in chats:
        chat.send("Hello", max_new_tokens=5)
        chat.send("Thanks", max_new_tokens=5)
    assert chats[0].messages == chats[1].messages
