"""RoPE, fused with the write to the KV cache: a key is turned on its way to its slot."""

import triton
import triton.language as tl
from torch import Tensor

from helpers.axes import Float, Int


@triton.jit
def turn_heads(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
) -> None:
    """Copy neighbouring heads, and turn each pair (i, i + NUM_PAIRS) on the way."""
    heads = tl.arange(0, triton.next_power_of_2(NUM_HEADS))[:, None]
    if NUM_PAIRS > 0:
        pairs = tl.arange(0, triton.next_power_of_2(NUM_PAIRS))[None, :]
        offsets = heads * HEAD_DIM + pairs
        mask = (heads < NUM_HEADS) & (pairs < NUM_PAIRS)
        first = tl.load(source_ptr + offsets, mask, other=0.0).to(tl.float32)
        second = tl.load(source_ptr + offsets + NUM_PAIRS, mask, other=0.0).to(tl.float32)
        tl.store(target_ptr + offsets, first * cos - second * sin, mask)
        tl.store(target_ptr + offsets + NUM_PAIRS, second * cos + first * sin, mask)
    if HEAD_DIM > 2 * NUM_PAIRS:
        rest = 2 * NUM_PAIRS + tl.arange(0, triton.next_power_of_2(HEAD_DIM - 2 * NUM_PAIRS))[None, :]
        rest_offsets = heads * HEAD_DIM + rest
        rest_mask = (heads < NUM_HEADS) & (rest < HEAD_DIM)
        tl.store(target_ptr + rest_offsets, tl.load(source_ptr + rest_offsets, rest_mask), rest_mask)


@triton.jit
def rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    num_slots: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
) -> None:
    """One program takes one token's key head and value head, and the GROUP query heads that share them."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1).to(tl.int64)
    num_kv_heads = tl.num_programs(1)

    cos, sin = 1.0, 0.0
    if NUM_PAIRS > 0:
        pairs = tl.arange(0, triton.next_power_of_2(NUM_PAIRS))[None, :]
        cos = tl.load(cos_ptr + token * NUM_PAIRS + pairs, pairs < NUM_PAIRS, other=0.0)
        sin = tl.load(sin_ptr + token * NUM_PAIRS + pairs, pairs < NUM_PAIRS, other=0.0)

    slot = tl.load(slots_ptr + token)
    queries_ptr = out_ptr + (token * num_kv_heads + kv_head) * GROUP * HEAD_DIM
    key_ptr = pool_ptr + (kv_head * num_slots + slot) * HEAD_DIM
    value_ptr = pool_ptr + ((num_kv_heads + kv_head) * num_slots + slot) * HEAD_DIM
    turn_heads(q_ptr + token * q_stride + kv_head * GROUP * HEAD_DIM, queries_ptr, cos, sin, GROUP, HEAD_DIM, NUM_PAIRS)
    turn_heads(k_ptr + token * k_stride + kv_head * HEAD_DIM, key_ptr, cos, sin, 1, HEAD_DIM, NUM_PAIRS)
    turn_heads(v_ptr + token * v_stride + kv_head * HEAD_DIM, value_ptr, cos, sin, 1, HEAD_DIM, 0)


def rope_and_store(
    q: Float[Tensor, "token head head_dim"],
    k: Float[Tensor, "token kv_head head_dim"],
    v: Float[Tensor, "token kv_head head_dim"],
    rotation: tuple[Float[Tensor, "token pair"], Float[Tensor, "token pair"]] | None,
    pool: Float[Tensor, "2 kv_head slot head_dim"],
    slots: Int[Tensor, " token"],
) -> Float[Tensor, "token head head_dim"]:
    """Return the turned queries. q, k and v may be slices of one product, so only their heads must be contiguous."""
    num_tokens, num_heads, head_dim = q.shape
    _, num_kv_heads, num_slots, _ = pool.shape
    cos, sin = rotation or (None, None)
    num_pairs = 0 if cos is None else cos.shape[1]
    out = q.new_empty(q.shape)
    strides = q.stride(0), k.stride(0), v.stride(0)
    rope_kernel[num_tokens, num_kv_heads](
        q, k, v, cos, sin, slots, out, pool, *strides, num_slots, num_heads // num_kv_heads, head_dim, num_pairs
    )
    return out
