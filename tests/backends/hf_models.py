"""Tiny models whose caches, masks or positions are not Llama's, and a way to run them on token ids."""

from unittest import mock

import torch

from helpers.course.tiny import ARCHITECTURES, tiny_model
from helpers.decoding.engine import Engine
from helpers.decoding.request import Request

SMALL = ARCHITECTURES["llama"] | {"head_dim": 8, "pad_token_id": 0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
WITH_STATES = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},  # A bias lets padding into the state.
    "granitemoehybrid": MAMBA_2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 64},
    "mamba": {"state_size": 4, "use_bias": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "rwkv": {},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
}
WITHOUT_STATES = {
    "llama": {},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": {
        "attention_chunk_size": 6,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
        "no_rope_layers": [1, 0],
        "floor_scale": 12,
    },
    "mpt": {"max_seq_len": 64},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "trocr": {"decoder_ffn_dim": 32},  # It takes no position ids, and so numbers the columns.
}


def build(name, vocab_size=50, **overrides):
    with mock.patch.dict(ARCHITECTURES, {name: SMALL | (WITH_STATES | WITHOUT_STATES)[name]}):
        return tiny_model(name, vocab_size, **overrides)


def run(backend, prompts, max_new_tokens=4, drafter=None):
    """Run prompts through the engine, and return their requests."""
    engine = Engine(backend)
    requests = [Request(prompt, max_new_tokens) for prompt in prompts]
    for request in requests:
        engine.add(request, drafter)
    while engine.num_requests:
        engine.step()
    assert [request.error for request in requests if request.error] == []
    return requests


@torch.no_grad()
def next_logits(model, tokens):
    """transformers' logits for the next token, computed with no cache and no padding."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def reply_without_a_cache(model, prompt, length=4):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(int(next_logits(model, tokens).argmax()))
    return tokens[len(prompt) :]
