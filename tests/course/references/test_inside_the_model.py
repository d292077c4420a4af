"""Lesson 03b's references against torch and transformers, and its explorer."""

import pytest
import torch
from torch.nn import functional as F

from helpers.course import plain_llama
from helpers.course.checking.checker import exercises_of
from helpers.course.checking.judge import judge
from helpers.course.checks.inside_the_model import cases, reference
from helpers.course.tiny import plain_tokenizer, tiny_model
from helpers.course.widgets.inside_the_model import MOST_TOKENS, attention_explorer
from helpers.errors import UsageError

IDS = torch.tensor([3, 7, 4, 7, 30, 0])


def llama(**overrides):
    model = tiny_model(rms_norm_eps=plain_llama.EPS, **overrides).requires_grad_(False)
    model.set_attn_implementation("eager")
    return model


def test_embed_is_torchs_embedding():
    for ids, table in cases.EMBED.cases():
        assert reference.embed(ids, table).equal(F.embedding(ids, table))


def test_one_head_is_torchs_causal_attention():
    for case in cases.ONE_HEAD.cases():
        torch.testing.assert_close(reference.one_head(*case), F.scaled_dot_product_attention(*case, is_causal=True))


def test_rms_norm_is_torchs():
    for x, weight, eps in cases.RMS_NORM.cases("test"):
        torch.testing.assert_close(reference.rms_norm(x, weight, eps), F.rms_norm(x, weight.shape, weight, eps))


def test_each_part_of_a_layer_is_transformers_part():
    model = llama()
    theirs, ours = model.model.layers[1], plain_llama.weights_of(model).layers[1]
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    context = {
        "position_embeddings": model.model.rotary_emb(x, torch.arange(5)[None]),
        "attention_mask": torch.full((1, 1, 5, 5), -torch.inf).triu(1),
    }
    pairs = [
        (reference.rms_norm(x, ours.input_layernorm), theirs.input_layernorm(x)),
        (reference.multi_head(x, ours.self_attn), theirs.self_attn(x[None], **context)[0][0]),
        (reference.gated_mlp(x, ours.mlp), theirs.mlp(x)),
        (reference.decoder_layer(x, ours), theirs(x[None], **context)[0]),
    ]
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_and_the_attention_maps_are_transformers(kv_heads, tied):
    model = llama(num_key_value_heads=kv_heads, tie_word_embeddings=tied)
    weights, expected = plain_llama.weights_of(model), model(IDS[None], output_attentions=True)
    torch.testing.assert_close(reference.forward_pass(IDS, weights), expected.logits[0], atol=1e-4, rtol=1e-4)
    maps = plain_llama.attention_maps(IDS, weights)
    torch.testing.assert_close(maps, torch.cat(expected.attentions), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"architecture": "gpt2"},
        {"architecture": "qwen2"},
        {"rms_norm_eps": 1e-6},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"hidden_act": "gelu"},
    ],
    ids=str,
)
def test_a_model_that_would_give_other_logits_is_refused(overrides):
    with pytest.raises(UsageError, match="such as SmolLM2"):
        plain_llama.weights_of(tiny_model(**{"rms_norm_eps": plain_llama.EPS} | overrides))


def test_add_positions_says_that_it_takes_one_head():
    attn = plain_llama.weights_of(llama()).layers[0].self_attn
    with pytest.raises(ValueError, match=r"of shape \[seq, 8\], and was given shape \[5, 32\]"):
        attn.add_positions(torch.zeros(5, 32))


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("embed", lambda ids, table: F.embedding(ids, table)),
        ("embed", lambda ids, table: torch.nn.Embedding.from_pretrained(table)(ids)),
        ("one_head", lambda *head: F.scaled_dot_product_attention(*head, is_causal=True)),
        ("rms_norm", lambda x, weight, eps=1e-5: F.rms_norm(x, weight.shape, weight, eps)),
        ("rms_norm", lambda x, weight, eps=1e-5: torch.nn.RMSNorm(len(weight), eps)(x) * weight),
    ],
)
def test_a_built_in_that_does_the_whole_exercise_is_not_allowed(name, answer):
    exercises = exercises_of("03b_inside_the_model")
    assert judge(exercises[name], answer, exercises, globals()).status == "not allowed"


def test_the_explorer_follows_its_controls_and_takes_any_text():
    tokenizer = plain_tokenizer()
    weights = plain_llama.weights_of(llama(vocab_size=len(tokenizer)))
    controls, view = attention_explorer(weights, tokenizer, "The capital of France").children
    text, layer, head = controls.children
    layer.value, head.value = 0, 3
    assert "Layer 0, head 3." in view.value and "The map shows" not in view.value
    text.value = "$x^$ <b> 東京 " * 9
    assert f"the first {MOST_TOKENS} of" in view.value and "<b>" not in view.value
    text.value = ""
    assert "at least two tokens" in view.value
