"""Adapters beside packed weights, compared with PEFT running them on bitsandbytes' and on GPTQ's layers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import helpers
from helpers.backends.fast import sources
from helpers.backends.fast.stored import FileTensor
from helpers.course.tiny import llama3_tokenizer
from helpers.loading.checkpoint import Checkpoint
from helpers.quant.damage import mean_kl
from helpers.quant.dense import dequantize_model
from helpers.quant.lora import import_peft
from tests.backends.support import GEMMA3, assert_logits, fast, random_tokens
from tests.quant.gguf_support import MODELS
from tests.quant.support import CHECKPOINTS, QUANTIZED, logits, save_adapter
from tests.support import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*are dequantized")
SIZES = {"hidden_size": 64, "intermediate_size": 128}
TIED = {"tie_word_embeddings": True}
TOKENS = random_tokens(12)


def load(*args, **options):
    return helpers.load(*args, device="cpu", **options)


def nf4_base(tmp_path, architecture="llama", **settings):
    """Save a plain model in base/ and its NF4 checkpoint in nf4/, and return the latter as bitsandbytes runs it."""
    lm = load(save_tiny(tmp_path / "base", architecture, **SIZES | settings), quant="nf4")
    lm.as_transformers().save_pretrained(tmp_path / "nf4")
    lm.tokenizer.save_pretrained(tmp_path / "nf4")
    return load(tmp_path / "nf4").as_transformers()


def logits_of(backend):
    return backend.forward(backend.new_cache(), {0: TOKENS}, last=len(TOKENS))[0]


def assert_runs_like(backend, model):
    assert_logits(logits_of(backend), model, TOKENS)


def is_beside(backend):
    return any(name.endswith(".lora_a") for name in backend.model.weights)


@pytest.mark.parametrize(
    ("architecture", "model", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 32}}),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"trainable_token_indices": TOKENS[:3]}),
        ("qwen2", {}, {"bias": "all", "lora_dropout": 0.5}),
        ("qwen2", {}, {"target_modules": ["k_proj"], "lora_bias": True}),
        ("phi3", {}, {}),
        ("gemma3_text", GEMMA3 | TIED, {"target_modules": ["embed_tokens", "o_proj"]}),
    ],
)
def test_an_adapter_runs_beside_nf4_as_peft_runs_it(architecture, model, settings, tmp_path):
    base = nf4_base(tmp_path, architecture, **model)
    untuned = logits(base)
    tuned = save_adapter(base, tmp_path / "adapter", **settings)
    before = logits(tuned)
    assert (before - untuned).abs().max() > 0.1
    for backend in (load(tmp_path / "nf4", adapter=tmp_path / "adapter", fast=True).backend, fast(tuned)):
        assert is_beside(backend)
        assert_runs_like(backend, tuned)
    assert torch.equal(logits(tuned), before)


def test_an_adapter_runs_beside_nf4_in_16_bits(tmp_path):
    tuned = save_adapter(nf4_base(tmp_path), tmp_path / "adapter", modules_to_save=["lm_head"])
    backend = load(tmp_path / "adapter", fast=True, dtype="fp16").backend
    assert_logits(logits_of(backend).float(), tuned, TOKENS, atol=0.3)


@pytest.mark.parametrize("name", [QUANTIZED[0], "awq", "compressed_mixed"])
def test_an_adapter_runs_beside_gptq_and_its_relatives(name, tmp_path):
    tuned = save_adapter(dequantize_model(helpers.load_gptq(CHECKPOINTS / name, device="cpu")), tmp_path)
    options = {"adapter": tmp_path, "tokenizer": llama3_tokenizer()}
    on_packed_layers = load(CHECKPOINTS / name, **options).as_transformers()
    for backend in (load(CHECKPOINTS / name, fast=True, **options).backend, fast(on_packed_layers)):
        assert is_beside(backend)
        assert_runs_like(backend, tuned)


def test_an_adapter_runs_beside_gguf(tmp_path):
    file = MODELS / "llama-Q8_0.gguf"
    base = load(file).as_transformers()
    untuned = logits(base, torch.tensor([TOKENS]))[0]
    tuned = logits(save_adapter(base, tmp_path), torch.tensor([TOKENS]))[0]
    backend = load(file, adapter=tmp_path, fast=True).backend
    assert is_beside(backend)
    assert mean_kl(tuned, logits_of(backend)) < 0.05 * mean_kl(tuned, untuned)  # The activations are rounded to int8.


@pytest.mark.slow
def test_the_native_ops_run_an_adapter_beside_nf4(tmp_path):
    tuned = save_adapter(nf4_base(tmp_path), tmp_path / "adapter", target_modules=["q_proj", "down_proj", "lm_head"])
    assert_runs_like(load(tmp_path / "adapter", fast=True).backend, tuned)


@pytest.mark.parametrize("quant", ["nf4", "w4"])
def test_rounding_to_4_bits_leaves_the_adapter_whole(quant, tmp_path):
    base = save_tiny(tmp_path / "base", **SIZES)
    tuned = save_adapter(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    alone = load(base, quant=quant, fast=True).backend.model.weights
    layer = tuned.base_model.model.model.layers[1].mlp.down_proj
    for backend in (load(tmp_path / "adapter", quant=quant, fast=True).backend, fast(tuned, quant)):
        weights = backend.model.weights
        assert all(torch.equal(weights[name], weight) for name, weight in alone.items())
        torch.testing.assert_close(
            weights["1.down.lora_b"] @ weights["1.down.lora_a"], layer.get_delta_weight("default")
        )


@pytest.mark.parametrize("quant", [None, "w8", "w8a8"])
def test_an_adapter_is_merged_into_wider_weights(quant, tmp_path):
    tuned = save_adapter(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")), tmp_path / "adapter")
    assert not is_beside(load(tmp_path / "adapter", quant=quant, fast=True).backend)
    assert not is_beside(fast(tuned, quant))


def test_what_the_adapter_leaves_alone_stays_in_its_file(tmp_path):
    save_adapter(nf4_base(tmp_path), tmp_path / "adapter", target_modules=["lm_head"])  # This also saves the head.
    tensors = sources.from_checkpoint(Checkpoint.find(tmp_path / "adapter"), torch.float32, None).tensors
    assert all(isinstance(getattr(tensor, "packed", tensor), FileTensor) for tensor in tensors.values())


@pytest.mark.parametrize("model", [{}, TIED])
def test_a_fine_tune_may_add_a_token(model, tmp_path):
    base = nf4_base(tmp_path, **model)
    new_token = base.config.vocab_size
    base.resize_token_embeddings(new_token + 1, mean_resizing=False)
    tuned = save_adapter(base, tmp_path / "adapter")
    backend = load(tmp_path / "adapter", fast=True).backend
    tokens = [3, new_token, 4]
    assert_logits(backend.forward(backend.new_cache(), {0: tokens}, last=3)[0], tuned, tokens)


def test_a_saved_embedding_keeps_the_dtype_of_its_base(tmp_path):
    save_tiny(tmp_path / "base", **SIZES)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(base.config.vocab_size + 1, mean_resizing=False)
    save_adapter(base, tmp_path / "adapter")
    head = sources.from_checkpoint(Checkpoint.find(tmp_path / "adapter"), torch.float32, "nf4").tensors[
        "lm_head.weight"
    ]
    assert head.dtype == torch.bfloat16
    assert torch.equal(head, base.lm_head.weight)


def test_a_model_runs_the_adapters_that_peft_would(tmp_path):
    tuned = save_adapter(nf4_base(tmp_path), tmp_path / "first", modules_to_save=["lm_head"])
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    save_adapter(plain, tmp_path / "second", r=2, target_modules=["k_proj", "down_proj"])
    tuned.load_adapter(tmp_path / "second", "second")
    for active in (["default"], ["second"], ["default", "second"]):
        tuned.base_model.set_adapter(active)
        assert_runs_like(fast(tuned), tuned.eval())
    with tuned.disable_adapter():
        assert_runs_like(fast(tuned), tuned)
    tuned.base_model.set_adapter("default")
    tuned.merge_adapter()
    assert_runs_like(fast(tuned), tuned)
    with tuned.disable_adapter(), pytest.raises(helpers.UsageError, match="switched off; call unmerge_adapter"):
        fast(tuned)


def test_an_adapter_that_peft_has_merged_is_not_rounded_away(tmp_path):
    tuned = save_adapter(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")), tmp_path / "adapter")
    tuned.merge_adapter()
    with pytest.raises(helpers.UsageError, match="round most of it away; call unmerge_adapter"):
        fast(tuned, "nf4")


def test_a_dora_is_merged_into_a_packed_base_with_a_warning(tmp_path):
    tuned = save_adapter(nf4_base(tmp_path), tmp_path / "adapter", use_dora=True)
    with pytest.warns(UserWarning, match="is a DoRA.*as much memory"):
        assert_runs_like(load(tmp_path / "adapter", fast=True).backend, tuned)
    with pytest.warns(UserWarning, match="is a DoRA.*as much memory"):
        assert_runs_like(fast(tuned), tuned)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "is a DoRA"),
        ({"init_lora_weights": "pissa"}, "by pissa"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "repeats layers"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [10, 11]}, "(?i)aLoRA"),
    ],
)
def test_an_adapter_that_cannot_run_beside_is_refused_by_name(settings, named, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base"))
    tuned = save_adapter(base, tmp_path / "adapter", **settings)
    with pytest.raises(helpers.UsageError, match=named):
        load(tmp_path / "adapter", quant="nf4", fast=True)
    if "init_lora_weights" in settings:  # The model's own weights have been changed already.
        assert is_beside(fast(tuned, "nf4"))
    else:
        with pytest.raises(helpers.UsageError, match=named):
            fast(tuned, "nf4")


def test_a_prompt_adapter_is_never_dropped(tmp_path):
    peft = import_peft()
    tuned = peft.get_peft_model(
        nf4_base(tmp_path), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(helpers.UsageError, match="PROMPT_TUNING"):
        fast(tuned, "nf4")


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    save_adapter(nf4_base(tmp_path), tmp_path / "adapter")
    for settings in ({}, SIZES | {"num_hidden_layers": 1}):
        with pytest.raises(helpers.UsageError, match="doesn't fit this model"):
            load(save_tiny(tmp_path / "other", **settings), adapter=tmp_path / "adapter", quant="nf4", fast=True)
