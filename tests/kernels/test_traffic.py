"""A decode step of Llama-3.1-8B moves little more than its weights and its cache."""

import pytest
import torch

from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.backends.fast.ops.triton_ops import TritonOps
from tests.kernels.shapes import FORMATS, MODELS, llama

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")]
SMALL = llama(512, 256, 512, 4, 2, 64, num_layers=3)


@pytest.fixture
def traffic():
    from tests.kernels import traffic  # Importing it turns the interpreter on.

    return traffic


@pytest.mark.parametrize("weight_format", FORMATS)
def test_one_row(traffic, weight_format):
    ratios = traffic.ratios(MODELS["Llama-3.1-8B"], weight_format, traffic.BATCHES["1 row of 2,000"], TritonOps())
    assert 1 <= ratios["from memory"] <= ratios["all"] <= 1.15


@pytest.mark.parametrize("weight_format", ["dense", "w8", "gptq"])
def test_one_long_row_among_short_ones(traffic, weight_format):
    lengths = traffic.BATCHES["8,000 and 3 of 100"]
    ratios = traffic.ratios(MODELS["Llama-3.1-8B"], weight_format, lengths, TritonOps())
    assert 1 <= ratios["from memory"] <= ratios["all"] <= 1.15


def test_32_rows_in_4_bits_load_their_activations_many_times_but_nothing_else(traffic):
    ratios = traffic.ratios(MODELS["Llama-3.1-8B"], "gptq", traffic.BATCHES["8,000 and 31 of 100"], TritonOps())
    assert 1 <= ratios["from memory"] <= 1.15


def test_the_count_shows_the_copies_that_torchs_ops_make(traffic):
    assert traffic.ratios(SMALL, "gptq", [100], TorchOps())["all"] > 5


def test_one_column_and_one_key_head_count_the_same_as_all_the_programs(traffic):
    counts = [traffic.moved_bytes(SMALL, "gptq", [40, 9], TritonOps(), every) for every in (True, False)]
    assert counts[0] == counts[1]
