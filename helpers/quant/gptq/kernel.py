"""Letting a transformers model's GPTQ layers use the Triton kernel, once it has agreed with torch on their weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import nn

from helpers.kernels.cards import card_of, row_counts_to_compare
from helpers.kernels.trust import Comparison, can_use_kernels
from helpers.quant.gptq.linear import GptqLinear, gptq_layers


def use_kernel_where_it_works(model: nn.Module, dtype: torch.dtype) -> None:
    layers_by_device = defaultdict(list)
    for layer in gptq_layers(model).values():
        if 32 % layer.bits == 0 and not layer.qweight.is_meta:  # A 3-bit field can straddle two words.
            layers_by_device[layer.qweight.device].append(layer)
    for device, layers in layers_by_device.items():
        if can_use_kernels(device, dtype, partial(_compare, layers, device, dtype)):
            for layer in layers:
                layer.kernel_works_for = (device, dtype)


def _compare(layers: Sequence[GptqLinear], device: torch.device, dtype: torch.dtype) -> Iterator[Comparison]:
    generator = torch.Generator().manual_seed(0)
    one_of_each_kind = {(layer.in_features, layer.out_features, layer.bits): layer for layer in layers}
    for layer in one_of_each_kind.values():
        for num_rows in row_counts_to_compare(card_of(device)):
            x = torch.randn(num_rows, layer.in_features, generator=generator, device="cpu").to(device, dtype)
            yield Comparison("GPTQ", layer.forward_by_kernel(x), layer.forward_by_torch(x))
