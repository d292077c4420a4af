"""Lesson 08's references and its suspect loader, against checkpoints that gptqmodel wrote."""

import numpy
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import helpers
from helpers.course.checks.gptq.reference import act_order_groups, first_bad_layer
from helpers.course.suspect import suspect_loader
from helpers.course.widgets.gptq import misread_explorer, word_explorer
from helpers.quant.dense import dequantize_model
from tests.quant.support import BASE, CHECKPOINTS, IDS, MISREADS, error_from_expected

EIGHT, FOUR = "w8_g32_act_sym", "w4_g128_act_sym"
LATE = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def base():
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def test_the_suspect_ruins_8_bits_from_the_first_layer_and_spares_4(base):
    eight, four = (suspect_loader(CHECKPOINTS / name, "fp32") for name in (EIGHT, FOUR))
    assert error_from_expected(eight, EIGHT) > 1 and error_from_expected(four, FOUR) < 1e-2
    assert first_bad_layer(eight, base, IDS, 0.3) == "model.layers.0.self_attn.q_proj"
    assert first_bad_layer(four, base, IDS, 0.3) is None


@pytest.mark.parametrize("misread", ["masked", "g_idx"])
def test_first_bad_layer_finds_one_misread_layer(base, misread):
    model = helpers.load_gptq(CHECKPOINTS / EIGHT, device="cpu")
    MISREADS[misread](model.get_submodule(LATE))
    assert first_bad_layer(dequantize_model(model), base, IDS, 0.05) == LATE


def test_act_order_groups_rebuilds_gptqmodels_g_idx_from_an_activity_that_fits_it():
    g_idx = load_file(CHECKPOINTS / EIGHT / "model.safetensors")[f"{LATE}.g_idx"]
    activity = numpy.empty(len(g_idx))
    activity[numpy.argsort(g_idx.numpy(), kind="stable")] = numpy.arange(len(g_idx), 0, -1)
    assert (g_idx.diff() < 0).any()
    assert act_order_groups(torch.from_numpy(activity).diag(), 32).tolist() == g_idx.tolist()


def test_the_word_explorer_follows_its_controls():
    controls, view = word_explorer(torch.tensor([1, -2], dtype=torch.int32)).children
    index, bits = controls.children
    index.value = 1
    assert "0xFFFFFFFE" in view.value and ">254<" in view.value
    bits.value = 4
    assert ">14<" in view.value and ">254<" not in view.value


def test_the_misread_explorer_draws_the_chosen_reading():
    weight = torch.arange(12.0).view(4, 3)
    controls, view = misread_explorer(weight, weight + 1, {"same": weight.clone, "negated": weight.neg}).children
    before = view.value.partition("alt=")[0]
    controls.children[0].value = "negated"
    assert view.value.partition("alt=")[0] != before
