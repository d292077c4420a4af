"""What lesson 06's last plot measures."""

import pytest
import torch

import helpers
from helpers.course import weight_formats
from helpers.course.weight_formats import Measurement, measure
from helpers.course.widgets import plots
from helpers.course.widgets.quantized_loading import every_format
from helpers.quant.damage import mean_kl
from tests.support import save_tiny

IDS = list(range(3, 103))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODELAB_OPS", "torch")
    monkeypatch.delenv("DECODELAB_QUICK", raising=False)
    return save_tiny(tmp_path, hidden_size=64, max_position_embeddings=128, tie_word_embeddings=True)


@torch.no_grad()
def logits_of(lm):
    return lm.as_transformers()(torch.tensor([IDS])).logits


@pytest.mark.parametrize(("fast", "ops"), [(False, "transformers"), (True, "fast decoder, plain torch")])
def test_the_kl_and_the_size_are_those_of_the_loaded_format(folder, fast, ops, monkeypatch):
    monkeypatch.setenv("DECODELAB_QUICK", "1")
    original = helpers.load(folder, device="cpu")
    rounded = helpers.load(folder, device="cpu", dtype="bfloat16", fast=fast)
    result = measure(rounded.backend, IDS, logits_of(original), mean_kl)
    assert result.kl == pytest.approx(mean_kl(logits_of(original), logits_of(rounded)), rel=0.2) and result.kl > 0
    assert result.num_bytes == pytest.approx(2 * original.as_transformers().num_parameters(), rel=0.02)
    assert result.ops == ops


@pytest.mark.parametrize(("seconds_a_call", "steps", "prefills"), [(1 / 1024, 64, 9), (0.25, 4, 4), (30, 1, 1)])
def test_a_slow_format_is_timed_fewer_times(folder, seconds_a_call, steps, prefills, monkeypatch):
    lm = helpers.load(folder, device="cpu")
    reference, fed, timed = logits_of(lm), [], []

    def seconds(action):
        action()
        timed.append(fed[-1])
        return seconds_a_call

    lm.as_transformers().get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    monkeypatch.setattr(weight_formats, "seconds", seconds)
    result = measure(lm.backend, IDS, reference, mean_kl)
    assert timed == [1] * steps + [len(IDS)] * prefills
    assert (result.decode_speed, result.prefill_speed) == (1 / seconds_a_call, len(IDS) / seconds_a_call)


def test_each_panel_shows_its_own_quantity_and_the_legend_names_the_ops(monkeypatch):
    monkeypatch.setattr(plots, "image", lambda ax, *_: ax.figure)
    measured = {
        "fp32": Measurement(538_060_032, 8e-9, 11.6, 1300.4, "transformers"),
        "fast w8": Measurement(143_025_664, 0.00162, 0.656, 309.3, "fast decoder, plain torch"),
    }
    figure = every_format(measured, "CPU")
    assert {ax.get_title("left").split(":")[0]: [text.get_text() for text in ax.texts] for ax in figure.axes} == {
        "Size": ["538", "143"],
        "Damage": ["0", "0.0016"],
        "Decode": ["12", "0.66"],
        "Prefill": ["1,300", "309"],
    }
    assert [text.get_text() for text in figure.legends[0].texts] == ["transformers", "fast decoder, plain torch"]


def test_a_format_that_overflows_is_drawn_as_nan_and_not_as_no_damage(monkeypatch):
    monkeypatch.setattr(plots, "image", lambda ax, *_: ax.figure)
    figure = every_format({"16 bits": Measurement(269_030_016, float("nan"), 27.0, 80.0, "transformers")}, "GPU")
    assert [text.get_text() for text in figure.axes[1].texts] == ["nan"]
