"""An NF4 weight of bitsandbytes', read a few rows at a time, so that the fast decoder can keep its codes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from helpers.axes import Float, Int
from helpers.quant import nf4


@dataclass(frozen=True, eq=False)
class Nf4Tensor:
    """A weight that bitsandbytes has packed, which can be sliced like the plain weight [out, in] that it stands for."""

    packed: Any
    """A column of bytes that hold two codes each, viewed as any dtype. It is a tensor, in memory or in its file."""
    state: Any
    """bitsandbytes' QuantState. Each row of the weight must be a whole number of blocks of 64."""
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.state.shape
        return outputs, inputs

    def __getitem__(self, rows: slice) -> Float[Tensor, "out in"]:
        codes, absmax = self.codes_and_absmax(rows)
        levels = self.state.code.to(absmax)[codes.int()]
        return (levels * absmax.repeat_interleave(nf4.GROUP_SIZE, dim=1)).to(self.dtype)

    def codes_and_absmax(self, rows: slice) -> tuple[Int[Tensor, "out in"], Float[Tensor, "out block"]]:
        outputs, inputs = self.shape
        start, stop, _ = rows.indices(outputs)
        items_per_row = self.packed.shape[0] // outputs
        pairs = self.packed[start * items_per_row : stop * items_per_row].view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 0x0F], dim=-1)
        return codes.view(-1, inputs), self._absmax()[rows].float()

    def _absmax(self) -> Float[Tensor, "out block"]:
        from bitsandbytes.functional import dequantize_blockwise

        absmax = self.state.absmax
        if self.state.nested:  # Double quantization stores each absmax in 8 bits.
            absmax = dequantize_blockwise(absmax, self.state.state2) + self.state.offset
        # Repacking for a CPU transposes the absmax, and bitsandbytes leaves it transposed when it saves the model.
        return absmax.T if absmax.ndim == 2 else absmax.view(self.shape[0], -1)
