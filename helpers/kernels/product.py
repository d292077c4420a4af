"""A linear layer whose weights are packed. Lesson 16 builds the 4-bit case.

With few rows, reading the weights takes all of the time, so they are read packed and unpacked in registers. With many
rows, the arithmetic takes the time. Then the matrix is unpacked once, and cuBLAS multiplies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Float
from helpers.kernels.cards import Card, card_of
from helpers.kernels.formats import READERS, GptqMatrix, Matrix

SUM_TILE = 512
SMALL_TILE_IN = 32


@triton.jit(do_not_specialize=["num_rows"])
def product_kernel(
    x_ptr: tl.tensor,
    matrix: tl.tuple,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    read_tile: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    """One program takes TILE_OUT outputs of every row, and sums over one split of the inputs."""
    rows = tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.program_id(0).to(tl.int64) * TILE_OUT + tl.arange(0, TILE_OUT)[None, :]
    split, num_splits = tl.program_id(1), tl.num_programs(1)

    total = tl.zeros([TILE_ROWS, TILE_OUT], tl.float32)
    for tile in range(split, tl.cdiv(inputs, TILE_IN), num_splits):
        start = tile * TILE_IN
        indices = start + tl.arange(0, TILE_IN)[None, :]
        x = tl.load(x_ptr + rows * inputs + indices, (rows < num_rows) & (indices < inputs), other=0.0)
        weights = read_tile(matrix, start, columns, inputs, outputs, TILE_IN)
        total = tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")

    offsets = (split * num_rows + rows) * outputs + columns
    tl.store(out_ptr + offsets, total, (rows < num_rows) & (columns < outputs))


@triton.jit(do_not_specialize=["num_splits"])
def sum_kernel(
    partial_ptr: tl.tensor, out_ptr: tl.tensor, num_splits: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> None:
    """Add up the splits. Atomic additions would save this launch, but their order and rounding would vary."""
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in range(num_splits):
        total += tl.load(partial_ptr + split * size + offsets, offsets < size, other=0.0)
    tl.store(out_ptr + offsets, total, offsets < size)


@triton.jit
def unpack_kernel(
    matrix: tl.tuple,
    out_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    read_tile: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    """One program writes one tile of the plain matrix, which is [out, in]."""
    columns = tl.program_id(0).to(tl.int64) * TILE_OUT + tl.arange(0, TILE_OUT)[None, :]
    start = tl.program_id(1) * TILE_IN
    rows = start + tl.arange(0, TILE_IN)[:, None]
    weights = read_tile(matrix, start, columns, inputs, outputs, TILE_IN)
    tl.store(out_ptr + columns * inputs + rows, weights, (rows < inputs) & (columns < outputs))


def packed_linear(
    x: Float[Tensor, "row in"], matrix: Matrix, bias: Tensor | None, outputs: int
) -> Float[Tensor, "row out"]:
    card = card_of(x.device)
    num_rows, inputs = x.shape
    read_tile = READERS[type(matrix)]
    # A tile needs far more registers in fp32, and also if each weight loads a scale of its own.
    is_large = x.dtype == torch.float32 or (isinstance(matrix, GptqMatrix) and matrix.g_idx is not None)
    tile_in = SMALL_TILE_IN if is_large else card.tile_in
    num_column_tiles = triton.cdiv(outputs, card.tile_out)

    if num_rows > max(card.row_tiles):
        weight = x.new_empty(outputs, inputs)
        grid = num_column_tiles, triton.cdiv(inputs, tile_in)
        unpack_kernel[grid](
            matrix, weight, inputs, outputs, read_tile, tile_in, card.tile_out, num_warps=card.product_warps
        )
        return F.linear(x, weight, bias)

    tile_rows = min(size for size in card.row_tiles if size >= num_rows)
    num_splits = count_splits(card, num_rows, inputs, num_column_tiles)
    out = x.new_empty(num_rows, outputs)
    partial = out if num_splits == 1 else x.new_empty(num_splits, num_rows, outputs, dtype=torch.float32)
    product_kernel[num_column_tiles, num_splits](
        *(x.contiguous(), matrix, partial, num_rows, inputs, outputs),
        *(read_tile, tile_rows, tile_in, card.tile_out),
        num_warps=card.product_warps,
        num_stages=card.row_tiles[tile_rows],
    )
    if num_splits > 1:
        sum_kernel[(triton.cdiv(out.numel(), SUM_TILE),)](partial, out, num_splits, out.numel(), SUM_TILE)
    return out if bias is None else out.add_(bias)


def count_splits(card: Card, num_rows: int, inputs: int, num_column_tiles: int) -> int:
    """Split the inputs until every SM has two programs, unless the partial sums would add much traffic.

    For each output and row, a split writes 4 bytes and reads them again. So a split gets at least 256 inputs for each
    row, whose 4-bit weights take 128 bytes: the partial sums then add a sixteenth to the traffic at most.
    """
    wanted = triton.cdiv(2 * card.num_sms, num_column_tiles)
    affordable = inputs // (256 * max(num_rows, 1))
    return max(min(wanted, affordable), 1)
