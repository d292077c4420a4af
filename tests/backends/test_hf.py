"""The transformers backend on models whose caches, masks or positions are not Llama's."""

import pytest
import torch
from helpers.decoding.loop import decode

import helpers
from helpers.backends.hf import TransformersBackend
from helpers.course.tiny import ARCHITECTURES, tiny_model
from helpers.decoding.request import Request
from tests.backends.support import assert_logits, random_tokens

SMALL = ARCHITECTURES["llama"] | {"head_dim": 8, "pad_token_id": 0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}
SETTINGS = {
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": {"attention_chunk_size": 6, "intermediate_size_mlp": 64, "num_local_experts": 2},
    "mpt": {"max_seq_len": 64},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
}


@pytest.fixture
def model(request, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, request.param, SMALL | SETTINGS[request.param])
    return tiny_model(request.param, 50)


@torch.no_grad()
def reply_without_a_cache(model, prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("model", ["gemma3_text", "llama4_text", "mpt", "phi3"], indirect=True)
def test_batches_and_crops_equal_runs_without_a_cache(model):
    backend = TransformersBackend(model)
    requests = [Request(random_tokens(length, seed=length), 10) for length in (20, 12, 9, 3)]
    list(decode(backend, requests))
    assert [r.reply for r in requests] == [reply_without_a_cache(model, r.prompt, 10) for r in requests]

    cache, tokens = backend.new_cache(), random_tokens(24)
    for length in (15, 16, 17, 18, 10, 24):
        kept = backend.crop(cache, 0, length - 1)
        assert_logits(backend.forward(cache, {0: tokens[kept:length]})[0], model, tokens[:length])


@pytest.mark.parametrize("model", ["lfm2", "mamba", "recurrent_gemma"], indirect=True)
def test_a_model_with_other_state_than_keys_and_values_is_refused(model):
    with pytest.raises(helpers.UsageError, match="plain KV cache"):
        TransformersBackend(model)


@pytest.mark.parametrize("model", ["mpt"], indirect=True)
def test_mpts_context_is_found_under_its_own_name(model):
    del model.config.max_position_embeddings
    assert TransformersBackend(model).context_length == 64


def test_a_model_that_the_user_wrapped_in_an_alora_is_refused():
    import peft

    settings = peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[10, 11], task_type="CAUSAL_LM")
    with pytest.raises(helpers.UsageError, match="aLoRA"):
        TransformersBackend(peft.get_peft_model(tiny_model(), settings))
