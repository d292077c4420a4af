"""GGUF models against the transformers models that they came from, llama.cpp's logits, and the gguf package."""

import warnings

import gguf
import numpy as np
import pytest
import torch

import helpers
from helpers.doctor.checkpoint import diagnose
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.gguf.header import read_header
from helpers.quant.damage import mean_kl
from helpers.quant.gguf.weights import gguf_tensors
from helpers.quant.tracing import TOLERANCE
from tests.quant.gguf_support import LOGITS, MODELS, assert_logits, last_logits, rewrite
from tests.support import user

LOSSLESS = sorted(key.partition("/")[0] for key in LOGITS if key.endswith("/original"))
QUANTIZED = ["llama-Q4_0", "llama-Q8_0", "wide-Q4_K_M", "wide-Q2_K"]
pytestmark = pytest.mark.filterwarnings("ignore:.*are dequantized")


@pytest.fixture(autouse=True)
def torch_ops(monkeypatch):
    monkeypatch.setenv("DECODELAB_OPS", "torch")


def load(name, **options):
    return helpers.load(MODELS / f"{name}.gguf", device="cpu", **options)


def tensors_of(name):
    checkpoint = Checkpoint.find(MODELS / f"{name}.gguf")
    return gguf_tensors(checkpoint.gguf, checkpoint.config, torch.float32)


def warnings_of(name, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        load(name, **options)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", LOSSLESS)
def test_a_lossless_file_gives_the_logits_of_the_original_and_of_llama_cpp(name, fast):
    lm = load(name, fast=fast)
    assert_logits(lm, f"{name}/original")
    if name != "phi3":  # llama.cpp ignores Phi-3's sliding window.
        assert_logits(lm, f"{name}/llama.cpp", atol=0.05 if name == "gemma3" else 1e-3)  # Its GELU is a table in fp16.


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_file_gives_the_logits_of_llama_cpp(name):
    assert_logits(load(name), f"{name}/llama.cpp", atol=1e-3)
    assert mean_kl(LOGITS[f"{name}/llama.cpp"], last_logits(load(name, fast=True))) < 0.01


@pytest.mark.parametrize("name", ["llama3", "phi4", "wide-Q4_K_M"])
def test_the_header_is_read_as_the_gguf_package_reads_it(name):
    reader = gguf.GGUFReader(MODELS / f"{name}.gguf")
    metadata, entries = read_header(MODELS / f"{name}.gguf")
    assert metadata == {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {name: (one.offset, one.num_bytes, one.type_name, one.shape[::-1]) for name, one in entries.items()} == {
        one.name: (one.data_offset, one.n_bytes, one.tensor_type.name, tuple(one.shape)) for one in reader.tensors
    }


@pytest.mark.parametrize(("name", "bits"), [("llama-Q4_0", 4), ("llama-Q8_0", 8)])
@pytest.mark.parametrize("rows", [slice(None), slice(5, 43), slice(63, 99)])
def test_levels_times_scales_are_the_gguf_packages_weights_in_transformers_order(name, bits, rows):
    [stored] = (one for one in gguf.GGUFReader(MODELS / f"{name}.gguf").tensors if one.name == "blk.1.attn_q.weight")
    interleaved = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    expected = interleaved.view(4, 8, 2, 32).transpose(1, 2).reshape(64, 32)[rows]
    tensor = tensors_of(name)["model.layers.1.self_attn.q_proj.weight"]
    levels, scales = tensor.levels_and_scales(rows)
    assert (tensor.bits, levels.dtype, scales.dtype) == (bits, torch.int8, torch.float16)
    assert torch.equal(levels * scales.float().repeat_interleave(32, dim=1), expected)
    assert torch.equal(tensor[rows], expected.half())


def test_floats_keep_their_width_and_other_types_take_16_bits():
    expected = {"llama": torch.float16, "llama3": torch.bfloat16, "mistral": torch.float32}
    for name, dtype in (expected | {"wide-Q4_K_M": torch.float16}).items():
        tensor = tensors_of(name)["model.layers.0.mlp.up_proj.weight"]
        assert (tensor.bits, tensor.dtype, tensor[:3].dtype) == (None, dtype, dtype)


def test_one_warning_names_the_dequantized_types_and_their_memory():
    num_weights = sum(
        one.n_elements for one in gguf.GGUFReader(MODELS / "wide-Q4_K_M.gguf").tensors if one.data.ndim > 1
    )
    [plain] = warnings_of("wide-Q4_K_M")
    assert "Q4_K, Q5_0, Q6_K are dequantized to float32" in plain and f"take {4 * num_weights / 1e6:.3g} MB" in plain
    [fast] = warnings_of("wide-Q4_K_M", fast=True)
    assert f"take {2 * num_weights / 1e6:.3g} MB" in fast and "quant='w4'" in fast
    assert not warnings_of("wide-Q4_K_M", fast=True, quant="w8")
    assert not warnings_of("llama-Q4_0", fast=True) and not warnings_of("llama")


@pytest.mark.parametrize("name", ["llama-Q4_0", "llama-Q8_0"])
def test_q4_0_and_q8_0_take_the_bytes_that_they_take_in_the_file(name):
    in_file = sum(tensor.n_bytes for tensor in gguf.GGUFReader(MODELS / f"{name}.gguf").tensors)
    assert load(name, fast=True).backend.weight_bytes() == pytest.approx(in_file, rel=0.02)


@pytest.mark.parametrize(("quant", "share", "kl"), [("w8", 0.6, 0.01), ("w8a8", 0.6, 0.01), ("w4", 0.4, 0.2)])
def test_the_fast_decoder_rounds_a_quantized_file_again(quant, share, kl):
    lm = load("wide-Q4_K_M", fast=True, quant=quant)
    assert mean_kl(LOGITS["wide-Q4_K_M/llama.cpp"], last_logits(lm)) < kl
    assert lm.backend.weight_bytes() < share * load("wide-Q4_K_M", fast=True).backend.weight_bytes()


def test_bitsandbytes_does_not_round_a_quantized_file_again():
    with pytest.raises(helpers.UsageError, match="already quantized"):
        load("wide-Q4_K_M", quant="nf4")


def test_a_chat_ends_at_the_files_end_tokens():
    lm = load("qwen3")
    ids = lm.tokenizer.convert_tokens_to_ids(["</s>", "<|endoftext|>", "<|im_end|>"])
    assert lm.backend.end_ids == load("qwen3", fast=True).backend.end_ids == set(ids)
    assert lm.generate([[user("the cat")]], max_new_tokens=3)[0].token_ids


def test_settings_that_the_converter_does_not_store_follow_llama_cpp(tmp_path):
    def config(name, metadata):
        return Checkpoint.find(rewrite(MODELS / f"{name}.gguf", tmp_path / "model.gguf", metadata)).config

    assert config("gemma3", {"gemma3.block_count": 62}).query_pre_attn_scalar == 32 // 4
    assert config("smollm3", {"smollm3.attention.rope_pattern": None}).no_rope_layers == [1, 1, 1, 0]
    assert set(config("gemma3", {"gemma3.attention.sliding_window": None}).layer_types) == {"full_attention"}
    with pytest.warns(match="yarn_attn_factor"):
        config("qwen2", {"qwen2.rope.scaling.yarn_attn_factor": 0.9})


def test_other_writers_files_load_too(tmp_path):
    old_keys = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None, "llama.rope.scale_linear": 2.0}
    metadata = old_keys | {"general.alignment": 256, "llama.expert_count": 0, "llama.tensor_data_layout": "Meta AI"}
    assert_logits(helpers.load(rewrite(MODELS / "llama.gguf", tmp_path / "sha256-1f", metadata)), "llama/original")


def test_the_model_saves_as_a_transformers_checkpoint(tmp_path):
    lm = load("llama3")
    lm.as_transformers().save_pretrained(tmp_path)
    helpers.load(lm.as_transformers()).tokenizer.save_pretrained(tmp_path)
    assert_logits(helpers.load(tmp_path), "llama3/original")


@pytest.mark.slow
def test_an_adapter_that_was_trained_on_a_file_finds_its_base(tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load("llama-Q8_0").as_transformers(), config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = adapted(LOGITS["input_ids"][None]).logits[0, -4:].detach()
    assert mean_kl(expected, LOGITS["llama-Q8_0/llama.cpp"]) > 0.1
    for fast in (False, True):
        assert mean_kl(expected, last_logits(helpers.load(tmp_path, fast=fast, device="cpu"))) < 0.01
    with pytest.raises(helpers.UsageError, match="is a GGUF file; pass the PEFT folder"):
        load("llama", adapter=MODELS / "qwen2.gguf")


def test_the_doctor_names_the_types_and_finds_a_damaged_layer(tmp_path):
    report = diagnose(MODELS / "llama-Q4_0.gguf", MODELS / "llama.gguf")
    assert report.ok and "Q4_0" in str(report), str(report)
    zeros = {"blk.1.ffn_up.weight": np.zeros((64, 32), np.float16)}
    damaged = rewrite(MODELS / "llama-Q4_0.gguf", tmp_path / "model.gguf", {"tokenizer.ggml.model": "rwkv"}, zeros)
    report = diagnose(damaged, MODELS / "llama.gguf")
    assert report.first_bad_layer == "model.layers.1.mlp.up_proj" and "'rwkv'" in str(report)


def test_the_doctor_allows_two_bits_their_rounding_error():
    files = MODELS / "wide-Q2_K.gguf", MODELS / "wide-Q4_K_M.gguf"
    assert diagnose(*files).ok and not diagnose(*files, tolerance=TOLERANCE).ok


def test_the_doctor_compares_a_file_with_a_mistral_reference():
    reference = load("mistral3").as_transformers()
    reference.model.layers = reference.model.layers[:1]
    reference.config.num_hidden_layers = 1
    assert diagnose(MODELS / "mistral.gguf", reference).kl is not None
