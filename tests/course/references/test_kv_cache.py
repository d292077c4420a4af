"""Lesson 04's references against torch and transformers, and its calculator."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from helpers.backends.hf.backend import TransformersBackend
from helpers.course.checks.kv_cache import cases, reference
from helpers.course.checks.kv_cache.props import DECODER
from helpers.course.model_configs import CONFIGS
from helpers.course.short_decoder import attend, causal_mask, rotate
from helpers.course.tiny import tiny_model
from helpers.course.widgets.kv_cache import PARAMETERS, memory_calculator
from tests.support import solo_generate


def test_rotate_is_transformers_rotation():
    rotary = DECODER.model.model.rotary_emb
    x, positions = torch.randn(2, 4, 3, 8, generator=torch.Generator().manual_seed(0)), torch.arange(17, 20)
    expected, _ = apply_rotary_pos_emb(x, x, *rotary(x, positions[None]))
    torch.testing.assert_close(rotate(x, positions, rotary.inv_freq), expected)


def test_attend_under_the_causal_mask_is_torchs_attention():
    for queries, keys, values, _ in cases.ATTEND.cases("test"):
        new, seq = queries.shape[2], keys.shape[2]
        expected = scaled_dot_product_attention(queries, keys, values, causal_lower_right(new, seq), enable_gqa=True)
        torch.testing.assert_close(attend(queries, keys, values, causal_mask(seq - new, new)), expected)


def test_generate_cached_is_transformers_greedy_reply():
    for decoder, prompt, limit in cases.GENERATE_CACHED.cases():
        assert reference.generate_cached(decoder, prompt, limit) == solo_generate(decoder.model, prompt, limit, {99})


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cache_bytes_is_the_size_of_the_keys_and_values_that_transformers_makes(architecture, dtype):
    model = tiny_model(architecture).to(dtype)
    backend = TransformersBackend(model)
    cache = backend.new_cache()
    backend.forward(cache, {row: [1, 2, 3, 4, 5] for row in range(3)})
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.tensors.layers)
    assert reference.cache_bytes(model.config.to_dict(), 5, 3, dtype) == held


@pytest.mark.parametrize(
    ("name", "architecture", "rest"),
    [
        ("SmolLM2-135M", "llama", {"vocab_size": 49152, "intermediate_size": 1536, "tie_word_embeddings": True}),
        ("Llama-2-7B", "llama", {}),
        ("Llama-3.1-8B", "llama", {"vocab_size": 128256, "intermediate_size": 14336}),
        ("Falcon-7B", "falcon", {}),
    ],
)
def test_each_config_builds_a_model_of_the_stated_size(name, architecture, rest):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **CONFIGS[name], **rest))
    assert model.num_parameters() == pytest.approx(PARAMETERS[name], rel=1e-3)


def test_the_calculator_says_whether_it_fits():
    controls, view = memory_calculator(reference.cache_bytes).children
    model, tokens, batch, _, weight_bits = controls.children
    assert "1,073,741,824 bytes, or 128.0 KiB a token" in view.value and "It fits" in view.value
    batch.value = 16
    assert "t fit, by 7.0 GiB" in view.value and "at this length is 9." in view.value
    weight_bits.value = 4
    assert "It fits" in view.value
    model.value, tokens.value = "Falcon-7B", 4096
    assert "8.0 KiB a token" in view.value and "ends at 2,048 tokens" in view.value
