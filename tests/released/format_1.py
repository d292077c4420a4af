"""A stand-in for the machine code in a package of format 1, so that no test compiles or stores any.

It reads its inputs as that code does: by position, and in the layout that docs/export.md gave. It imports nothing
from helpers, and it must never be changed to suit it, since the packages that users have can't change either.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

BLOCK_SIZE, MAX_TOKENS = 16, 512
BATCH = ("tokens", "positions", "slots", "rows", "columns", "grid", "tables", "picks")


class CompiledStep:
    """Takes the place of torch's AOTIModelPackageLoader, for an fp32 Llama on a CPU with native ops."""

    def __init__(self, path, *options):
        folder = Path(path).parent
        manifest = json.loads((folder / "manifest.json").read_bytes())
        self.shape, self.max_length = manifest["shape"], manifest["max_length"]
        self.weights = dict(sorted(load_file(folder / "weights.safetensors").items()))
        self.namespace = Path(manifest["native_library"]).stem

    def run(self, inputs):
        assert hasattr(getattr(torch.ops, self.namespace), "linear"), "The package's native ops were not loaded."
        weights, pools, batch = split(inputs, len(self.shape["windows"]))
        assert all(tensor.is_contiguous() for tensor in inputs)
        for given, stored in zip(weights, self.weights.values(), strict=True):
            torch.testing.assert_close(given, stored, rtol=0, atol=0)
        for pool in pools:
            assert pool.dtype == torch.float32
            assert pool.shape == (2, self.shape["kv_heads"], pools[0].shape[2], self.shape["head_dim"])
        assert all(tensor.dtype == torch.int64 for tensor in batch.values())
        self.check_batch(**batch)

        x = self.weights["embedding"][batch["tokens"]].float()
        for layer, pool in enumerate(pools):
            x = x + self.linear(self.attention(self.linear(x, f"{layer}.qkv"), pool, batch), f"{layer}.out")
            gate, up = self.linear(x, f"{layer}.gate_up").chunk(2, dim=-1)
            x = x + self.linear(F.silu(gate) * up, f"{layer}.down")
        return [self.linear(x[batch["picks"]], "head")[:, : self.shape["vocab_size"]].contiguous()]

    def check_batch(self, tokens, positions, slots, rows, columns, grid, tables, picks):
        assert {tensor.shape for tensor in (tokens, positions, slots, rows, columns)} == {(len(tokens),)}
        assert (grid.ndim, tables.ndim, picks.ndim, len(tables)) == (2, 2, 1, len(grid))
        assert all(1 <= size <= MAX_TOKENS for size in (len(tokens), len(picks), *grid.shape))
        assert 1 <= tables.shape[1] <= self.max_length // BLOCK_SIZE
        assert grid[rows, columns].tolist() == list(range(len(tokens)))
        assert torch.equal(slots, tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)

    def linear(self, x, name):
        if f"{name}.gain" in self.weights:
            x = F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.gain"], self.shape["eps"])
        panels = self.weights[f"{name}.weight"].float()  # [panel, in, 32 outputs]
        return x @ panels.transpose(0, 1).flatten(1)

    def attention(self, qkv, pool, batch):
        heads, kv_heads, head_dim = (self.shape[name] for name in ("heads", "kv_heads", "head_dim"))
        queries, keys, values = qkv.unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        queries, keys = self.rotate(queries, batch["positions"]), self.rotate(keys, batch["positions"])

        key_blocks, value_blocks = blocks_of(pool)
        blocks, offsets = batch["slots"] // BLOCK_SIZE, batch["slots"] % BLOCK_SIZE
        key_blocks[:, blocks, offsets] = keys.transpose(0, 1)
        value_blocks[:, blocks, offsets] = values.transpose(0, 1)

        mixed = torch.zeros_like(queries)
        for row in batch["rows"].unique():
            own = batch["rows"] == row
            positions = batch["positions"][own]
            seen = history(pool, batch["tables"][row], int(positions.max()) + 1)
            visible = torch.arange(seen.shape[2]) <= positions[:, None]
            result = F.scaled_dot_product_attention(queries[own].transpose(0, 1), *seen, visible, enable_gqa=True)
            mixed[own] = result.transpose(0, 1)
        return mixed.flatten(1)

    def rotate(self, x, positions):
        angles = positions[:, None, None] * self.weights["frequencies"]
        first, second = x.chunk(2, dim=-1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
        )


def split(inputs, layers):
    """The weights in order of name, then a pool for each layer, then the batch."""
    first_pool, first_of_batch = len(inputs) - len(BATCH) - layers, len(inputs) - len(BATCH)
    batch = dict(zip(BATCH, inputs[first_of_batch:], strict=True))
    return inputs[:first_pool], inputs[first_pool:first_of_batch], batch


def blocks_of(pool):
    """Views of the keys and the values, each [kv_head, block, slot, head_dim].

    The native ops store each block's keys transposed, so a runtime may move whole blocks and never single slots.
    """
    _, kv_heads, _, head_dim = pool.shape
    keys = pool[0].view(kv_heads, -1, head_dim, BLOCK_SIZE).transpose(2, 3)
    return keys, pool[1].view(kv_heads, -1, BLOCK_SIZE, head_dim)


def history(pool, table, length):
    """The keys and values of a row's first `length` tokens: [2, kv_head, token, head_dim]."""
    positions = torch.arange(length)
    return torch.stack([part[:, table[positions // BLOCK_SIZE], positions % BLOCK_SIZE] for part in blocks_of(pool)])
