"""A tensor that stays in its GGUF file, and is read a few rows at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from helpers.axes import Float, Int
from helpers.loading.gguf.header import Entry

PACKED_BITS = {"Q4_0": 4, "Q8_0": 8}
"""The types whose blocks are one fp16 scale and then the levels of `BLOCK_SIZE` weights."""
BLOCK_SIZE = 32
SCALE_BYTES = 2


@dataclass(frozen=True)
class GgufTensor:
    """Can be sliced along its first axis, like the tensor of transformers' checkpoint that it was made from."""

    entry: Entry
    dtype: torch.dtype
    interleaved_head_dim: int | None = None
    """RoPE pairs row i of a head with row i + head_dim / 2. Some files store each such pair as neighbours."""
    added: float = 0.0
    """What the converter added to each value. It adds 1 to Gemma's norm weights."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def bits(self) -> int | None:
        """The bits in a level, if `levels_and_scales` can read this tensor."""
        return PACKED_BITS.get(self.entry.type_name)

    def __getitem__(self, rows: slice) -> Tensor:
        import gguf

        values = gguf.dequantize(self._read_bytes(rows), gguf.GGMLQuantizationType[self.entry.type_name])
        tensor = torch.from_numpy(values).view(-1, *self.shape[1:])
        return (tensor - self.added if self.added else tensor).to(self.dtype)

    def levels_and_scales(self, rows: slice) -> tuple[Int[Tensor, "out in"], Float[Tensor, "out block"]]:
        """Signed int8 levels, and an fp16 scale for each 32 of them. A weight is its level times its scale."""
        data = torch.from_numpy(self._read_bytes(rows))
        blocks = data.view(len(data), self.shape[1] // BLOCK_SIZE, -1)
        scales = blocks[..., :SCALE_BYTES].contiguous().view(torch.float16).squeeze(-1)
        levels = blocks[..., SCALE_BYTES:]
        if self.bits == 8:
            return levels.contiguous().view(torch.int8).flatten(1), scales
        # Byte i of a block holds level i in its low half and level i + 16 in its high half, each plus 8.
        unsigned = torch.cat([levels & 0x0F, levels >> 4], dim=-1)
        return unsigned.view(torch.int8).flatten(1) - 8, scales

    def _read_bytes(self, rows: slice) -> np.ndarray:
        file_rows = np.arange(*rows.indices(self.shape[0]))
        if head_dim := self.interleaved_head_dim:
            head, row_in_head = np.divmod(file_rows, head_dim)
            half, pair = np.divmod(row_in_head, head_dim // 2)
            file_rows = head * head_dim + 2 * pair + half
        first = int(file_rows.min())
        return self.entry.read_bytes(first, int(file_rows.max()) + 1)[file_rows - first]
