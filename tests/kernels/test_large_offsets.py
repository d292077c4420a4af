"""Tensors of more than 2**31 elements. Memory that is never touched costs nothing, so only the far end is used."""

import mmap
from math import prod
from unittest.mock import patch

import pytest
import torch
import triton.language as tl
from torch.nn import functional as F
from triton.runtime.interpreter import interpreter_builder

from helpers.kernels import product
from helpers.kernels.attention import paged_attention
from helpers.kernels.formats import GptqMatrix, W8Matrix, read_gptq, read_w8
from helpers.kernels.rope import rope_and_store
from tests.kernels.interpreter import checking_bounds

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter; see test_on_gpu.py"),
    pytest.mark.slow,
]
MAP_NORESERVE = 0x4000


@pytest.fixture(autouse=True)
def bounds():
    torch.manual_seed(0)
    with checking_bounds():
        yield


def huge(*shape, dtype):
    assert prod(shape) > 2**31
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.mark.parametrize(("kv_heads", "num_slots"), [(2, 2**24 + 64), (1, 2**25 + 64)])
def test_the_last_block_of_a_huge_pool(kv_heads, num_slots):
    pool = huge(2, kv_heads, num_slots, 64, dtype=torch.float16)
    q, k, v = torch.randn(3, 3, kv_heads, 64).half()
    slots, table = num_slots - 16 + torch.arange(3), torch.tensor([[num_slots // 16 - 1]])
    rope_and_store(q, k, v, None, pool, slots)
    assert torch.equal(pool[:, :, slots], torch.stack([k, v]).transpose(1, 2))
    actual = paged_attention(q, pool, table, torch.zeros(3, dtype=torch.int64), torch.arange(3), 16, 0, 0.125)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1).float() for x in (q, k, v)), is_causal=True)
    torch.testing.assert_close(actual.float(), expected.transpose(0, 1), atol=5e-3, rtol=0)


def as_program(first, second):
    """Make a launch of one program take the part of a later program."""
    set_index = interpreter_builder.set_grid_idx

    def set_later_index(*index):
        set_index(*index)
        interpreter_builder.grid_idx = (first, second, 0)

    return patch.object(interpreter_builder, "set_grid_idx", set_later_index)


def test_the_last_outputs_of_a_huge_int8_matrix():
    outputs, inputs = 2**24 + 64, 128
    levels, scales = huge(outputs, inputs, dtype=torch.int8), torch.empty(outputs, 4, dtype=torch.half)
    levels[-64:], scales[-64:] = torch.randint(-127, 128, (64, inputs)), 0.5
    matrix, x, out = W8Matrix(levels, scales, tl.constexpr(32)), torch.randn(1, inputs), torch.empty(1, outputs)
    unpacked = huge(outputs, inputs, dtype=torch.half)
    with as_program(outputs // 64 - 1, 0):
        product.product_kernel[1, 1](x, matrix, out, 1, inputs, outputs, read_w8, 16, 128, 64)
        product.unpack_kernel[1, 1](matrix, unpacked, inputs, outputs, read_w8, 128, 64)
    torch.testing.assert_close(out[:, -64:], x @ (levels[-64:] * 0.5).T, atol=1e-2, rtol=0)
    assert torch.equal(unpacked[-64:].float(), levels[-64:] * 0.5)


def test_the_last_words_of_a_huge_4_bit_matrix():
    outputs, inputs = 2**20, 2**14 + 128
    words, unpacked = huge(inputs // 8, outputs, dtype=torch.int32), huge(outputs, inputs, dtype=torch.half)
    words[-16:, -64:] = 0x76543210
    zeros, scales = torch.zeros(1, outputs, dtype=torch.uint8), torch.ones(1, outputs, dtype=torch.half)
    matrix = GptqMatrix(words, zeros, scales, None, tl.constexpr(4), tl.constexpr(2**15))
    with as_program(outputs // 64 - 1, inputs // 128 - 1):
        product.unpack_kernel[1, 1](matrix, unpacked, inputs, outputs, read_gptq, 128, 64)
    assert torch.equal(unpacked[-64:, -128:], (torch.arange(128) % 8).half().expand(64, -1))
