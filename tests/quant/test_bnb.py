import subprocess
import sys

import pytest
import torch
from torch import nn

import helpers
from helpers.quant import bnb
from helpers.quant.damage import held_out_text, mean_kl, relative_error
from helpers.quant.dense import dequantize_model
from tests.quant.support import WIDE, logits
from tests.support import SMOL, save_tiny


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "falcon"])
@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_every_layer_is_quantized_and_survives_saving(architecture, quant, tmp_path):
    base = save_tiny(tmp_path / "base", architecture)
    lm = helpers.load(base, quant=quant, device="cpu")
    model = lm.as_transformers()
    linears = [layer for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]
    assert len(linears) >= 8
    assert all(map(bnb.is_bnb, linears))
    answer = logits(model)

    model.save_pretrained(tmp_path / "saved")
    lm.tokenizer.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(helpers.load(tmp_path / "saved", device="cpu").as_transformers()), answer)
    with pytest.raises(helpers.UsageError, match="already quantized with bitsandbytes"):
        helpers.load(tmp_path / "saved", quant="nf4")
    assert mean_kl(answer, logits(dequantize_model(model))) < {"nf4": 1e-6, "int8": 0.02}[quant]
    for name, weight in helpers.load(base, device="cpu").as_transformers().named_parameters():
        assert relative_error(weight, model.get_parameter(name)) < {"nf4": 0.11, "int8": 0.01}[quant]


def test_nf4_keeps_its_layout_and_double_quantization_after_a_forward_pass(tmp_path):
    model = helpers.load(save_tiny(tmp_path, **WIDE), quant="nf4", device="cpu").as_transformers()
    layer = model.model.layers[0].mlp.up_proj
    before = bnb.dequantized(layer).clone()
    logits(model)
    state = layer.weight.quant_state
    assert (state.quant_type, state.nested, layer.compute_dtype) == ("nf4", True, torch.float32)
    assert torch.equal(bnb.import_bitsandbytes().functional.dequantize_4bit(layer.weight.data, state).T, before)

    layer.support_avx512bf16_for_cpu = bnb.import_bitsandbytes().functional.has_avx512bf16()  # As others load it.
    logits(model)
    torch.testing.assert_close(bnb.dequantized(layer).float(), before, rtol=0.02, atol=1e-3)


def test_a_checkpoint_saved_in_bf16_runs_and_dequantizes_in_the_dtype_asked_for(tmp_path):
    lm = helpers.load(save_tiny(tmp_path / "base", **WIDE), quant="nf4", device="cpu", dtype="bf16")
    lm.as_transformers().save_pretrained(tmp_path / "saved")
    lm.tokenizer.save_pretrained(tmp_path / "saved")
    model = helpers.load(tmp_path / "saved", device="cpu").as_transformers()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32, torch.uint8}
    answer = logits(model)
    torch.testing.assert_close(logits(dequantize_model(model)), answer, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_loading_and_generating_print_nothing(tmp_path):
    script = """if True:
        import sys, helpers
        helpers.load(sys.argv[1]).generate(["Hello"], 2)
        assert "bitsandbytes" not in sys.modules and "peft" not in sys.modules
        for quant in ("nf4", "int8"):
            helpers.load(sys.argv[1], quant=quant).generate(["Hello", "Who are you?"], 2)
    """
    run = subprocess.run([sys.executable, "-c", script, save_tiny(tmp_path)], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "most_damage"), [("nf4", 0.3), ("int8", 0.05)])
def test_the_real_model_shrinks_and_still_answers(quant, most_damage):
    full, small = helpers.load(SMOL, dtype="fp32"), helpers.load(SMOL, quant=quant)
    assert small.as_transformers().get_memory_footprint() < 0.42 * full.as_transformers().get_memory_footprint()
    assert "Paris" in small.chat().send("What is the capital of France?", 10).text
    report = helpers.diagnose(small, full, text=held_out_text())
    assert report.ok
    assert report.kl < most_damage


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_cuda_agrees_with_the_cpu(quant, tmp_path, device):
    pytest.importorskip("bitsandbytes")
    base = save_tiny(tmp_path, **WIDE)
    cpu, cuda = (helpers.load(base, quant=quant, device=each).as_transformers() for each in ("cpu", device))
    assert mean_kl(logits(cpu), logits(cuda)) < 0.1
