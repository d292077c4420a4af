"""Lesson 06's references against bitsandbytes."""

import pytest
import torch

from helpers.course.checks.quantized_loading.reference import nf4_bytes, quantize_int8
from helpers.course.nf4 import NF4_LEVELS, dequantize_nf4, pack_codes, quantize_nf4
from helpers.course.widgets.quantized_loading import levels_explorer
from helpers.quant.bnb import import_bitsandbytes


@pytest.fixture(scope="module")
def theirs():
    return import_bitsandbytes().functional


def random_weight(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 3


def test_int8_is_bitsandbytes(theirs):
    weight = random_weight(8, 64)
    codes, absmax, _ = theirs.int8_vectorwise_quant(weight)
    torch.testing.assert_close(quantize_int8(weight), (codes, absmax), atol=0, rtol=0)


def test_the_levels_are_bitsandbytes(theirs):
    assert torch.equal(NF4_LEVELS, theirs.get_4bit_type("nf4", device="cpu"))


@pytest.mark.parametrize(("shape", "block_size"), [((8, 128), 64), ((4, 96), 64), ((6, 32), 32)])
def test_nf4_writes_bitsandbytes_bytes(theirs, shape, block_size):
    weight = random_weight(*shape)
    packed, state = theirs.quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
    codes, absmax = quantize_nf4(weight, block_size)
    assert torch.equal(pack_codes(codes), packed.flatten())
    assert torch.equal(absmax, state.absmax)


def test_nf4_reads_bitsandbytes_bytes(theirs):
    packed, state = theirs.quantize_4bit(random_weight(8, 128), quant_type="nf4")
    expected = theirs.dequantize_4bit(packed, state)
    torch.testing.assert_close(dequantize_nf4(packed.flatten(), state.absmax, (8, 128)), expected)


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("rows", [1, 256, 257])
def test_the_byte_count_is_what_bitsandbytes_holds(theirs, rows, double_quant):
    packed, state = theirs.quantize_4bit(random_weight(rows, 64), quant_type="nf4", compress_statistics=double_quant)
    held = packed.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if double_quant else 0)
    assert nf4_bytes(rows * 64, 64, double_quant) == held


def test_every_control_of_the_explorer_redraws_it():
    controls, view = levels_explorer(random_weight(64, 128)).children
    for control in controls.children:
        before, control.index = view.value, 1
        assert view.value != before
