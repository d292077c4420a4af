"""A GPTQ checkpoint's matrices, as the fast decoder takes them: still packed, with the inputs sorted by group."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from helpers.axes import Float, Int
from helpers.backends.fast.ops.workload import Format
from helpers.quant.gptq.linear import GptqLinear
from helpers.quant.gptq.packing import pack, unpack_stream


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


def packed_format(layer: GptqLinear) -> Format | None:
    """The format in which a layer can stay packed, or None if it has to be unpacked. 3-bit levels take 4 bits."""
    inputs, bits = layer.in_features, 4 if layer.bits == 3 else layer.bits
    found = format_from_shapes(inputs, math.ceil(inputs * bits / 32), len(layer.scales))
    sorted_groups = torch.arange(inputs, device=layer.g_idx.device) // found.group_size
    has_even_groups = bool((layer.g_idx.sort().values == sorted_groups).all())
    if found.bits != bits or found.group_size * bits < 32 or not has_even_groups:
        return None
    fits_fp16 = torch.equal(layer.scales.half().to(layer.scales.dtype), layer.scales)
    return found._replace(scale_dtype=torch.float16 if fits_fp16 else torch.float32)


def input_order(layer: GptqLinear) -> Int[Tensor, " in"] | None:
    """Under act-order, the order that sorts the inputs by group, so that neighbouring inputs share their scales."""
    return layer.g_idx.argsort(stable=True) if (layer.g_idx.diff() < 0).any() else None


def sorted_words(layer: GptqLinear, outputs: slice, bits: int) -> Int[Tensor, "word out"]:
    """Some outputs' levels, in `input_order`, and packed as fields of `bits` bits."""
    words, order = layer.qweight[:, outputs], input_order(layer)
    if order is None and bits == layer.bits:
        return words
    levels = unpack_stream(words, layer.bits)[: layer.in_features]
    return pack(levels if order is None else levels[order], bits)
