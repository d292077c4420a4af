import sys

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import helpers
from helpers.backends.fast.ops.build import find_compiler
from helpers.cli import app
from helpers.course.tiny import CHATML_TEMPLATE, chatml_tokenizer, llama3_tokenizer, plain_tokenizer, tiny_model
from helpers.doctor import machine
from helpers.quant.gptq.linear import gptq_layers
from tests.quant.support import BASE, CHECKPOINTS, MISREADS, QUANTIZED, WIDE, copy_of, editing, save_adapter
from tests.support import SMOL, save_tiny, tiny_lm

W8 = "w8_g32_act_sym"
LAYER = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def planted(name, misread):
    model = helpers.load_gptq(CHECKPOINTS / name, device="cpu")
    MISREADS[misread](model.get_submodule(LAYER))
    return model


def faults(report):
    return {finding.subject: finding.message for finding in report.faults}


@pytest.mark.parametrize("name", [name for name in QUANTIZED if "zero0" not in name])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_healthy_gptq_model_gets_a_clean_report(name, dtype, reference):
    report = helpers.diagnose(CHECKPOINTS / name, reference, dtype=dtype)
    assert (faults(report), report.first_bad_layer) == ({}, None)
    assert report.kl > 0


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_a_healthy_qlora_model_gets_a_clean_report_and_is_left_alone(quant, tmp_path):
    base = save_tiny(
        tmp_path / "base", tokenizer=chatml_tokenizer(), eos_token_id=chatml_tokenizer().eos_token_id, **WIDE
    )
    tuned = save_adapter(helpers.load(base, quant=quant).as_transformers(), tmp_path / "adapter").train()
    report = helpers.diagnose(tuned, base, tokenizer=chatml_tokenizer())
    assert report.ok
    assert "21 finite layers follow" in str(report)
    assert tuned.training
    assert not any(module._forward_hooks for module in tuned.modules())


@pytest.mark.parametrize(
    ("misread", "cause"), [("masked", "& 0x0f"), ("less_one", "one less"), ("g_idx", "g_idx was ignored")]
)
def test_a_misread_is_located_and_told_from_the_others(misread, cause, reference):
    alone, compared = helpers.diagnose(planted(W8, misread)), helpers.diagnose(planted(W8, misread), reference)
    assert alone.first_bad_layer == compared.first_bad_layer == LAYER
    assert cause in faults(alone)["GPTQ"]
    assert faults(compared)["layers"].startswith(LAYER)


@pytest.mark.parametrize("misread", ["less_one", "g_idx"])
def test_a_misread_shows_even_in_asymmetric_4_bits(misread, reference):
    assert faults(helpers.diagnose(planted("w4_g32_act_asym", misread), reference))["layers"].startswith(LAYER)


def test_an_overflow_is_located_in_fp16_and_foreseen_in_fp32():
    model = tiny_model()
    model.model.layers[1].mlp.down_proj.weight.data *= 3e4
    report = helpers.diagnose(model)
    assert report.ok
    assert "down_proj reaches" in str(report)
    report = helpers.diagnose(model.half())
    assert report.first_bad_layer == "model.layers.1.mlp.down_proj"
    assert "bfloat16" in faults(report)["overflow"]


def test_a_damaged_plain_layer_is_found_within_the_tolerance():
    model = tiny_model()
    assert helpers.diagnose(model, model).kl == 0
    model.model.norm.weight.data *= 1.1
    assert helpers.diagnose(model, tiny_model(), tolerance=0.01).first_bad_layer == "model.norm"
    model.model.norm.weight.data *= 2
    assert helpers.diagnose(model, tiny_model()).first_bad_layer == "model.norm"


def test_a_wrong_reference_or_option_is_refused():
    with pytest.raises(helpers.UsageError, match="hidden_size is 64"):
        helpers.diagnose(tiny_model(), tiny_model(**WIDE))
    with pytest.raises(helpers.UsageError, match="dtype can't apply"):
        helpers.diagnose(tiny_model(), dtype="fp16")


def test_a_terminator_that_generate_would_miss_is_a_fault():
    tokenizer = llama3_tokenizer()
    ends = tokenizer.convert_tokens_to_ids(["<|end_of_text|>", "<|eot_id|>"])
    assert "<|eot_id|>" in faults(helpers.diagnose(tiny_lm(eos_token_id=ends[0])))["terminators"]
    report = helpers.diagnose(tiny_lm(eos_token_id=ends))
    assert report.ok
    assert "no pad token" in str(report)
    assert "each add a BOS" in str(report)


def test_a_pad_token_past_the_embedding_is_a_fault():
    lm = tiny_lm("gpt2", plain_tokenizer(), eos_token_id=plain_tokenizer().eos_token_id)
    assert helpers.diagnose(lm).ok
    lm.tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    assert faults(helpers.diagnose(lm)).keys() == {"pad", "vocabulary"}


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{% for message in %}", "failed"),
        ("{{ messages[0].text }}", "drops"),
        ("{{ bos_token }}{{ bos_token }}" + CHATML_TEMPLATE, "twice"),
        (CHATML_TEMPLATE.partition("{% if")[0], "ignores add_generation_prompt"),
        (
            "{% for m in messages %}{{ m.content + '[/INST]' if m.role == 'user' else m.content }}{% endfor %}",
            "",
        ),
    ],
)
def test_template_faults(template, named):
    lm = tiny_lm()
    lm.tokenizer.chat_template = template
    found = faults(helpers.diagnose(lm)).get("template", "")
    assert named in found
    assert bool(named) == bool(found)


def test_the_command_exits_1_on_a_mislabelled_checkpoint(tmp_path):
    folder = copy_of(W8, tmp_path)
    command = ["doctor", str(folder), "--reference", str(BASE)]
    assert CliRunner().invoke(app, command).exit_code == 0
    with editing(folder / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 1
    assert "model.layers.0.self_attn.q_proj is the first to differ" in result.output
    assert "checkpoint_format should be gptq" in result.output


@pytest.mark.slow
def test_the_machine_report_names_what_is_missing_and_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The doctor used the network"))
    assert CliRunner().invoke(app, ["doctor"]).exit_code == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setitem(sys.modules, "nbgrader", None)
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    for cure in (
        "pip install -U nbgrader",
        "no C++ compiler (no-such-compiler)",
        "gpt2 is not downloaded",
        "1 fault found",
    ):
        assert cure in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in compiler is a shell script")
@pytest.mark.parametrize(("exit_status", "status"), [(0, "ok"), (1, "note")])
def test_the_compiler_that_is_tried_is_the_one_that_the_build_uses(exit_status, status, tmp_path, monkeypatch):
    (tmp_path / "clang++").write_text(f"#!/bin/sh\nexit {exit_status}\n")
    (tmp_path / "clang++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    finding = machine._compiler()
    assert finding.status == status and find_compiler() in finding.message


def test_a_model_counts_as_downloaded_only_with_every_shard(tmp_path):
    for file in ("config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"):
        assert machine._downloaded(str(tmp_path)).status == "note"
        (tmp_path / file).touch()
    assert machine._downloaded(str(tmp_path)).status == "ok"


@pytest.mark.slow
def test_the_real_model_is_healthy_until_its_zero_points_are_masked(tmp_path):
    assert helpers.diagnose(SMOL).ok
    folder = helpers.quantize_gptq(SMOL, tmp_path / "w8", bits=8, method="rtn", act_order=False)
    lm = helpers.load(folder, dtype=torch.float32)
    assert helpers.diagnose(lm, SMOL).ok
    for layer in gptq_layers(lm.as_transformers()).values():
        MISREADS["masked"](layer)
    report = helpers.diagnose(lm)
    assert report.first_bad_layer == "model.layers.0.self_attn.q_proj"
    assert "expect gibberish" in str(report)
    assert "don't load this model in float16" in str(report)
