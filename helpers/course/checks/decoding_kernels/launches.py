"""How lesson 16's kernels are launched. Each function makes the outputs, and chooses the grid and the tile sizes."""

from typing import Any

import torch
from torch import Tensor

from helpers.course.checks.decoding_kernels.reference import Summary
from helpers.course.kernels import triton

DOT_ROWS = 16
"""The heads, or the rows of `x`, are padded to this many, which `tl.dot` accepts on every card."""


def softmax(kernel: Any, scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    rows, seq = scores.shape
    maximum, total = scores.new_empty(rows), scores.new_empty(rows)
    kernel[(rows,)](scores, maximum, total, seq, TILE=tile_size)
    return maximum, total


def attention(kernel: Any, queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    kv_heads, heads, head_dim = queries.shape
    out = torch.empty_like(queries)
    sizes = {"HEADS": DOT_ROWS, "HEAD_DIM": head_dim, "TILE": tile_size}
    kernel[(kv_heads,)](queries, keys, values, out, heads, keys.shape[1], **sizes)
    return out


def paged(
    kernel: Any, queries: Tensor, key_pool: Tensor, value_pool: Tensor, tables: Tensor, lengths: Tensor, block_size: int
) -> Summary:
    requests, heads, head_dim = queries.shape
    summary = queries.new_empty(requests, heads), queries.new_empty(requests, heads), torch.empty_like(queries)
    sizes = {"HEADS": DOT_ROWS, "HEAD_DIM": head_dim, "BLOCK_SIZE": block_size}
    kernel[(requests,)](queries, key_pool, value_pool, tables, lengths, *summary, heads, tables.shape[1], **sizes)
    return summary


def merge(kernel: Any, maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    splits, heads, head_dim = weighted.shape
    out = weighted.new_empty(heads, head_dim)
    sizes = {"SPLITS": triton.next_power_of_2(splits), "HEAD_DIM": head_dim}
    kernel[(heads,)](maxima, totals, weighted, out, splits, heads, **sizes)
    return out


def product(kernel: Any, x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    (rows, inputs), outputs = x.shape, qweight.shape[1]
    out = x.new_empty(rows, outputs)
    tile = 32 if outputs % 32 == 0 else 16
    sizes = {"ROWS": DOT_ROWS, "GROUP_SIZE": group_size, "TILE": tile}
    kernel[(outputs // tile,)](x, qweight, zeros, scales, out, rows, inputs, outputs, **sizes)
    return out
