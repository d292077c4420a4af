"""The text model inside a multimodal checkpoint, against transformers' whole model."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import helpers
from helpers.course.tiny import llama3_tokenizer
from helpers.loading.checkpoint import Checkpoint
from helpers.quant.damage import mean_kl
from helpers.quant.models import load_plain, plain_copy
from tests.backends.support import assert_logits
from tests.quant.support import TINY_SIZES, editing, logits, save_adapter
from tests.support import solo_generate

pytestmark = pytest.mark.filterwarnings("error:.*does not use", "ignore::UserWarning:peft")

TEXT = TINY_SIZES | {"num_key_value_heads": 2, "head_dim": 16}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
LINEAR_ATTENTION = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
LINEAR_ATTENTION |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
CONFIGS = {
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION | {"head_dim": 16}},
    "gemma3": {"text_config": TEXT | {"sliding_window": 4}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen3_5": {
        "text_config": TEXT | LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    },
    "llama4": {
        "text_config": TEXT | {"intermediate_size_mlp": 64, "moe_layers": [], "attention_chunk_size": 4},
        "vision_config": VISION | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    },
}


EVERY_KIND = pytest.mark.parametrize("whole_model", CONFIGS, indirect=True)


@pytest.fixture
def whole_model(request, tmp_path):
    """A tiny multimodal model, which is also saved in `tmp_path / "model"`."""
    torch.manual_seed(0)
    settings = deepcopy(CONFIGS[request.param])
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(request.param, **settings)).eval()
    model.save_pretrained(tmp_path / "model")
    llama3_tokenizer().save_pretrained(tmp_path / "model")
    return model


@pytest.mark.parametrize(
    ("whole_model", "fast"),
    [*((kind, False) for kind in CONFIGS), ("mistral3", True), ("gemma3", True)],
    indirect=["whole_model"],
)
def test_a_checkpoint_or_an_object_gives_transformers_tokens(whole_model, fast, tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    tokenizer, prompts = llama3_tokenizer(), ["Hello there.", "What is the capital of France?"]
    expected = [solo_generate(whole_model, tokenizer.encode(text), 6, {tokenizer.eos_token_id}) for text in prompts]
    for source in (tmp_path / "model", whole_model):
        replies = helpers.load(source, device="cpu", fast=fast, tokenizer=tokenizer).generate(prompts, 6)
        assert [list(reply.token_ids) for reply in replies] == expected


@EVERY_KIND
def test_the_plain_model_is_the_text_model_alone(whole_model, tmp_path):
    checkpoint = Checkpoint.find(tmp_path / "model")
    for model in (load_plain(checkpoint, torch.float32), plain_copy(whole_model, torch.float32)):
        assert type(model.config) is type(checkpoint.text_config) is type(whole_model.config.text_config)
        torch.testing.assert_close(logits(model), logits(whole_model))


@EVERY_KIND
def test_it_can_be_quantized_and_diagnosed(whole_model, tmp_path):
    packed = helpers.quantize_gptq(tmp_path / "model", tmp_path / "gptq", bits=8, calibration="Hi", progress=False)
    assert 0 < mean_kl(logits(whole_model), logits(helpers.load_gptq(packed, device="cpu"))) < 0.05
    assert helpers.diagnose(packed, tmp_path / "model").first_bad_layer is None
    assert helpers.diagnose(tmp_path / "model", tmp_path / "model", quant="nf4").first_bad_layer is None


@EVERY_KIND
def test_an_adapter_of_the_whole_model_loads_and_merges(whole_model, tmp_path):
    tuned = save_adapter(whole_model, tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    checkpoint = Checkpoint.find(tmp_path / "model", tmp_path / "adapter")
    torch.testing.assert_close(logits(load_plain(checkpoint, torch.float32)), logits(tuned), atol=2e-3, rtol=0)


@pytest.mark.parametrize("whole_model", ["mistral3", "gemma3"], indirect=True)
def test_an_adapter_of_the_whole_model_runs_beside_nf4(whole_model, tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_NATIVE", "0")
    lm = helpers.load(tmp_path / "model", quant="nf4", device="cpu")
    lm.as_transformers().save_pretrained(tmp_path / "nf4")
    tuned = save_adapter(lm.as_transformers(), tmp_path / "adapter", target_modules=["q_proj", "up_proj"], bias="all")
    for source, adapter in [(tmp_path / "nf4", tmp_path / "adapter"), (tuned, None)]:
        backend = helpers.load(source, adapter=adapter, device="cpu", fast=True, tokenizer=lm.tokenizer).backend
        assert_logits(backend.forward(backend.new_cache(), {0: [5, 6, 7]}, last=3)[0], tuned, [5, 6, 7])


@EVERY_KIND
def test_a_text_layer_that_the_config_lacks_is_refused(whole_model, tmp_path):
    with editing(tmp_path / "model" / "model.safetensors") as tensors:
        name = next(name for name in tensors if name.endswith("layers.1.mlp.up_proj.weight") or ".1.feed_f" in name)
        tensors[name.replace(".1.", ".2.")] = tensors[name].clone()
    with pytest.raises(helpers.UsageError, match=r"no place for the tensor .*layers\.2\."):
        helpers.load(tmp_path / "model")
