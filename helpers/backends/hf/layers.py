"""The cache of one layer. This is the only module that touches transformers' cache classes."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from helpers.axes import Float
from helpers.backends.hf.traits import Traits

Heads = Float[Tensor, "batch kv_head column head_dim"]


class GrowingLayer(DynamicLayer):
    """Writes new keys and values into spare capacity, where DynamicLayer copies the whole layer for each token.

    The layer keeps every position even under a sliding window, which the model's mask applies. So it can be cropped.
    """

    keys: Heads
    values: Heads
    buffers: tuple[Heads, Heads] | None = None
    """The tensors that `keys` and `values` are views of."""

    def update(self, keys: Heads, values: Heads, *args: Any, **kwargs: Any) -> tuple[Heads, Heads]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not start:
            self.lazy_initialization(keys, values)
            self.keys, self.values, self.buffers = keys[:, :, :0], values[:, :, :0], None
        if self.buffers is None or not end <= self.buffers[0].shape[2] <= 2 * end:
            capacity = end + end // 4
            self.buffers = _with_capacity(self.keys, capacity), _with_capacity(self.values, capacity)
        key_buffer, value_buffer = self.buffers
        key_buffer[:, :, start:end] = keys
        value_buffer[:, :, start:end] = values
        self.keys, self.values = key_buffer[:, :, :end], value_buffer[:, :, :end]
        return self.keys, self.values


class HybridLayer(LinearAttentionAndFullAttentionLayer, GrowingLayer):
    """Holds a state beside the keys and values, as Falcon-H1 needs."""


class Rows(NamedTuple):
    """Some rows of a batch, up to the column `end`."""

    indices: list[int]
    end: int
    offset: int
    """The index that the first of these rows gets in the new batch."""


Parts = Sequence[tuple[Any, Rows]]
"""Layers, each with the rows to take from it."""


def new_transformers_cache(traits: Traits) -> Any:
    if traits.has_own_cache:
        return None
    if not traits.has_states:
        return Cache(layer_class_to_replicate=GrowingLayer)
    cache = DynamicCache(config=traits.config)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            cache.layers[index] = HybridLayer(layer.number_of_states) if has_state(layer) else GrowingLayer()
    return cache


def has_keys(layer: Any) -> bool:
    return isinstance(layer, GrowingLayer) and layer.get_seq_length() > 0


def has_state(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionLayer)


def crop(layer: Any, width: int) -> None:
    """Keep the keys and values of the first `width` columns, with no copy."""
    if has_keys(layer):
        layer.keys, layer.values = layer.keys[:, :, :width], layer.values[:, :, :width]


def snapshot(layer: Any) -> Any:
    """Copy a layer's states. The copy shares the keys and values, because later tokens never overwrite them."""
    saved = copy.copy(layer)
    for name, value in vars(layer).items():
        if name not in ("keys", "values", "buffers"):
            setattr(saved, name, copy.deepcopy(value))
    return saved


def stack(parts: Parts, batch_size: int, width: int) -> Any:
    """Copy rows into a new layer, with their keys aligned on the right. Whatever the parts don't cover is zero."""
    first_layer, _ = parts[0]
    layer = snapshot(first_layer)
    if has_keys(layer):
        layer.buffers = None
        layer.keys = _stack_heads(parts, "keys", batch_size, width)
        layer.values = _stack_heads(parts, "values", batch_size, width)
    if has_state(layer):
        layer.conv_states = _stack_states(parts, "conv_states")
        layer.recurrent_states = _stack_states(parts, "recurrent_states")
        if hasattr(layer, "cumulative_length_linear"):  # Newer releases of transformers count the columns here.
            layer.cumulative_length_linear.fill_(width)
    return layer


def tensors(layer: Any) -> Iterator[Tensor]:
    """Yield the layer's keys, values and states."""
    for value in vars(layer).values():
        candidates = value.values() if isinstance(value, dict) else [value]
        yield from (tensor for tensor in candidates if isinstance(tensor, Tensor))


def _with_capacity(heads: Heads, capacity: int) -> Heads:
    batch_size, kv_heads, width, head_dim = heads.shape
    buffer = heads.new_empty(batch_size, kv_heads, capacity, head_dim)
    buffer[:, :, :width] = heads
    return buffer


def _stack_heads(parts: Parts, name: str, batch_size: int, width: int) -> Heads:
    first_layer, _ = parts[0]
    first = getattr(first_layer, name)
    stacked = first.new_zeros(batch_size, first.shape[1], width, first.shape[3])
    for layer, (indices, end, offset) in parts:
        columns = min(end, width)
        rows = getattr(layer, name)[indices, :, end - columns : end]
        stacked[offset : offset + len(indices), :, width - columns :] = rows
    return stacked


def _stack_states(parts: Parts, name: str) -> dict[int, Tensor | None]:
    first_layer, _ = parts[0]
    stacked = dict(getattr(first_layer, name))
    for key, state in stacked.items():
        if state is not None:
            stacked[key] = torch.cat([getattr(layer, name)[key][rows.indices] for layer, rows in parts])
    return stacked
