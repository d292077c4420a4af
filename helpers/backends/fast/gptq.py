"""A GPTQ checkpoint's matrices, as the fast decoder takes them: still packed for the kernels, or else unpacked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from helpers.axes import Float
from helpers.backends.fast.ops.workload import Format
from helpers.quant.gptq.linear import GptqLinear
from helpers.quant.gptq.packing import pack, unpack

MIN_INPUTS = 32
"""With fewer inputs, the shape of the words would not tell the number of bits."""


@dataclass(frozen=True)
class GptqTensor:
    """A GPTQ layer that can be sliced like the plain weight [out, in] that it stands for."""

    layer: GptqLinear
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.layer.out_features, self.layer.in_features

    def __getitem__(self, rows: slice) -> Float[Tensor, "out in"]:
        return self.layer.dequantized(rows).T.to(self.dtype)


def format_from_shapes(inputs: int, num_words: int, num_groups: int) -> Format:
    """Work out the bits and the group size. The size is rounded up to a power of two, as the kernel needs."""
    inputs_per_group = math.ceil(inputs / num_groups)
    return Format("gptq", bits=32 * num_words // inputs, group_size=1 << (inputs_per_group - 1).bit_length())


def packed_format(parts: Sequence[object]) -> Format | None:
    """The format in which the stacked `parts` can stay packed, or None if they have to be unpacked."""
    layers = [part.layer for part in parts if isinstance(part, GptqTensor)]
    if len(layers) < len(parts) or layers[0].in_features < MIN_INPUTS:
        return None
    first = layers[0]
    found = format_from_shapes(first.in_features, len(first.qweight), len(first.scales))
    sorted_groups = torch.arange(first.in_features, device=first.g_idx.device) // found.group_size
    has_even_groups = bool((first.g_idx.sort().values == sorted_groups).all())
    # Matrices that read the same input normally share their act-order, since calibration ranks the inputs.
    are_alike = all(
        layer.bits == found.bits
        and torch.equal(layer.scales.half().to(layer.scales.dtype), layer.scales)
        and torch.equal(layer.g_idx.cpu(), first.g_idx.cpu())
        for layer in layers
    )
    return found if 32 % found.bits == 0 and has_even_groups and are_alike else None


def stack_packed(parts: Sequence[GptqTensor], device: torch.device) -> dict[str, Tensor]:
    """Stack the layers' outputs. Under act-order, also sort the inputs by group, so that a tile shares its scales."""
    layers = [part.layer for part in parts]
    bits, g_idx = layers[0].bits, layers[0].g_idx.to(device)
    words = [layer.qweight.to(device) for layer in layers]
    tensors = {
        "zeros": torch.cat([layer.zeros.to(device) for layer in layers], dim=1),
        "scales": torch.cat([layer.scales.to(device, torch.float16) for layer in layers], dim=1),
    }
    if (g_idx.diff() < 0).any():
        tensors["order"] = g_idx.argsort(stable=True)
        words = [pack(unpack(part, bits)[tensors["order"]], bits) for part in words]
    return tensors | {"weight": torch.cat(words, dim=1)}
