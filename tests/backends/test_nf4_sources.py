"""bitsandbytes' checkpoints and models on the fast decoder, compared with bitsandbytes itself."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import helpers
from helpers.backends.fast import sources
from helpers.backends.fast.stored import FileTensor
from helpers.loading.checkpoint import Checkpoint
from helpers.quant import bnb
from helpers.quant.bnb_tensor import Nf4Tensor
from helpers.quant.dense import dequantize_model
from tests.backends.support import assert_logits, fast, random_tokens
from tests.quant.support import editing
from tests.support import save_tiny

SIZES = {"hidden_size": 64, "intermediate_size": 320}  # More blocks than one group of double quantization holds.
DOWN = "model.layers.1.mlp.down_proj"
TOKENS = random_tokens(12)


def quantized(tmp_path, dtype=torch.float32, sizes=SIZES, **settings):
    """Return a model that transformers and bitsandbytes quantized, and save it in `tmp_path`."""
    bnb.import_bitsandbytes()
    save_tiny(tmp_path, **sizes)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**settings if settings.get("load_in_8bit") else nf4 | settings)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype=dtype, device_map="cpu")
    model.save_pretrained(tmp_path)
    bnb.prepare_for_inference(model, dtype)
    return model


def tensors_of(folder):
    return sources.from_checkpoint(Checkpoint.find(folder), torch.float32, None).tensors


def assert_runs_like(backend, model):
    assert_logits(backend.forward(backend.new_cache(), {0: TOKENS}, last=len(TOKENS))[0], model, TOKENS)


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32])
def test_nf4_keeps_bitsandbytes_own_weights(double, storage, tmp_path):
    model = quantized(tmp_path, bnb_4bit_use_double_quant=double, bnb_4bit_quant_storage=storage)
    weight = model.get_submodule(DOWN).weight
    expected = bnb.import_bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)
    from_file = tensors_of(tmp_path)[f"{DOWN}.weight"]
    from_model = sources.from_transformers(model, torch.float32, None).tensors[f"{DOWN}.weight"]
    assert isinstance(from_file.packed, FileTensor)
    for tensor in (from_file, from_model):
        codes, absmax = tensor.codes_and_absmax(slice(50, 61))
        assert (codes.dtype, codes.shape, absmax.shape) == (torch.uint8, (11, 320), (11, 5))
        assert torch.equal(tensor[50:61], expected[50:61])
        assert torch.equal(tensor[:], expected)


def test_nf4_gives_the_logits_of_bitsandbytes(tmp_path):
    model = quantized(tmp_path)
    assert_runs_like(helpers.load(tmp_path, fast=True, device="cpu").backend, model)
    assert_runs_like(fast(model), model)


@pytest.mark.parametrize("as_bin", [False, True])
def test_unquantized_tensors_keep_their_dtype(as_bin, tmp_path):
    model = quantized(tmp_path, torch.bfloat16)
    if as_bin:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    tensors = tensors_of(tmp_path)
    assert tensors["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert isinstance(tensors[f"{DOWN}.weight"], Nf4Tensor)


@pytest.mark.parametrize("double", [True, False])
def test_weights_that_were_repacked_for_a_cpu_are_read_and_left_alone(double, tmp_path):
    model = quantized(tmp_path, bnb_4bit_use_double_quant=double)
    expected = tensors_of(tmp_path)[f"{DOWN}.weight"]
    codes, absmax = expected.codes_and_absmax(slice(None))
    weight = model.get_submodule(DOWN).weight
    repack = bnb.import_bitsandbytes().functional._convert_weight_packed_for_cpu  # A first forward, on AVX512-BF16.
    weight.data, _ = repack(weight.data, weight.quant_state)

    actual = sources.from_transformers(model, torch.float32, None).tensors[f"{DOWN}.weight"]
    assert weight.quant_state.packing_format_for_cpu
    assert torch.equal(actual.codes_and_absmax(slice(None))[0], codes)
    assert torch.equal(actual.codes_and_absmax(slice(None))[1], absmax.bfloat16().float())
    model.save_pretrained(tmp_path / "repacked")
    torch.testing.assert_close(tensors_of(tmp_path / "repacked")[f"{DOWN}.weight"][:], expected[:], rtol=0.02, atol=0)


def test_blocks_that_span_rows_are_unpacked_with_a_warning(tmp_path):
    model = quantized(tmp_path, sizes={"hidden_size": 32})
    with pytest.warns(UserWarning, match="span two rows.*8 times the memory"):
        assert_runs_like(helpers.load(tmp_path, fast=True, device="cpu").backend, model)
    assert_runs_like(fast(model), model)


@pytest.mark.parametrize(
    ("settings", "name"), [({"bnb_4bit_quant_type": "fp4"}, "FP4"), ({"load_in_8bit": True}, "LLM.int8")]
)
def test_other_formats_are_refused_as_files_and_unpacked_as_models(settings, name, tmp_path):
    model = quantized(tmp_path, **settings)
    with pytest.raises(helpers.UsageError, match=f"{name} weights.*leave fast out"):
        helpers.load(tmp_path, fast=True)
    assert_runs_like(fast(model), dequantize_model(model))


def test_another_block_size_is_refused(tmp_path):
    quantized(tmp_path)
    packed, state = bnb.import_bitsandbytes().functional.quantize_4bit(
        torch.ones(64, 320), blocksize=32, quant_type="nf4"
    )
    with editing(tmp_path / "model.safetensors") as tensors:
        tensors |= {f"{DOWN}.weight.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        tensors[f"{DOWN}.weight"] = packed
    with pytest.raises(helpers.UsageError, match=r"blocks of 32.*leave fast out"):
        helpers.load(tmp_path, fast=True)


@pytest.mark.parametrize("part", ["", ".absmax", ".nested_absmax", ".quant_state.bitsandbytes__nf4"])
def test_a_damaged_weight_is_named(part, tmp_path):
    quantized(tmp_path)
    with editing(tmp_path / "model.safetensors") as tensors:
        tensor = tensors.pop(f"{DOWN}.weight{part}")
        if part in ("", ".absmax"):
            tensors[f"{DOWN}.weight{part}"] = tensor[:-2]
    with pytest.raises(helpers.UsageError, match=f"{DOWN}.weight"):
        helpers.load(tmp_path, fast=True)
