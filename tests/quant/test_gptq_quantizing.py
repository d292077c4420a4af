import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import helpers
from helpers.quant.damage import held_out_text, mean_kl, relative_error
from helpers.quant.gptq.linear import gptq_layers
from helpers.quant.gptq.rounding import fit_grid, hessian, inverse_factor, round_layer, round_to_nearest
from tests.quant.support import editing, logits, tiny_architecture
from tests.support import SMOL, save_tiny, solo_generate

TEXT = "The capital of France is Paris. There are 24 hours in a day. " * 4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


def quantize(source, out, **options):
    return helpers.quantize_gptq(source, out, **{"calibration": TEXT, "progress": False} | options)


def test_mean_kl_is_torchs():
    reference, other = torch.randn(2, 3, 5, 11, generator=torch.Generator().manual_seed(0))
    expected = F.kl_div(other.log_softmax(-1), reference.softmax(-1), reduction="sum") / 15
    assert mean_kl(reference, other) == pytest.approx(expected.item(), rel=1e-5)
    assert mean_kl(torch.tensor([0, -torch.inf]), torch.zeros(2)) == pytest.approx(0.6931, abs=1e-4)


def test_rounding_in_blocks_equals_solving_afresh_after_every_input():
    """The slow way: fix one input's weights, then move all the later ones to their least-squares optimum."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(150, 4, generator=generator), torch.randn(150, 150, generator=generator)
    matrix = hessian(torch.randn(400, 150, generator=generator) @ mixing, damping=0.1)
    scale, zero = fit_grid(weight, 4, sym=False)
    moved, expected = weight.clone(), []
    for i in range(150):
        expected.append(round_to_nearest(moved[i], scale, zero, 4))
        error = moved[i] - scale * (expected[-1] - zero)
        moved[i + 1 :] += torch.outer(torch.linalg.solve(matrix[i + 1 :, i + 1 :], matrix[i + 1 :, i]), error)
    assert torch.equal(round_layer(weight, inverse_factor(matrix), 4, 150, sym=False)[0], torch.stack(expected).int())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"group_size": 24, "sym": False}),
        ("gpt2", {"group_size": -1}),
        ("qwen2", {"group_size": 16, "method": "rtn", "act_order": False}),
        ("falcon", {"group_size": 8, "act_order": False}),
    ],
)
def test_a_written_checkpoint_loads_and_generates(architecture, options, tmp_path):
    source = save_tiny(tmp_path / "base", architecture, tie_word_embeddings=architecture == "gpt2")
    lm = helpers.load(quantize(source, tmp_path / "out", bits=8, **options), dtype="fp32")
    model = lm.as_transformers()
    assert len(gptq_layers(model)) >= 8
    assert 0 < mean_kl(logits(helpers.load(source).as_transformers()), logits(model)) < 0.01
    expected = solo_generate(model, lm.tokenizer.encode("Hello"), 4, {lm.tokenizer.eos_token_id})
    assert list(lm.generate(["Hello", "What is the capital of France?"], 4)[0].token_ids) == expected


def test_a_layer_whose_weight_the_model_reads_directly_stays_plain(tmp_path):
    source = save_tiny(tmp_path / "base")
    original = tiny_architecture("mamba")
    original.save_pretrained(source)
    model = helpers.load_gptq(quantize(source, tmp_path / "out", bits=8), device="cpu")
    assert relative_error(logits(original), logits(model)) < 0.1


def test_tensors_that_transformers_renames_are_found(tmp_path):
    source = save_tiny(tmp_path / "base")
    original = tiny_architecture("gpt_neox")
    original.save_pretrained(source)
    folder = quantize(source, tmp_path / "out", bits=8)
    assert "embed_out.weight" in load_file(folder / "model.safetensors")
    assert mean_kl(logits(original), logits(helpers.load_gptq(folder, device="cpu"))) < 0.01


def test_tensors_without_the_base_models_prefix_are_found(tmp_path):
    folder = quantize(save_tiny(tmp_path / "base", "gpt2"), tmp_path / "out")
    expected = logits(helpers.load_gptq(folder))
    with editing(folder / "model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)  # As in OpenAI's own GPT-2.
    assert torch.equal(logits(helpers.load_gptq(folder)), expected)


def test_a_device_that_prefers_bf16_changes_no_unquantized_tensor(base, tmp_path, monkeypatch):
    monkeypatch.setattr("helpers.quant.quantizing.pick_dtype", lambda *_: torch.bfloat16)  # As on a GPU.
    before, after = (load_file(folder / "model.safetensors") for folder in (base, quantize(base, tmp_path / "out")))
    for name in ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"):
        assert torch.equal(after[name], before[name])


def test_each_bit_lessens_the_damage(base, tmp_path):
    reference = logits(helpers.load(base).as_transformers())
    folders = [quantize(base, tmp_path / str(bits), bits=bits, group_size=8, sym=False) for bits in (2, 3, 4, 8)]
    damage = [mean_kl(reference, logits(helpers.load_gptq(folder))) for folder in folders]
    assert damage == sorted(damage, reverse=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"bits": 6}, "bits is 6"),
        ({"method": "awq"}, "method is"),
        ({"damping": 0}, "damping is"),
        ({"calibration": []}, "0 tokens"),
        ({"calibration": [1]}, "not text"),
        ({"calibration": "\x01" * 65_537}, "65,536"),
    ],
)
def test_bad_options_leave_nothing_behind(options, named, base, tmp_path):
    with pytest.raises(helpers.UsageError, match=named):
        quantize(base, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(base):
    with pytest.raises(helpers.UsageError, match="already exists"):
        quantize(base, base)


@pytest.mark.slow
def test_gptq_beats_rounding_to_nearest_on_text_that_it_has_not_seen(tmp_path):
    lm = helpers.load(SMOL, dtype="fp32")
    ids = torch.tensor([lm.tokenizer.encode(held_out_text())])
    reference = logits(lm.as_transformers(), ids)
    gptq = helpers.load(helpers.quantize_gptq(SMOL, tmp_path / "gptq"), dtype="fp32")
    rtn = helpers.load_gptq(helpers.quantize_gptq(SMOL, tmp_path / "rtn", method="rtn", act_order=False), "fp32")
    assert mean_kl(reference, logits(gptq.as_transformers(), ids)) < 0.7 * mean_kl(reference, logits(rtn, ids))
    assert "Paris" in gptq.chat().send("What is the capital of France?", 10).text
    assert helpers.diagnose(gptq, lm).ok
    assert helpers.diagnose(rtn, lm).ok
