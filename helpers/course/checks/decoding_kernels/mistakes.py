"""Lesson 16's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.decoding_kernels.reference import (
    Summary,
    empty_summary,
    filled_slots,
    int4_product,
    merge_splits,
    online_softmax,
    paged_attention,
    summarize,
    tiled_attention,
)
from helpers.quant.gptq.packing import pack, unpack

# online_softmax

for_online_softmax = Mistakes()


def _running(
    scores: Tensor, tile_size: int, correction: Callable[[Tensor], Tensor | float], start: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """`correction` is given the old maximum minus the new one."""
    maximum, total = torch.tensor(start), torch.tensor(0.0)
    for tile in scores.split(tile_size):
        new_maximum = torch.maximum(maximum, tile.max())
        total = total * correction(maximum - new_maximum) + (tile - new_maximum).exp().sum()
        maximum = new_maximum
    return maximum, total


@for_online_softmax("old total not corrected")
def _uncorrected(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """When the maximum rises, your old total keeps its size, although it was measured against the old maximum. Early
    scores then count for too much, and the weights add up to less than 1. If you do have a correction, see whether it
    is computed after the old maximum has been replaced, which makes it always 1."""
    return _running(scores, tile_size, lambda _: 1.0)


@for_online_softmax("total is NaN from the first tile on")
def _upside_down(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Before the first tile, the total should be 0, and so should its correction. If you subtract the old maximum from
    the new one, that correction is infinite, and 0 times infinity is NaN. A total that starts at minus infinity gives
    NaN too."""
    return _running(scores, tile_size, lambda difference: (-difference).exp())


@for_online_softmax("maximum starts at 0")
def _from_zero(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Your maximum is never below 0, but all the scores can be negative. If they are far below 0, every power rounds to
    0, and softmax divides 0 by 0. Start from a number that any score beats."""
    return _running(scores, tile_size, torch.exp, start=0.0)


@for_online_softmax("each tile's own maximum")
def _forgetful(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Your maximum is that of the latest tile, and not of all the tiles so far. So the maximum can fall, and the
    correction can then be large enough to overflow."""
    maximum, total = torch.tensor(-math.inf), torch.tensor(0.0)
    for tile in scores.split(tile_size):
        total = total * (maximum - tile.max()).exp() + (tile - tile.max()).exp().sum()
        maximum = tile.max()
    return maximum, total


@for_online_softmax("short last tile dropped")
def _full_tiles(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """You read only the full tiles. The scores that are left over belong to the newest tokens, so the model would not
    see the words that it had just written."""
    kept = len(scores) // tile_size * tile_size
    return online_softmax(scores[:kept], tile_size) if kept else (torch.tensor(-math.inf), torch.tensor(0.0))


@for_online_softmax("all the scores at once")
def _at_once(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """One operation reads more than a tile, as `scores.max()` does. A kernel has room for only one tile, and in
    attention the later scores have not been computed yet. Keep a maximum of the tiles so far."""
    return online_softmax(scores, len(scores))


@for_online_softmax("two passes")
def _two_passes(scores: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """You go through the tiles more than once. In attention, each pass would load every key from memory again. Keep a
    total from the first tile on, and correct it when the maximum rises."""
    maximum = reduce(torch.maximum, (tile.max() for tile in scores.split(tile_size)))
    return maximum, reduce(torch.add, ((tile - maximum).exp().sum() for tile in scores.split(tile_size)))


# tiled_attention

for_tiled_attention = Mistakes()


def _correcting(
    queries: Tensor, keys: Tensor, values: Tensor, tile_size: int, *parts: str, axes: tuple[int, ...] = (1,)
) -> Tensor:
    """Attention by tiles that corrects only the named parts of the summary, and takes its maxima over `axes`."""
    maximum, total, weighted = empty_summary(queries)
    for tile_keys, tile_values in zip(keys.split(tile_size), values.split(tile_size), strict=True):
        scores = queries @ tile_keys.T / math.sqrt(queries.shape[1])
        new_maximum = torch.maximum(maximum, scores.amax(dim=axes))
        correction, powers = (maximum - new_maximum).exp(), (scores - new_maximum[:, None]).exp()
        total = (total * correction if "total" in parts else total) + powers.sum(dim=1)
        weighted = (weighted * correction[:, None] if "weighted" in parts else weighted) + powers @ tile_values
        maximum = new_maximum
    return weighted / total[:, None]


@for_tiled_attention("weighted sum not corrected")
def _stale_sum(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """You correct the total when the maximum rises, and not the weighted sum. Both are sums of the same powers, so both
    need the same correction. The values of early tokens count for too much."""
    return _correcting(queries, keys, values, tile_size, "total")


@for_tiled_attention("nothing corrected")
def _stale_summary(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """When the maximum rises, your total and your weighted sum keep their sizes. So a weak key in an early tile counts
    as much as the best key of all. A correction that is computed after the old maximum has been replaced is always 1,
    and has this effect too."""
    return _correcting(queries, keys, values, tile_size)


@for_tiled_attention("never divided by the total")
def _undivided(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """You return the weighted sum itself. Its weights are powers, which don't add up to 1, so the result grows with the
    length of the text."""
    return summarize(queries, [(keys, values)])[2]


@for_tiled_attention("scores not scaled")
def _unscaled(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """Your scores are not divided by the square root of `head_dim`. In our model they would be 8 times too large, and
    each head would attend to little but its best key."""
    return tiled_attention(queries * math.sqrt(queries.shape[1]), keys, values, tile_size)


@for_tiled_attention("one maximum for all the heads")
def _shared_maximum(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """All your heads subtract the same maximum. If one head's scores lie far below another's, all its powers round to
    0, and its result is 0 / 0. Each head needs a maximum of its own."""
    return _correcting(queries, keys, values, tile_size, "total", "weighted", axes=(0, 1))


@for_tiled_attention("all the keys at once")
def _whole(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """One operation reads more than a tile, as `queries @ keys.T` does. A long text's keys and scores don't fit on the
    chip. Slice a tile out first, and compute only that tile's scores."""
    return tiled_attention(queries, keys, values, len(keys))


@for_tiled_attention("two passes")
def _keys_then_values(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """You go through the tiles twice. A second pass must load the keys again, or keep every score, and a long text's
    scores don't fit on the chip. Add a tile's values to the weighted sum while you still have that tile's powers."""
    maximum, total, _ = summarize(queries, zip(keys.split(tile_size), values.split(tile_size), strict=True))
    weighted = torch.zeros_like(queries)
    for tile_keys, tile_values in zip(keys.split(tile_size), values.split(tile_size), strict=True):
        weighted += (queries @ tile_keys.T / math.sqrt(queries.shape[1]) - maximum[:, None]).exp() @ tile_values
    return weighted / total[:, None]


@for_tiled_attention("one pass for each head")
def _head_by_head(queries: Tensor, keys: Tensor, values: Tensor, tile_size: int) -> Tensor:
    """You go through the tiles once for each head, so three heads would load every key from memory three times. Use a
    tile for all the heads before you take the next tile."""
    return torch.cat([tiled_attention(query, keys, values, tile_size) for query in queries.split(1)])


# paged_attention

for_paged_attention = Mistakes()


@for_paged_attention("table ignored")
def _in_order(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You read the pool from slot 0 on, as if the request owned blocks 0, 1, 2 and so on. Those blocks belong to other
    requests, so the model would answer from another user's text."""
    return paged_attention(queries, keys, values, list(range(len(table))), length, size)


@for_paged_attention("block number used as a slot")
def _as_slot(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You start each tile at the slot whose number is in the table. The table holds the numbers of blocks, and each
    block is `block_size` slots long."""
    pairs = zip(table, filled_slots(table, length, size), strict=False)
    tiles = [slice(block, block + slots.stop - slots.start) for block, slots in pairs]
    return summarize(queries, [(keys[slots], values[slots]) for slots in tiles])


@for_paged_attention("unused slots read")
def _whole_blocks(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You use the whole of the last block, although the request's tokens end inside it. The unused slots hold whatever
    an earlier request left there. Here they hold NaN, so that you notice."""
    return paged_attention(queries, keys, values, table, math.ceil(length / size) * size, size)


@for_paged_attention("short last block dropped")
def _full_blocks(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You read only the full blocks. A block that is partly filled holds the request's newest tokens, so the model
    would not see the words that it had just written."""
    return paged_attention(queries, keys, values, table, length // size * size, size)


@for_paged_attention("full last block dropped")
def _remainder(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You lose the last block when the request fills it exactly. `length % block_size` is then 0, although that block
    holds `block_size` tokens."""
    return paged_attention(queries, keys, values, table, length if length % size else length - size, size)


@for_paged_attention("unused values multiplied by 0")
def _masked(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """You hide the scores of the unused slots, but their values still go into the product. A weight of 0 does not hide
    a NaN, because 0 times NaN is NaN. Leave the unused slots out of the tile."""
    maximum, total, weighted = paged_attention(queries, keys, values, table, length, size)
    return maximum, total, weighted * math.nan if length % size else weighted


@for_paged_attention("divided too soon")
def _divided(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """Your third result is already divided by the total. Return the weighted sum itself: the caller may have more keys
    to add before it divides."""
    maximum, total, weighted = paged_attention(queries, keys, values, table, length, size)
    return maximum, total, weighted / total[:, None]


@for_paged_attention("history gathered")
def _gathered(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, size: int) -> Summary:
    """One operation reads several blocks, as a gather does. That copy is written to memory and then read back, which
    triples the traffic. Use each block where it lies, and finish with it before you take the next."""
    slots = [slot for run in filled_slots(table, length, size) for slot in range(run.start, run.stop)]
    return summarize(queries, [(keys[slots], values[slots])] if slots else [])


# merge_splits

for_merge_splits = Mistakes()


@for_merge_splits("results averaged")
def _averaged(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You give each split an equal share. But the one key that matters may lie in one split, and that split should then
    decide nearly all of the result."""
    return (weighted / totals[:, :, None]).mean(dim=0)


@for_merge_splits("splits not corrected")
def _added(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You add the splits as they are. Each split measured its powers against its own maximum, so the best key of a weak
    split counts as much as the best key of all."""
    return merge_splits(torch.zeros_like(maxima), totals, weighted)


@for_merge_splits("totals not corrected")
def _stale_totals(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You correct the weighted sums, and divide by the plain sum of the totals. The totals were measured against the
    same maxima, and need the same corrections. Your weights add up to less than 1."""
    corrections = (maxima - maxima.amax(dim=0)).exp()
    return (weighted * corrections[:, :, None]).sum(dim=0) / totals.sum(dim=0)[:, None]


def _against(maximum: Tensor | float, maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    corrections = (maxima - maximum).exp()
    return (weighted * corrections[:, :, None]).sum(dim=0) / (totals * corrections).sum(dim=0)[:, None]


@for_merge_splits("no maximum subtracted")
def _overflowing(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You raise e to the power of each maximum itself. That is right on paper, but in fp32 the power overflows above a
    score of 88, and rounds to 0 far below 0. Measure every split against the highest maximum."""
    return _against(0.0, maxima, totals, weighted)


@for_merge_splits("one maximum for all the heads")
def _one_maximum(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """You take the highest maximum of all the splits and all the heads. If one head's scores lie far below another's,
    all its corrections round to 0, and its result is 0 / 0. Take the maximum over the splits only."""
    return _against(maxima.max(), maxima, totals, weighted)


@for_merge_splits("an empty split gives NaN")
def _empty(maxima: Tensor, totals: Tensor, weighted: Tensor) -> Tensor:
    """Your result is NaN when a split is empty. Such a split has a total of 0 and a maximum of minus infinity. Dividing
    its weighted sum by its total gives NaN, and so does subtracting its maximum from itself. A short request in a batch
    has many empty splits."""
    return merge_splits(maxima, totals, weighted * (totals / totals)[:, :, None])


# int4_product

for_int4_product = Mistakes()


@for_int4_product("zero points ignored")
def _no_zeros(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """You multiply the codes by the scale without subtracting the zero point. Codes are never negative, so no weight
    would be negative either, and the model would write gibberish."""
    return int4_product(x, qweight, torch.zeros_like(zeros), scales, group_size)


@for_int4_product("1 added to the zero points")
def _plus_one(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """You add 1 to each zero point. A GPTQ file does store them minus 1, but the loader has already mended that, and
    `zeros` holds the true zero points. Each of your weights is one level too low."""
    return int4_product(x, qweight, zeros + 1, scales, group_size)


@for_int4_product("highest field first")
def _backwards(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """You read each word from its highest field to its lowest. The first input's code is in the lowest bits, so each of
    your inputs meets another input's weight."""
    codes = unpack(qweight, 4).unflatten(0, (-1, 8)).flip(1).flatten(0, 1)
    return int4_product(x, pack(codes, 4), zeros, scales, group_size)


@for_int4_product("only the last group counts")
def _overwritten(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Your result is the product for the last group alone. Every output is a sum over all the inputs, so each group's
    product must be added to those before it."""
    return int4_product(x[:, -group_size:], qweight[-group_size // 8 :], zeros[-1:], scales[-1:], group_size)


@for_int4_product("whole matrix unpacked")
def _unpacked(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """One operation reads the words of several groups. The unpacked matrix is too large for the chip, so it is written
    to memory and read back, and 4-bit weights then move more bytes than 16-bit weights. Slice one group's words out
    before you unpack them."""
    return int4_product(x, qweight.clone(), zeros, scales, group_size)


@for_int4_product("a number stored for every weight")
def _expanded(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """You make a tensor as large as the unpacked matrix, by joining the tiles or by repeating the scales for every
    input. Such a tensor is written to memory and read back. Multiply by one group's weights at a time. One row of
    `scales` or `zeros` broadcasts over those weights."""
    return int4_product(x, qweight, zeros, scales.repeat_interleave(group_size, dim=0)[::group_size], group_size)
