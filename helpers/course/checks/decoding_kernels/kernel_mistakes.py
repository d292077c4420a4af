"""What lesson 16's kernels compute when they are right and when they are wrong, in torch."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from helpers.course.checking import Mistakes
from helpers.course.checks.decoding_kernels import mistakes, reference
from helpers.course.checks.decoding_kernels.reference import Summary
from helpers.quant.gptq.packing import dequantize, pack, unpack


def _stacked(results: list[Any]) -> Any:
    return tree_map(lambda *parts: torch.stack(parts), *results)


def for_each_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """A program takes one index along the first axis of every tensor. The last argument is the tile size."""
    return lambda *case: _stacked([function(*rows, case[-1]) for rows in zip(*case[:-1], strict=True)])


def for_each_request(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function, assigned=["__doc__"])
    def run(queries: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, size: int) -> Any:
        requests = zip(queries, tables.tolist(), lengths.tolist(), strict=True)
        return _stacked([function(own, keys, values, table, length, size) for own, table, length in requests])

    return run


def _again(graded: Mistakes, *names: str, lift: Callable[..., Any] = lambda function: function) -> Mistakes:
    """The mistakes of a graded exercise that a kernel can make too."""
    by_name = {mistake.name: mistake for mistake in graded}
    return Mistakes(replace(by_name[name], function=lift(by_name[name].function)) for name in names)


for_softmax_kernel = _again(
    mistakes.for_online_softmax,
    *("old total not corrected", "total is NaN from the first tile on", "each tile's own maximum"),
    lift=for_each_row,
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
    *("table ignored", "block number used as a slot", "unused slots read", "short last block dropped"),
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


@for_paged_kernel("slots compared with the length")
@for_each_request
def _by_slot(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """Your mask compares each slot's number with the length. A slot says where a token lies in the pool, and the length
    counts the request's tokens. The mask needs each token's position in the request."""
    blocks = torch.tensor(table[: math.ceil(length / size)])
    slots = (blocks[:, None] * size + torch.arange(size)).flatten()
    kept = slots[slots < length]
    maximum, total, weighted = reference.summarize(queries, [(keys[kept], values[kept])] if len(kept) else [])
    spoiled = math.nan if slots[0] >= length else 1  # A first tile with no keys has a correction of NaN.
    return maximum, total * spoiled, weighted * spoiled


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


@for_merge_kernel("splits and heads swapped")
def _head_major(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You read the inputs as if one head's splits were neighbours in memory. The shape is [split, head], so one split's
    heads are neighbours, and one head's numbers lie `heads` apart."""
    splits, heads = maxima.shape
    swapped = (part.reshape(heads, splits, *part.shape[2:]).transpose(0, 1) for part in (maxima, totals, weighted))
    return reference.merge_splits(*swapped)


for_product_kernel = _again(
    mistakes.for_int4_product, "zero points ignored", "highest field first", "only the last group counts"
)


@for_product_kernel("shifted by fields, and not by bits")
def _one_bit(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Your shifts are 0, 1, 2 and so on. A shift counts bits, and a field is 4 bits wide, so your codes are overlapping
    pieces of the lowest three fields."""
    codes = torch.stack([(qweight >> shift) & 15 for shift in range(8)], dim=1).flatten(0, 1)
    return reference.int4_product(x, pack(codes, 4), zeros, scales, group_size)


@for_product_kernel("higher fields left in")
def _unmasked(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """A shift drops the fields below the one that you want, but the fields above it are still there. So your codes are
    huge. Keep only the lowest 4 bits, with `&`."""
    codes = torch.stack([qweight >> shift for shift in range(0, 32, 4)], dim=1).flatten(0, 1)
    return x @ dequantize(codes, zeros, scales, torch.arange(len(codes)) // group_size)


@for_product_kernel("group 0's scales for every group")
def _first_scales(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Each turn of your loop loads row 0 of the scales. Each group has a row of its own, which starts `outputs` numbers
    after the row before it."""
    return reference.int4_product(x, qweight, zeros, scales[:1].expand_as(scales), group_size)


@for_product_kernel("group 0's scales and zero points for every group")
def _first_rows(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Each turn of your loop loads row 0 of the scales and of the zero points. Each group has a row of its own in both,
    which starts `outputs` numbers after the row before it."""
    return reference.int4_product(x, qweight, zeros[:1].expand_as(zeros), scales[:1].expand_as(scales), group_size)


@for_product_kernel("fields on the wrong axis")
def _field_major(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Your tile has field 0 of every word, then field 1 of every word, and so on. The inputs' order is all the fields
    of one word, and then the next word. Before the reshape, the axes must be [word, field, output]."""
    codes = unpack(qweight, 4).unflatten(0, (len(scales), -1, 8)).transpose(1, 2).flatten(0, 2)
    return reference.int4_product(x, pack(codes, 4), zeros, scales, group_size)
