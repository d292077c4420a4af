"""The inputs of lesson 16's exercises, in torch and in Triton."""

import math
import random

import torch
from torch import Tensor

from helpers.course.checking import Case
from helpers.course.checks import props
from helpers.course.checks.decoding_kernels.reference import filled_slots, summarize
from helpers.quant.gptq.packing import pack

FAR = 120
"""In fp32, e to this power overflows, and e to minus this power is 0."""


def noise(rng: random.Random, *shape: int) -> Tensor:
    """Multiples of 1/4, which are easy to read and are exact in every dtype."""
    return (4 * torch.randn(shape, generator=props.generator(rng))).round() / 4 + 0.0


def heads(rng: random.Random, count: int, seq: int, head_dim: int, level: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. With a `level`, every score lies near that level."""
    queries, keys = noise(rng, count, head_dim), noise(rng, seq, head_dim)
    if level:
        queries[:, 0], keys[:, 0] = math.sqrt(head_dim), level
    return queries, keys, noise(rng, seq, head_dim)


def any_level(rng: random.Random) -> int:
    return rng.choice([0, 0, FAR, -FAR])


def paged(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], block_size: int) -> Case:
    """Put the keys and values into pools, whose other slots hold NaN."""
    pools = torch.full((2, (max(table) + 1) * block_size, keys.shape[1]), math.nan)
    for index, slots in enumerate(filled_slots(table, len(keys), block_size)):
        pools[:, slots] = torch.stack([keys, values])[:, index * block_size : (index + 1) * block_size]
    return queries, pools[0].clone(), pools[1].clone(), table, len(keys), block_size


def splits(queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int]) -> Case:
    """The summaries of splits with these lengths, which may be 0."""
    pieces = zip(keys.split(lengths), values.split(lengths), strict=True)
    summaries = [summarize(queries, [piece] if len(piece[0]) else []) for piece in pieces]
    return tuple(torch.stack(parts) for parts in zip(*summaries, strict=True))


def packed_layer(rng: random.Random, rows: int, groups: int, group_size: int, outputs: int) -> Case:
    generator = props.generator(rng)
    codes = torch.randint(16, (groups * group_size, outputs), generator=generator)
    zeros = torch.randint(16, (groups, outputs), generator=generator, dtype=torch.int32)
    scales = torch.randint(1, 9, (groups, outputs), generator=generator) / 8
    return noise(rng, rows, groups * group_size), pack(codes, 4), zeros, scales, group_size
