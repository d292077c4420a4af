"""Lesson 16's Triton exercises. A timed case has SmolLM2's sizes, for a batch of 32 requests, or Llama-3.1-8B's."""

import math
import random

import torch
from torch import Tensor

from helpers.course.checking import Case
from helpers.course.checks.decoding_kernels import kernel_mistakes as mistakes
from helpers.course.checks.decoding_kernels import launches, reference
from helpers.course.checks.decoding_kernels.cases import MERGE_SPLITS
from helpers.course.checks.decoding_kernels.props import FAR, any_level, heads, noise, packed_layer, splits
from helpers.course.checks.decoding_kernels.work import TOLERANCE
from helpers.course.kernels import KernelExercise
from helpers.quant.gptq.packing import dequantize, unpack

TILE = 16  # The least that `tl.dot` accepts along the axis that it sums.


def _softmax_in_torch(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    maximum = scores.amax(dim=-1)
    return maximum, (scores - maximum[..., None]).exp().sum(dim=-1)


SOFTMAX = KernelExercise(
    kernel="softmax_kernel",
    launch=launches.softmax,
    outputs=["maximum_ptr", "total_ptr"],
    reference=_softmax_in_torch,
    examples=[(torch.tensor([[1.0, 2, 4, 3]]), 2), (torch.tensor([[-1.0, -2, -3], [FAR, 1, FAR]]), 2)],
    draw=lambda rng: (3 * noise(rng, 2, rng.randint(1, 14)) + any_level(rng), 4),
    timed=lambda: (noise(random.Random(0), 32 * 9, 8192), 1024),
    mistakes=mistakes.for_softmax_kernel,
    tolerance=TOLERANCE,
    note="result[0] has each row's maximum, and result[1] has each row's total.",
)


def _attention_in_torch(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    return (queries @ keys.mT / math.sqrt(queries.shape[2])).softmax(dim=-1) @ values


def _kv_heads(rng: random.Random, kv_heads: int, count: int, seq: int, head_dim: int = TILE, level: int = 0) -> Case:
    each = [heads(rng, count, seq, head_dim, level) for _ in range(kv_heads)]
    return *(torch.stack(parts) for parts in zip(*each, strict=True)), TILE


ATTENTION = KernelExercise(
    kernel="attention_kernel",
    launch=launches.attention,
    outputs=["out_ptr"],
    reference=_attention_in_torch,
    examples=[_kv_heads(random.Random(0), 1, 1, seq=3), _kv_heads(random.Random(1), 2, 3, seq=40, head_dim=64)],
    draw=lambda rng: _kv_heads(rng, 1, rng.randint(1, 4), rng.randint(17, 50), level=any_level(rng)),
    timed=lambda: _kv_heads(random.Random(0), 32 * 3, 3, seq=512, head_dim=64),
    mistakes=mistakes.for_attention_kernel,
    tolerance=TOLERANCE,
)


def _batch(rng: random.Random, lengths: list[int], count: int, head_dim: int = TILE) -> Case:
    """Requests with shuffled blocks. In an unused slot, the key is a stale one and the value is NaN."""
    needed = [math.ceil(length / TILE) for length in lengths]
    blocks = torch.tensor(rng.sample(range(sum(needed) + 1), sum(needed)))
    tables = torch.nn.utils.rnn.pad_sequence(list(blocks.split(needed)), batch_first=True)
    key_pool, value_pool = (noise(rng, (sum(needed) + 1) * TILE, head_dim) for _ in range(2))
    for table, length in zip(tables.tolist(), lengths, strict=True):
        for slots in reference.filled_slots(table, length, TILE):
            value_pool[slots.stop : slots.start + TILE] = math.nan
    return noise(rng, len(lengths), count, head_dim), key_pool, value_pool, tables, torch.tensor(lengths), TILE


def _gather_in_torch(
    queries: Tensor, key_pool: Tensor, value_pool: Tensor, tables: Tensor, lengths: Tensor, block_size: int
) -> reference.Summary:
    keys, values = (pool.unflatten(0, (-1, block_size))[tables].flatten(1, 2) for pool in (key_pool, value_pool))
    is_unused = torch.arange(keys.shape[1], device=keys.device) >= lengths[:, None]
    scores = (queries @ keys.mT / math.sqrt(queries.shape[2])).masked_fill(is_unused[:, None], -math.inf)
    maximum = scores.amax(dim=-1)
    powers = (scores - maximum[..., None]).exp()
    return maximum, powers.sum(dim=-1), powers @ values.masked_fill(is_unused[..., None], 0)


PAGED = KernelExercise(
    kernel="paged_kernel",
    launch=launches.paged,
    outputs=["maximum_ptr", "total_ptr", "weighted_ptr"],
    reference=_gather_in_torch,
    examples=[_batch(random.Random(0), [32], 1), _batch(random.Random(1), [3, 40], 3, head_dim=64)],
    draw=lambda rng: _batch(rng, [rng.randint(1, 40), rng.randint(1, 20)], rng.randint(1, 4)),
    timed=lambda: _batch(random.Random(0), [1000] + [50] * 31, 3, head_dim=64),
    mistakes=mistakes.for_paged_kernel,
    tolerance=TOLERANCE,
    note="result[0] is the maximum, result[1] is the total, and result[2] is the weighted sum.",
)

MERGE = KernelExercise(
    kernel="merge_kernel",
    launch=launches.merge,
    outputs=["out_ptr"],
    reference=reference.merge_splits,
    examples=[*MERGE_SPLITS.examples, splits(*heads(random.Random(0), 2, 5, 2, level=-FAR), [2, 2, 1])],
    draw=MERGE_SPLITS.draw,
    shown=MERGE_SPLITS.shown,
    timed=lambda: splits(*heads(random.Random(0), 32 * 9, 16 * 16, 64), [16] * 16),
    mistakes=mistakes.for_merge_kernel,
    tolerance=TOLERANCE,
)


def _unpack_in_torch(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    g_idx = torch.arange(x.shape[1], device=x.device) // group_size
    return x @ dequantize(unpack(qweight, 4), zeros, scales, g_idx)


def _large_layer() -> Case:
    x, qweight, zeros, scales, group_size = packed_layer(random.Random(0), 1, groups=64, group_size=64, outputs=4096)
    return x, qweight, zeros, scales / 256, group_size


PRODUCT = KernelExercise(
    kernel="product_kernel",
    launch=launches.product,
    outputs=["out_ptr"],
    reference=_unpack_in_torch,
    examples=[packed_layer(random.Random(0), 1, 1, TILE, 16), packed_layer(random.Random(1), 3, 3, 32, 64)],
    draw=lambda rng: packed_layer(rng, rng.randint(1, 4), rng.randint(1, 3), rng.choice([16, 32]), 48),
    timed=_large_layer,
    mistakes=mistakes.for_product_kernel,
    tolerance=TOLERANCE,
)

KERNELS = [SOFTMAX, ATTENTION, PAGED, MERGE, PRODUCT]
