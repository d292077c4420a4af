"""Each kernel against torch's own functions in float64, on awkward sizes, with every access checked for its bounds."""

from contextlib import ExitStack
from math import ceil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from triton.language import constexpr

from helpers.backends.fast.blocks import BLOCK_SIZE, blocks_needed, slot_of
from helpers.kernels import cards
from helpers.kernels.attention import paged_attention
from helpers.kernels.formats import GptqMatrix, Nf4Matrix, W8Matrix
from helpers.kernels.norm import add_and_norm, rms_norm
from helpers.kernels.product import count_splits, packed_linear
from helpers.kernels.rope import rope_and_store
from helpers.kernels.swiglu import swiglu
from helpers.quant import nf4
from helpers.quant.gptq.packing import pack
from tests.kernels.interpreter import checking_bounds, multiplying_bfloat16, patching_once

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter; see test_on_gpu.py"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about lanes that a mask then drops.
]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
dtypes = st.sampled_from(list(TOLERANCES))
seeds = st.integers(0, 1000)


@pytest.fixture(autouse=True, params=[(9, 0), pytest.param((7, 5), marks=pytest.mark.slow)], ids=["H100", "T4"])
def card(request, monkeypatch):
    """Kernels find NaN in the memory that they are given to write to, as they might on a GPU."""
    monkeypatch.setattr(cards, "INTERPRETED", cards.describe(request.param, num_sms=40))
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: poison(empty(*args, **kwargs)))
    with ExitStack() as stack:
        for hook in (patching_once, multiplying_bfloat16, checking_bounds):
            stack.enter_context(hook())
        yield cards.INTERPRETED


def poison(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def assert_close(actual, expected, dtype, min_size=1e-3):
    assert actual.dtype == dtype
    atol = TOLERANCES[dtype] * max(expected.abs().max().item(), min_size)
    torch.testing.assert_close(actual.double(), expected, atol=atol, rtol=0)


@given(seeds, dtypes, st.integers(1, 3), st.integers(1, 300), st.sampled_from([1e-3, 1, 1e3]))
def test_the_norm(seed, dtype, rows, dim, size):
    torch.manual_seed(seed)
    x, update = (torch.randn(rows, 2 * dim) * size).to(dtype).chunk(2, dim=1)  # Neither is contiguous.
    weight = torch.randn(dim)
    assert_close(rms_norm(x, weight, 1e-5), F.rms_norm(x.double(), [dim], weight.double(), 1e-5), dtype)
    total, normed = add_and_norm(x, update, weight, 1e-5)
    assert_close(total, x.double() + update.double(), dtype)
    assert_close(normed, F.rms_norm(total.double(), [dim], weight.double(), 1e-5), dtype)


@given(seeds, dtypes, st.integers(1, 3), st.integers(1, 2100), st.sampled_from(["silu", "gelu_pytorch_tanh"]))
def test_swiglu(seed, dtype, rows, dim, activation):
    torch.manual_seed(seed)
    gate_up = (3 * torch.randn(rows, 2 * dim)).to(dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    expected = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    assert_close(swiglu(gate_up, activation), expected, dtype)


@given(seeds, dtypes, st.integers(1, 3), st.integers(1, 5), st.integers(1, 20), st.data())
def test_rope_turns_pairs_as_complex_numbers_and_writes_only_its_slots(seed, dtype, kv_heads, group, half, data):
    torch.manual_seed(seed)
    pairs, sizes = data.draw(st.integers(0, half)), [kv_heads * group, kv_heads, kv_heads]
    q, k, v = torch.randn(3, sum(sizes), 2 * half).to(dtype).split(sizes, dim=1)
    angles, slots = 10 * torch.randn(3, pairs), torch.randperm(32)[:3]
    pool = torch.full((2, kv_heads, 32, 2 * half), 7, dtype=dtype)

    def turned(x):
        first, second, rest = x.double().split([pairs, pairs, 2 * (half - pairs)], dim=-1)
        numbers = torch.complex(first, second) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([numbers.real, numbers.imag, rest], dim=-1)

    expected = pool.double()
    expected[:, :, slots] = torch.stack([turned(k), v.double()]).transpose(1, 2)
    actual = rope_and_store(q, k, v, (angles.cos(), angles.sin()) if pairs else None, pool, slots)
    assert_close(actual, turned(q), dtype)
    assert_close(pool, expected, dtype)


@given(
    seeds,
    dtypes,
    st.lists(st.integers(1, 40) | st.integers(120, 420), min_size=1, max_size=3),
    st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 4, 17]), st.sampled_from([6, 22, 64, 96])),
    st.sampled_from([0, 0, 1, 17, 200]),
    st.sampled_from([0.2, 30.0]),
)
def test_attention_over_ragged_rows_in_scattered_blocks_among_nan(seed, dtype, lengths, heads, window, scale):
    torch.manual_seed(seed)
    kv_heads, group, head_dim = heads
    num_blocks = sum(map(blocks_needed, lengths)) + 1
    pool = torch.full((2, kv_heads, num_blocks * BLOCK_SIZE, head_dim), torch.nan, dtype=dtype)
    tables = torch.full((len(lengths), num_blocks), 2**40)  # Following a spare entry would leave the pool.
    free, histories = torch.randperm(num_blocks).tolist(), []
    for row, length in enumerate(lengths):
        table = [free.pop() for _ in range(blocks_needed(length))]
        tables[row, : len(table)] = torch.tensor(table)
        histories.append(torch.randn(2, kv_heads, length, head_dim).to(dtype))
        pool[:, :, [slot_of(table, position) for position in range(length)]] = histories[-1]

    # The first row has a second token, from its middle, which must not see what comes after it.
    tokens = [*((row, length - 1) for row, length in enumerate(lengths)), (0, lengths[0] // 2)]
    sequences, positions = torch.tensor(tokens).T.contiguous()
    q = torch.randn(len(tokens), kv_heads * group, head_dim).to(dtype)
    actual = paged_attention(q, pool, tables, sequences, positions, BLOCK_SIZE, window, scale)
    for index, (row, position) in enumerate(tokens):
        first = max(position + 1 - window, 0) if window else 0
        keys, values = histories[row][:, :, first : position + 1].double()
        expected = F.scaled_dot_product_attention(
            q[index, :, None].double(), keys, values, scale=scale, enable_gqa=True
        )
        torch.testing.assert_close(actual[index].double(), expected[:, 0], atol=max(TOLERANCES[dtype], 1e-3), rtol=0)


def random_matrix(kind, inputs, outputs):
    """Return a packed matrix, and the weights [in, out] that it stands for."""
    name, bits, group_size = kind
    groups = torch.arange(inputs) // group_size
    scales = (torch.rand(ceil(inputs / group_size), outputs) + 0.5).half() / 2**bits
    levels = torch.randint(2**bits, (inputs, outputs))
    if name == "w8":
        matrix = W8Matrix((levels - 128).T.to(torch.int8).contiguous(), scales.T.contiguous(), constexpr(group_size))
        return matrix, (levels - 128) * scales[groups].double()
    if name == "nf4":
        table = torch.tensor(nf4.LEVELS)
        return Nf4Matrix(pack(levels, 4), scales, table, constexpr(group_size)), table[levels] * scales[groups].double()
    if name == "symmetric":
        matrix = GptqMatrix(pack(levels, bits), None, scales, None, constexpr(bits), constexpr(group_size))
        return matrix, (levels - 2 ** (bits - 1)) * scales[groups].double()
    zeros, g_idx = torch.randint(2**bits, scales.shape, dtype=torch.uint8), None
    if name == "act-order":
        groups = groups[torch.randperm(inputs)]
        g_idx = groups.int()
    matrix = GptqMatrix(pack(levels, bits), zeros, scales, g_idx, constexpr(bits), constexpr(group_size))
    return matrix, (levels - zeros[groups]) * scales[groups].double()


@pytest.mark.parametrize(
    "kinds",
    [
        [("w8", 8, 32)],
        [("nf4", 4, 64)],
        [("symmetric", 4, 32), ("symmetric", 8, 32)],
        [("gptq", 4, 128), ("gptq", 4, 16), ("gptq", 8, 32), ("gptq", 2, 64), ("gptq", 4, 1024)],
        [("act-order", 4, 32), ("act-order", 8, 48)],
    ],
    ids=lambda kinds: kinds[0][0],
)
@given(
    seeds, dtypes, st.sampled_from([1, 1, 2, 4, 5, 16, 17, 64, 65]), st.integers(1, 600), st.integers(1, 140), st.data()
)
def test_packed_products(kinds, seed, dtype, rows, inputs, outputs, data):
    torch.manual_seed(seed)
    matrix, weights = random_matrix(data.draw(st.sampled_from(kinds)), inputs, outputs)
    x, bias = torch.randn(rows, inputs).to(dtype), torch.randn(outputs).to(dtype) if seed % 2 else None
    expected = x.double() @ weights + (0 if bias is None else bias.double())
    typical_size = (x.double().square() @ weights.square()).sqrt().max().item()  # A sum may cancel to nearly 0.
    assert_close(packed_linear(x, matrix, bias, outputs), expected, dtype, typical_size)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 1300), (3, 1700)])
def test_a_product_whose_inputs_are_split_among_programs(card, rows, inputs):
    torch.manual_seed(0)
    assert count_splits(card, rows, inputs, num_column_tiles=2) > 1
    matrix, weights = random_matrix(("gptq", 4, 128), inputs, 70)
    x, bias = torch.randn(rows, inputs), torch.randn(70)
    assert_close(packed_linear(x, matrix, bias, 70), x.double() @ weights + bias, torch.float32)


def test_nan_in_a_cached_key_reaches_the_output():
    """The engine finds an overflow by the NaN in its logits, so the merge must not take it for an empty split."""
    pool, zero = torch.ones(2, 1, 320, 16), torch.tensor([0])
    pool[0, 0, 200] = torch.nan
    out = paged_attention(torch.ones(1, 1, 16), pool, torch.arange(20)[None], zero, zero + 299, BLOCK_SIZE, 0, 1.0)
    assert out.isnan().all()
