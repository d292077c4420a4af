"""Decode attention over a paged KV cache, which reads each block where it lies. Lesson 16 builds these kernels.

One token has too few heads to keep a GPU busy. So its keys are split among several programs, and a second kernel
merges their results. The launch depends only on the number of tokens, and so one CUDA graph serves every length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers.axes import Float, Int
from helpers.kernels.cards import card_of

MAX_SPLITS = 32
MAX_PARTIALS = 1024
"""About the most splits that a step's tokens get in all. The limit bounds the memory of the partial results."""


@triton.jit(do_not_specialize=["table_width", "window", "min_split_keys"])
def attention_kernel(
    q_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    scale: tl.tensor,
    num_slots: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    min_split_keys: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """One program takes one split of a token's keys, for the GROUP query heads that share one key head."""
    token = tl.program_id(0).to(tl.int64)
    kv_head, num_kv_heads = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    split, num_splits = tl.program_id(2), tl.num_programs(2)

    # The token sees the positions from `first` up to `length`. This program takes those from `start` up to `end`.
    length = tl.load(positions_ptr + token).to(tl.int32) + 1
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    split_keys = tl.maximum(tl.cdiv(length - first, num_splits * TILE_KEYS) * TILE_KEYS, min_split_keys)
    start = first + split * split_keys
    end = tl.minimum(start + split_keys, length)

    is_head = tl.arange(0, TILE_HEADS) < GROUP
    heads = (token * num_kv_heads + kv_head) * GROUP + tl.arange(0, TILE_HEADS)
    results = heads * num_splits + split
    if start >= end:  # A short sequence leaves its later splits empty.
        tl.store(logsumexp_ptr + results, -float("inf"), is_head)
        return

    dims = tl.arange(0, TILE_DIM)[None, :]
    head_mask = is_head[:, None] & (dims < HEAD_DIM)
    q = tl.load(q_ptr + heads[:, None] * HEAD_DIM + dims, head_mask, other=0.0)
    table_ptr = tables_ptr + tl.load(sequences_ptr + token) * table_width
    keys_ptr = pool_ptr + kv_head * num_slots * HEAD_DIM
    values_ptr = pool_ptr + (num_kv_heads + kv_head) * num_slots * HEAD_DIM

    # The online softmax: for each head, the highest score so far, and two sums that are relative to that score.
    maximum = tl.full([TILE_HEADS], -float("inf"), tl.float32)
    total = tl.zeros([TILE_HEADS], tl.float32)
    weighted = tl.zeros([TILE_HEADS, TILE_DIM], tl.float32)
    for tile_start in range(start, end, TILE_KEYS):
        positions = tile_start + tl.arange(0, TILE_KEYS)
        is_key = positions < end
        blocks = tl.load(table_ptr + positions // BLOCK_SIZE, is_key, other=0)
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = slots[:, None] * HEAD_DIM + dims
        mask = is_key[:, None] & (dims < HEAD_DIM)  # A spare slot may hold NaN, so it is never loaded.
        keys = tl.load(keys_ptr + offsets, mask, other=0.0)
        values = tl.load(values_ptr + offsets, mask, other=0.0)

        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_key[None, :], scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        correction = tl.exp(maximum - new_maximum)
        powers = tl.exp(scores - new_maximum[:, None])
        total = total * correction + tl.sum(powers, axis=1)
        weighted = weighted * correction[:, None] + tl.dot(powers.to(values.dtype), values, input_precision="ieee")
        maximum = new_maximum

    tl.store(partial_ptr + results[:, None] * HEAD_DIM + dims, weighted / total[:, None], head_mask)
    tl.store(logsumexp_ptr + results, maximum + tl.log(total), is_head)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    partial_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One program takes one head of one token. It weighs each split by that split's share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    results = head * num_splits + splits

    logsumexp = tl.load(logsumexp_ptr + results, splits < num_splits, other=-float("inf"))
    mask = (logsumexp != -float("inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    partial = tl.load(partial_ptr + results[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    shares = tl.exp(logsumexp - tl.max(logsumexp, axis=0))
    merged = tl.sum(shares[:, None] * partial, axis=0) / tl.sum(shares, axis=0)
    tl.store(out_ptr + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def paged_attention(
    q: Float[Tensor, "token head head_dim"],
    pool: Float[Tensor, "2 kv_head slot head_dim"],
    tables: Int[Tensor, "sequence block"],
    sequences: Int[Tensor, " token"],
    positions: Int[Tensor, " token"],
    block_size: int,
    window: int,
    scale: float,
) -> Float[Tensor, "token head head_dim"]:
    """Let each token attend to its sequence's keys up to its own position, or to the last `window` of them."""
    card = card_of(q.device)
    num_tokens, num_heads, head_dim = q.shape
    _, num_kv_heads, num_slots, _ = pool.shape
    group = num_heads // num_kv_heads

    # Short splits give idle SMs work. Once all SMs have work, only a long sequence is worth splitting.
    min_split_keys = 128 if num_tokens * num_kv_heads < card.num_sms else 512
    max_length = tables.shape[1] * block_size
    num_splits = min(MAX_SPLITS, triton.cdiv(MAX_PARTIALS, num_tokens), triton.cdiv(max_length, min_split_keys))
    tile_dim = max(triton.next_power_of_2(head_dim), 16)  # tl.dot needs 16 or more along the summed axis.
    tile_keys = min(max(card.key_tile_bytes // (tile_dim * q.element_size()), 16), 128)
    tile_heads = max(triton.next_power_of_2(group), min(card.row_tiles))

    partial = q.new_empty(num_tokens, num_heads, num_splits, head_dim, dtype=torch.float32)
    logsumexp = q.new_empty(num_tokens, num_heads, num_splits, dtype=torch.float32)
    out = q.new_empty(q.shape)
    attention_kernel[num_tokens, num_kv_heads, num_splits](
        *(q.contiguous(), pool, tables, sequences, positions, partial, logsumexp),
        *(scale, num_slots, tables.shape[1], window, min_split_keys),
        *(group, head_dim, block_size, tile_heads, tile_keys, tile_dim),
        num_stages=card.attention_stages,
    )
    merge_kernel[(num_tokens * num_heads,)](partial, logsumexp, out, num_splits, head_dim, MAX_SPLITS)
    return out
