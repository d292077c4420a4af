"""What lesson 16's kernels compute when they are right and when they are wrong, in torch."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from helpers.course.checking import Mistakes
from helpers.course.checks.decoding_kernels import mistakes, reference
from helpers.course.checks.decoding_kernels.reference import Summary
from helpers.quant.gptq.packing import pack, unpack


def _stacked(results: list[Any]) -> Any:
    return tree_map(lambda *parts: torch.stack(parts), *results)


def for_each_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """A program takes one index along the first axis of every tensor. The last argument is the tile size."""
    return lambda *case: _stacked([function(*rows, case[-1]) for rows in zip(*case[:-1], strict=True)])


def for_each_request(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, size: int) -> Any:
        requests = zip(queries, tables.tolist(), lengths.tolist(), strict=True)
        return _stacked([function(own, keys, values, table, length, size) for own, table, length in requests])

    return run


def _again(graded: Mistakes, *names: str, lift: Callable[..., Any] = lambda function: function) -> Mistakes:
    """The mistakes of a graded exercise that a kernel can make too."""
    by_name = {mistake.name: mistake for mistake in graded}
    return Mistakes(replace(by_name[name], function=lift(by_name[name].function)) for name in names)


for_softmax_kernel = _again(
    mistakes.for_online_softmax, "old total not corrected", "each tile's own maximum", lift=for_each_row
)


@for_softmax_kernel("missing scores loaded as 0")
def _zero_scores(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Beyond the end of the row, your load gives 0. That is an ordinary score, whose power is added to the total. Give
    `other=` the one score whose power is 0."""
    return for_each_row(reference.online_softmax)(F.pad(scores, (0, -scores.shape[1] % tile_size)), tile_size)


@for_softmax_kernel("the first tile every time")
def _first_tile(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Each turn of your loop loads the same scores. The offsets must move on with the loop's variable."""
    turns = math.ceil(scores.shape[1] / tile_size)
    return for_each_row(reference.online_softmax)(scores[:, :tile_size].repeat(1, turns), tile_size)


for_attention_kernel = _again(
    mistakes.for_tiled_attention,
    *("weighted sum not corrected", "nothing corrected", "scores not scaled"),
    lift=for_each_row,
)


@for_attention_kernel("missing keys not hidden")
def _zero_keys(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """Beyond the last key, your load gives keys of zeros. Their score is 0, which is an ordinary score, so they take a
    share of the weights. After the product, set their scores to minus infinity with `tl.where`."""
    padding = (0, 0, 0, -keys.shape[1] % tile_size)
    return for_each_row(reference.tiled_attention)(queries, F.pad(keys, padding), F.pad(values, padding), tile_size)


for_paged_kernel = _again(
    mistakes.for_paged_attention,
    *("table ignored", "block number used as a slot", "unused slots read"),
    lift=for_each_request,
)


@for_paged_kernel("unused values multiplied by 0")
def _unmasked_values(*case: Any) -> Summary:
    """You hide the scores of the unused slots, but you still load their values. A weight of 0 does not hide a NaN,
    because 0 times NaN is NaN. The load of the values needs the mask too."""
    maximum, total, weighted = for_each_request(reference.paged_attention)(*case)
    *_, lengths, block_size = case
    return maximum, total, weighted.masked_fill((lengths % block_size > 0)[:, None, None], math.nan)


@for_paged_kernel("missing keys not hidden")
def _zero_unused_keys(queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, size: int) -> Any:
    """In the unused slots, your masked load gives keys of zeros. Their score is 0, which is an ordinary score, so they
    add to the total. After the product, set their scores to minus infinity with `tl.where`."""
    zeroed = (pool.masked_fill(values.isnan(), 0) for pool in (keys, values))
    return for_each_request(reference.paged_attention)(queries, *zeroed, tables, lengths + -lengths % size, size)


for_merge_kernel = _again(
    mistakes.for_merge_splits, "splits not corrected", "totals not corrected", "no maximum subtracted"
)


@for_merge_kernel("missing maxima loaded as 0")
def _zero_maxima(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """Beyond the last split, your load gives a maximum of 0. If the real maxima are far below 0, that one wins, every
    real correction rounds to 0, and the result is 0 / 0. A missing split should look like an empty one."""
    missing = 2 ** math.ceil(math.log2(len(maxima))) - len(maxima)
    padded = (torch.cat([part, part.new_zeros(missing, *part.shape[1:])]) for part in (maxima, totals, weighted))
    return reference.merge_splits(*padded)


for_product_kernel = _again(
    mistakes.for_int4_product, "zero points ignored", "highest field first", "only the last group counts"
)


@for_product_kernel("shifted by fields, and not by bits")
def _one_bit(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Your shifts are 0, 1, 2 and so on. A shift counts bits, and a field is 4 bits wide, so your codes are overlapping
    pieces of the lowest three fields."""
    codes = torch.stack([(qweight >> shift) & 15 for shift in range(8)], dim=1).flatten(0, 1)
    return reference.int4_product(x, pack(codes, 4), zeros, scales, group_size)


@for_product_kernel("fields on the wrong axis")
def _field_major(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Your tile has field 0 of every word, then field 1 of every word, and so on. The inputs' order is all the fields
    of one word, and then the next word. Before the reshape, the axes must be [word, field, output]."""
    codes = unpack(qweight, 4).unflatten(0, (len(scales), -1, 8)).transpose(1, 2).flatten(0, 2)
    return reference.int4_product(x, pack(codes, 4), zeros, scales, group_size)
