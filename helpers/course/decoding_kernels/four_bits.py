"""A model whose linear layers hold 4-bit weights, and a way to run those layers with any product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.quant.gptq.linear import GptqLinear, gptq_layers, weight_of
from helpers.quant.gptq.packing import pack
from helpers.quant.gptq.rounding import round_layer


def four_bit_copy(model: Any, group_size: int) -> Any:
    """Round each weight of the model's layers to its nearest level. A group's inputs are neighbours."""
    copy = deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and layer is not model.lm_head:
            codes, zeros, scales = round_layer(weight_of(layer), None, 4, group_size, sym=False)
            g_idx = torch.arange(layer.in_features) // group_size
            copy.set_submodule(name, GptqLinear(layer, 4, group_size, pack(codes, 4), zeros, scales, g_idx))
    return copy


@contextmanager
def multiplying_with(model: Any, product: Callable[..., Tensor]) -> Iterator[None]:
    """For a while, each 4-bit layer calls `product(x, qweight, zeros, scales, group_size)`."""

    def forward(layer: GptqLinear, x: Tensor) -> Tensor:
        rows = product(x.flatten(0, -2), layer.qweight, layer.zeros.int(), layer.scales.float(), layer.group_size)
        outputs = rows.unflatten(0, x.shape[:-1])
        return outputs if layer.bias is None else outputs + layer.bias

    layers = gptq_layers(model).values()
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
