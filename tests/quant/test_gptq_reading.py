import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import helpers
from helpers.quant.dense import dequantize_model
from helpers.quant.gptq.linear import gptq_layers
from helpers.quant.gptq.packing import pack, pack_zero_points, unpack_stream, zero_points
from tests.quant.support import CHECKPOINTS, MISREADS, QUANTIZED, copy_of, editing, error_from_expected, logits

W4, W8 = "w4_g32_act_asym", "w8_g32_act_sym"
LAYER = "model.layers.1.mlp.up_proj"


def load(folder, dtype=None):
    return helpers.load_gptq(folder, dtype, device="cpu")


@pytest.mark.filterwarnings("error:The zero points")
@pytest.mark.parametrize("name", QUANTIZED)
def test_logits_match_gptqmodel_and_stay_close_in_16_bits(name):
    assert error_from_expected(load(CHECKPOINTS / name), name) < 1e-2
    for dtype in (torch.float16, torch.bfloat16):
        model = load(CHECKPOINTS / name, dtype)
        assert model.dtype == dtype
        assert error_from_expected(model, name) < 0.5


@pytest.mark.parametrize("name", QUANTIZED)
def test_saving_writes_back_gptqmodels_own_tensors(name, tmp_path):
    load(CHECKPOINTS / name, "fp16").save_pretrained(tmp_path)
    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, CHECKPOINTS / name))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 70), st.booleans())
def test_packing_is_one_little_endian_stream(bits, count, less_one):
    fields = torch.randint(2**bits, (count, 1), generator=torch.Generator().manual_seed(count), dtype=torch.int32)
    words = pack(fields, bits)
    stream = sum((word & 0xFFFFFFFF) << 32 * index for index, word in enumerate(words[:, 0].tolist()))
    assert stream == sum(field << bits * index for index, field in enumerate(fields[:, 0].tolist()))
    assert torch.equal(unpack_stream(words, bits)[:count], fields)
    assert torch.equal(zero_points(pack_zero_points(fields.T, bits, less_one), bits, less_one)[:, :count], fields.T)


@pytest.mark.parametrize(("misread", "error"), [("masked", 6.16), ("g_idx", 3.96), ("less_one", 0.475)])
def test_a_misread_can_be_planted_in_a_loaded_model(misread, error):
    model = load(CHECKPOINTS / W8)
    for layer in gptq_layers(model).values():
        MISREADS[misread](layer)
    assert error_from_expected(model, W8) == pytest.approx(error, rel=0.02)
    assert error_from_expected(load(CHECKPOINTS / W8), W8) < 1e-2


def test_weights_stay_packed_while_loading_and_running():
    with torch.profiler.profile(profile_memory=True) as profile:
        model = load(CHECKPOINTS / W4)
    logits(model)
    layers = gptq_layers(model).values()
    full = sum(4 * layer.in_features * layer.out_features for layer in layers)
    assert sum(buffer.nbytes for layer in layers for buffer in layer.buffers()) < full / 5
    assert not [parameter for layer in layers for parameter in layer.parameters()]
    held, peak = 0, 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    unquantized = sum((2 + 4) * parameter.numel() for parameter in model.parameters())  # As stored, and in fp32.
    assert full / 10 < peak - unquantized < full / 5


def test_dequantizing_changes_no_logit():
    model = dequantize_model(load(CHECKPOINTS / W4))
    assert not gptq_layers(model)
    assert error_from_expected(model, W4) < 1e-2


def test_settings_may_be_in_either_file(tmp_path):
    old, new = copy_of(W4, tmp_path / "old"), copy_of(W4, tmp_path / "new")
    with editing(old / "config.json") as config:
        del config["quantization_config"]
    (old / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true}', encoding="utf-8-sig")
    (old / "model.safetensors").rename(old / "gptq_model-4bit-32g.safetensors")
    (new / "quantize_config.json").unlink()
    assert error_from_expected(load(old), W4) < 1e-2
    assert error_from_expected(load(new), W4) < 1e-2


def test_shards_may_split_a_layer(tmp_path):
    folder = copy_of(W4, tmp_path)
    tensors = load_file(CHECKPOINTS / W4 / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert error_from_expected(load(folder), W4) < 1e-2
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(helpers.UsageError, match=r"model-1\.safetensors is missing"):
        load(folder)


def test_norms_biases_and_tied_embeddings_are_loaded(tmp_path):
    folder = copy_of(W4, tmp_path)
    with editing(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    with editing(folder / "model.safetensors") as tensors:
        del tensors["lm_head.weight"]
        tensors["model.norm.weight"] *= 3
        tensors[f"{LAYER}.bias"] = torch.full((256,), 0.5).half()
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256).half()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    model = load(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.model.norm.weight == 3).all()
    assert (model.get_submodule(LAYER)(torch.zeros(128)) == 0.5).all()


def test_a_layer_may_have_settings_of_its_own(tmp_path):
    folder = copy_of(W4, tmp_path)
    with editing(folder / "model.safetensors") as tensors:
        tensors |= {k: v for k, v in load_file(CHECKPOINTS / W8 / "model.safetensors").items() if LAYER in k}
    with editing(folder / "config.json") as config:
        config["quantization_config"]["dynamic"] = {r"+:.*\.1\.mlp\.up": {"bits": 8}}
    mixed, eight = (load(source).get_submodule(LAYER) for source in (folder, CHECKPOINTS / W8))
    assert torch.equal(mixed.dequantized(), eight.dequantized())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"checkpoint_format": "marlin"}, "Marlin"),
        ({"is_marlin_format": True}, "Marlin"),
        ({"pack_dtype": "int16"}, "int16"),
        ({"bits": 8}, "qweight has shape .* bits=8"),
        ({"bits": 5}, "bits is 5"),
        ({"group_size": 64}, "qzeros has shape .* group_size=64"),
        ({"group_size": 0}, "group_size is 0"),
    ],
)
def test_wrong_settings_are_refused_by_name(change, named, tmp_path):
    folder = copy_of(W4, tmp_path)
    with editing(folder / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises(helpers.UsageError, match=named):
        load(folder)


@pytest.mark.parametrize("name", [f"{LAYER}.qweight", f"{LAYER}.qzeros", f"{LAYER}.g_idx", "lm_head.weight"])
def test_a_missing_tensor_is_refused_by_name(name, tmp_path):
    folder = copy_of(W4, tmp_path)
    with editing(folder / "model.safetensors") as tensors:
        del tensors[name]
    with pytest.raises(helpers.UsageError, match=f"{name} is missing"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (f"{LAYER}.qweight", torch.zeros(128, 32, dtype=torch.int32), "AWQ"),
        (f"{LAYER}.qweight", torch.zeros(16, 256), "int32"),
        (f"{LAYER}.g_idx", torch.full((128,), 4, dtype=torch.int32), "group outside 0 to 3"),
        ("model.layers.2.input_layernorm.weight", torch.ones(128), "no place for the tensor model.layers.2"),
        ("model.norm.weight", torch.ones(64), "norm.weight of .* has shape"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(name, tensor, named, tmp_path):
    folder = copy_of(W4, tmp_path)
    with editing(folder / "model.safetensors") as tensors:
        tensors[name] = tensor
    with pytest.raises(helpers.UsageError, match=named):
        load(folder)


def relabel(folder, checkpoint_format):
    with editing(folder / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = checkpoint_format
    return folder


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name.endswith("_sym")])
def test_symmetric_zero_points_under_the_wrong_label_are_refused(name, tmp_path):
    with pytest.raises(helpers.UsageError, match='set "checkpoint_format" to "gptq" '):
        load(relabel(copy_of(name, tmp_path), "gptq_v2"))

    model = load(CHECKPOINTS / name)
    for layer in gptq_layers(model).values():
        layer.less_one = False
    model.save_pretrained(tmp_path / "v2")
    with pytest.raises(helpers.UsageError, match='set "checkpoint_format" to "gptq_v2"'):
        load(tmp_path / "v2")
    assert error_from_expected(load(relabel(tmp_path / "v2", "gptq_v2")), name) < 1e-2


@pytest.mark.parametrize(("name", "wrong", "right"), [(W4, "gptq_v2", "gptq"), (f"{W4}_v2", "gptq", "gptq_v2")])
def test_asymmetric_zero_points_under_the_wrong_label_get_a_warning(name, wrong, right, tmp_path):
    folder, cure = relabel(copy_of(name, tmp_path), wrong), f'set "checkpoint_format" to "{right}"'
    with pytest.warns(UserWarning, match=cure):
        load(folder)
    assert cure in helpers.diagnose(folder).faults[0].message


def test_an_unquantized_checkpoint_is_sent_to_load():
    with pytest.raises(helpers.UsageError, match=r"no GPTQ settings.*helpers\.load"):
        load(CHECKPOINTS / "base_fp16")
