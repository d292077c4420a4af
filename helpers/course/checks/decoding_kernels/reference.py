"""Lesson 16's right answers."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from helpers.quant.gptq.packing import unpack

Summary = tuple[Tensor, Tensor, Tensor]
"""For each query: its highest score, the total of its powers, and the sum of the values weighted by those powers."""


def online_softmax(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    maximum, total = torch.tensor(-math.inf), torch.tensor(0.0)
    for tile in scores.split(tile_size):
        new_maximum = torch.maximum(maximum, tile.max())
        total = total * (maximum - new_maximum).exp() + (tile - new_maximum).exp().sum()
        maximum = new_maximum
    return maximum, total


def empty_summary(queries: Tensor) -> Summary:
    return torch.full((len(queries),), -math.inf), torch.zeros(len(queries)), torch.zeros_like(queries)


def summarize(queries: Tensor, tiles: Iterable[tuple[Tensor, Tensor]]) -> Summary:
    """Each tile is some keys and their values."""
    maximum, total, weighted = empty_summary(queries)
    for keys, values in tiles:
        scores = queries @ keys.T / math.sqrt(queries.shape[1])
        new_maximum = torch.maximum(maximum, scores.amax(dim=1))
        correction = (maximum - new_maximum).exp()
        powers = (scores - new_maximum[:, None]).exp()
        total = total * correction + powers.sum(dim=1)
        weighted = weighted * correction[:, None] + powers @ values
        maximum = new_maximum
    return maximum, total, weighted


def tiled_attention(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    _, total, weighted = summarize(queries, zip(keys.split(tile_size), values.split(tile_size), strict=True))
    return weighted / total[:, None]


def filled_slots(table: list[int], length: int, block_size: int) -> Iterator[slice]:
    """The slots of each block that hold one of the request's tokens."""
    for block, position in zip(table, range(0, length, block_size), strict=False):
        first = block * block_size
        yield slice(first, first + min(block_size, length - position))


def paged_attention(
    queries: Tensor, key_pool: Tensor, value_pool: Tensor, table: list[int], length: int, block_size: int
) -> Summary:
    tiles = ((key_pool[slots], value_pool[slots]) for slots in filled_slots(table, length, block_size))
    return summarize(queries, tiles)


def merge_splits(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    corrections = (maxima - maxima.amax(dim=0)).exp()
    total = (totals * corrections).sum(dim=0)
    return (weighted * corrections[:, :, None]).sum(dim=0) / total[:, None]


def int4_product(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    result = torch.zeros(len(x), qweight.shape[1])
    for group, words in enumerate(qweight.split(group_size // 8)):
        weights = scales[group] * (unpack(words, 4) - zeros[group])
        result += x[:, group * group_size : (group + 1) * group_size] @ weights
    return result
