"""Lesson 16's exercises: what an answer is run on, and how it is observed."""

import inspect
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, strictly
from helpers.course.checking.drawing import Words
from helpers.course.checks.decoding_kernels import mistakes
from helpers.course.checks.decoding_kernels.props import FAR, any_level, heads, noise, packed_layer, paged, splits
from helpers.course.checks.decoding_kernels.reference import (
    int4_product,
    merge_splits,
    online_softmax,
    paged_attention,
    tiled_attention,
)
from helpers.course.checks.decoding_kernels.work import TOLERANCE, Tiling, by_tiles
from helpers.quant.gptq.packing import pack, unpack

MANY = 96
"""Keys in a case that is long enough to show a copy of them all."""


def _tiled(reference: Callable[..., Any], tiling: Callable[..., Tiling], **fields: Any) -> Exercise:
    names = list(inspect.signature(reference).parameters)
    fields = {"shown": lambda *case: dict(zip(names, case, strict=True))} | fields
    return Exercise(reference=reference, run=by_tiles(reference, tiling), tolerance=TOLERANCE, **fields)


def _room(queries: Tensor, tile_size: int) -> int:
    return 4 * len(queries) * (tile_size + 1) * (queries.shape[1] + 2)


_SCORES = torch.tensor([1.0, 2, 4, 3])
_HEAD = torch.ones(1, 1), _SCORES[:, None], torch.tensor([[10.0], [20], [30], [40]])  # The lesson's example.
_FAR_APART = torch.tensor([[1.0], [-1]]), FAR * torch.tensor([[1.0], [-1], [-1], [-1]]), _HEAD[2]


ONLINE_SOFTMAX = _tiled(
    online_softmax,
    lambda scores, tile_size: Tiling([scores], tile_size, largest=4 * (tile_size + 1)),
    examples=[
        (_SCORES[:2], 2),
        (_SCORES, 2),
        (torch.tensor([4.0, 3, 1]), 2),
        (torch.tensor([-3.0, -1, -2]), 2),
        (_SCORES + FAR, 2),
        (torch.tensor([FAR, 0.0, -FAR]), 1),
        (noise(random.Random(0), 20), 2),
    ],
    draw=lambda rng: (3 * noise(rng, rng.randint(1, 20)) + any_level(rng), rng.randint(1, 5)),
    mistakes=mistakes.for_online_softmax,
    note="result[0] is the maximum, and result[1] is the total.",
)


def _draw_heads(rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
    return heads(rng, rng.randint(1, 3), rng.randint(1, 14), rng.choice([2, 4, 8]), any_level(rng))


TILED_ATTENTION = _tiled(
    tiled_attention,
    lambda queries, keys, values, tile_size: Tiling([keys, values], tile_size, _room(queries, tile_size)),
    examples=[
        (*_HEAD, 4),
        (*_HEAD, 2),
        (*heads(random.Random(0), count=2, seq=5, head_dim=4), 3),
        (torch.tensor([[1.0], [-1]]), _HEAD[1] + FAR, _HEAD[2], 2),
        (*_FAR_APART, 2),
        (*heads(random.Random(1), count=1, seq=MANY, head_dim=4), 4),
    ],
    draw=lambda rng: (*_draw_heads(rng), rng.randint(1, 5)),
    mistakes=mistakes.for_tiled_attention,
    uses=["online_softmax"],
)


def _draw_pages(rng: random.Random) -> Case:
    queries, keys, values = _draw_heads(rng)
    block_size = rng.randint(2, 4)
    entries = math.ceil(len(keys) / block_size) + rng.randint(0, 2)
    return paged(queries, keys, values, rng.sample(range(entries + 2), entries), block_size)


def _blocks(queries: Tensor, keys: Tensor, values: Tensor, table: list[int], length: int, block_size: int) -> Tiling:
    needed = table[: math.ceil(length / block_size)]
    return Tiling([keys, values], block_size, _room(queries, block_size), needed)


_THREE_KEYS = _HEAD[0], _HEAD[1][:3], _HEAD[2][:3]

PAGED_ATTENTION = _tiled(
    paged_attention,
    _blocks,
    examples=[
        paged(*_HEAD, [2, 0], 2),
        paged(*_THREE_KEYS, [2, 0], 2),
        paged(*_THREE_KEYS, [2, 0, 1], 2),
        paged(_HEAD[0], _HEAD[1][:0], _HEAD[2][:0], [1], 2),
        paged(*heads(random.Random(0), count=2, seq=5, head_dim=4, level=-FAR), [1, 0], 3),
        paged(*_FAR_APART, [1, 0], 2),
        paged(*heads(random.Random(1), count=1, seq=MANY, head_dim=4), list(range(MANY // 4))[::-1], 4),
    ],
    draw=_draw_pages,
    mistakes=mistakes.for_paged_attention,
    note="result[0] is the maximum, result[1] is the total, and result[2] is the weighted sum.",
)


def _draw_splits(rng: random.Random) -> Case:
    lengths = [rng.randint(1, 5), *(rng.randint(0, 5) for _ in range(rng.randint(0, 4)))]
    rng.shuffle(lengths)
    return splits(*heads(rng, rng.randint(1, 3), sum(lengths), rng.choice([2, 4]), any_level(rng)), lengths)


def _show_splits(maxima: Tensor, totals: Tensor, weighted: Tensor) -> dict[str, Tensor]:
    return {"maxima": maxima, "totals": totals} | {f"weighted[{split}]": rows for split, rows in enumerate(weighted)}


MERGE_SPLITS = Exercise(
    reference=merge_splits,
    examples=[
        splits(*_HEAD, [2, 2]),
        splits(*_HEAD, [3, 1]),
        splits(*_HEAD, [0, 1, 3]),
        splits(torch.tensor([[1.0], [-1]]), _HEAD[1] + FAR, _HEAD[2], [1, 3]),
        splits(torch.ones(1, 1), torch.tensor([[-FAR], [FAR * 1.0]]), _HEAD[2][:2], [1, 1]),
        splits(*heads(random.Random(0), count=2, seq=7, head_dim=4), [3, 3, 1]),
    ],
    draw=_draw_splits,
    shown=_show_splits,
    tolerance=TOLERANCE,
    mistakes=mistakes.for_merge_splits,
)


def _groups(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> Tiling:
    weights, outputs = 8 * qweight.numel(), qweight.shape[1]
    return Tiling([qweight], group_size // 8, largest=max(weights - 1, x.numel(), 4 * len(x) * group_size * outputs))


def _show_layer(x: Tensor, qweight: Tensor, zeros: Tensor, scales: Tensor, group_size: int) -> dict[str, Any]:
    words = " / ".join(" ".join(f"0x{word % 2**32:08X}" for word in row) for row in qweight.tolist())
    return {"x": x, "qweight": Words(words), "zeros": zeros, "scales": scales, "group_size": group_size}


_CODES = torch.tensor([9, 6, 8, 12, 8, 8, 7, 10])[:, None]
_WORD = pack(_CODES, 4), torch.tensor([[8]], dtype=torch.int32), torch.tensor([[0.5]])

INT4_PRODUCT = _tiled(
    int4_product,
    _groups,
    examples=[
        (torch.tensor([[2.0, 1, 0, 1, 0, 0, 0, 3]]), *_WORD, 8),
        packed_layer(random.Random(0), rows=1, groups=2, group_size=8, outputs=2),
        packed_layer(random.Random(1), rows=2, groups=2, group_size=16, outputs=3),
        packed_layer(random.Random(2), rows=1, groups=6, group_size=8, outputs=2),
    ],
    draw=lambda rng: packed_layer(rng, rng.randint(1, 3), rng.randint(1, 5), 8 * rng.randint(1, 4), rng.randint(1, 4)),
    shown=_show_layer,
    mistakes=mistakes.for_int4_product,
    note="`qweight` is shown in hexadecimal, with a / between its rows.",
    lends=[unpack],
)

EXERCISES = strictly(ONLINE_SOFTMAX, TILED_ATTENTION, PAGED_ATTENTION, MERGE_SPLITS, INT4_PRODUCT)
