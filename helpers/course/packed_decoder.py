"""Attention for the short decoder over a pack: the new tokens of several requests, end to end with no padding."""

import torch
from torch import Tensor

from helpers.course.short_decoder import LayerCache, cached_attention

Rows = list[tuple[LayerCache, int]]
"""For each request in a pack, its cache for one layer and the number of its tokens."""


def packed_attention(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    pieces = zip(*(x.split([count for _, count in rows], dim=2) for x in (queries, keys, values)), rows, strict=True)
    return torch.cat([cached_attention(q, k, v, cache, frequencies) for q, k, v, (cache, _) in pieces], dim=2)
