"""The model's operations in plain torch. This file defines them, and the other ops do some of them faster."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Bool, Float, Int
from helpers.backends.fast.batch import Batch
from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.backends.fast.kv import LayerPool
from helpers.quant import nf4, w8
from helpers.quant.gptq import packing as gptq

Heads = Float[Tensor, "token head head_dim"]


class Rotation(NamedTuple):
    """The cosines and sines of each token's RoPE angles."""

    cos: Float[Tensor, "token pair"]
    sin: Float[Tensor, "token pair"]


class TorchOps:
    """Runs on any device."""

    has_kernels = False
    """Whether attention reads blocks where they lie, and the products read 4-bit weights without unpacking them."""

    def rms_norm(self, x: Float[Tensor, "*batch dim"], norm_weight: Tensor, eps: float) -> Float[Tensor, "*batch dim"]:
        wide = x.float()
        normalized = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps)
        return (normalized * norm_weight).to(x.dtype)

    def rope(self, x: Heads, rotation: Rotation) -> Heads:
        """Turn each pair (i, i + num_pairs) by its token's angle. Partial RoPE leaves the rest of a head as it is."""
        cos, sin = rotation.cos[:, None], rotation.sin[:, None]
        num_pairs = cos.shape[-1]
        first, second, rest = x.split([num_pairs, num_pairs, x.shape[-1] - 2 * num_pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")

    def attend(self, q: Heads, k: Heads, v: Heads, pool: LayerPool, batch: Batch, window: int, scale: float) -> Heads:
        """Write the new keys and values to their slots. Then let each token attend to its own sequence."""
        self.store(k, v, pool, batch)
        return self.attend_to_pool(q, pool, batch, window, scale)

    def store(self, k: Heads, v: Heads, pool: LayerPool, batch: Batch) -> None:
        pool[:, :, batch.slots] = torch.stack([k, v]).transpose(1, 2)

    def attend_to_pool(self, q: Heads, pool: LayerPool, batch: Batch, window: int, scale: float) -> Heads:
        # Copy each sequence's keys and values out of its blocks. A short sequence is padded with its own last token,
        # because a spare slot may hold NaN, which the mask would not hide: 0 * NaN = NaN.
        span = batch.tables.shape[1] * BLOCK_SIZE
        last_positions = batch.positions[batch.grid].amax(dim=1, keepdim=True)
        positions = torch.arange(span, device=pool.device).minimum(last_positions)
        slots = batch.tables.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
        keys, values = pool[:, :, slots].transpose(1, 2)  # Each is [sequence, kv_head, span, head_dim].

        # Treat the heads that share a key head as further queries, so that the keys need no copy for each head.
        group = q.shape[1] // pool.shape[1]
        queries = q.unflatten(1, (-1, group))  # [token, kv_head, group, head_dim]
        queries = queries[batch.grid]  # [sequence, column, kv_head, group, head_dim]
        queries = queries.transpose(1, 2).flatten(2, 3)  # [sequence, kv_head, column * group, head_dim]
        query_positions = batch.positions[batch.grid].repeat_interleave(group, dim=1)

        mask = causal_mask(query_positions, span, window)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask[:, None], scale=scale)
        mixed = mixed.unflatten(2, (-1, group))  # [sequence, kv_head, column, group, head_dim]
        return mixed[batch.sequences, :, batch.columns].flatten(1, 2)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> Float[Tensor, "token out"]:
        return F.linear(x, weight, bias)

    def int8_linear(self, x: Tensor, levels: Tensor, scales: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        return F.linear(x, w8.dequantize(levels, scales).to(x.dtype), bias)

    def gptq_linear(
        self, x: Tensor, words: Tensor, zeros: Tensor, scales: Tensor, bias: Tensor | None, bits: int, group_size: int
    ) -> Tensor:
        """The inputs must be sorted by group."""
        inputs = x.shape[1]
        groups = torch.arange(inputs, device=x.device) // group_size
        weight = gptq.dequantize(gptq.unpack(words, bits)[:inputs], zeros, scales, groups)
        return F.linear(x, weight.T.to(x.dtype), bias)

    def nf4_linear(self, x: Tensor, words: Tensor, absmax: Tensor, levels: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, nf4.dequantize(words, absmax, levels, x.shape[1]).to(x.dtype), bias)

    # Sequences of the ops above that are each one kernel on a GPU.

    def add_and_norm(self, x: Tensor, update: Tensor, norm_weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, self.rms_norm(x, norm_weight, eps)

    def swiglu(self, gate_up: Float[Tensor, "token 2*dim"], activation: str) -> Float[Tensor, "token dim"]:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activate(gate, activation) * up

    def rope_and_store(
        self, q: Heads, k: Heads, v: Heads, rotation: Rotation | None, pool: LayerPool, batch: Batch
    ) -> Heads:
        if rotation is not None:
            q, k = self.rope(q, rotation), self.rope(k, rotation)
        self.store(k, v, pool, batch)
        return q

    # How `linear` and `int8_linear` want their matrices stored. Here a matrix is stored as it is.

    panel_size = 1
    """How many rows of a matrix `pack` puts into one index of the first axis."""

    def storage_dtype(self, stored: torch.dtype, arithmetic: torch.dtype) -> torch.dtype:
        return arithmetic

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix

    def unpack_rows(self, packed: Tensor, rows: Int[Tensor, " token"]) -> Tensor:
        return packed[rows]


def causal_mask(positions: Int[Tensor, "sequence query"], span: int, window: int) -> Bool[Tensor, "sequence query key"]:
    """A token sees itself and the tokens before it, or only the last `window` of those if `window` is not 0."""
    distance = positions[..., None] - torch.arange(span, device=positions.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0
