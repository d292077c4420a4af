"""The fast decoder in each weight format. The weights are random, and are made on the device."""

import os
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from helpers.backends.fast.backend import FastBackend
from helpers.bench.gpu.workload import Workload
from helpers.bench.random_models import random_model
from helpers.quant.gptq.linear import GptqLinear

DENSE, W8, W4, GPTQ, NF4 = FORMATS = ("16 bits", "w8", "w4", "GPTQ", "NF4")
ON_TORCH_OPS = "16 bits on torch's ops"
GROUP_SIZE = 128
TRITON_OPS = "TritonOps"


def build(contender: str, workload: Workload) -> FastBackend:
    """Load as `helpers.load` would, so that a kernel that fails its check at load is not timed."""
    model = random_model(workload.sizes, workload.device, workload.dtype)
    if contender == GPTQ:
        make_gptq(model)
    quant = {W8: "w8", W4: "w4", NF4: "nf4"}.get(contender)
    with patch.dict(os.environ, {"DECODELAB_OPS": "torch"} if contender == ON_TORCH_OPS else {}):
        return FastBackend.from_transformers(model, workload.device, workload.dtype, quant)


def what_ran(contender: str, backend: Any) -> str:
    """Name the ops, and each slower path that the decoder has taken in place of a faster one."""
    found = [type(backend.model.ops).__name__]
    if contender in FORMATS[1:] and backend.model.layers[0].qkv.weight.is_floating_point():
        found.append("with unpacked weights")
    if any(bucket.graph is None for bucket in backend.store.pool.graphs.values()):
        found.append("without a CUDA graph")
    return " ".join(found)


def make_gptq(model: Any) -> None:
    """Give every layer random 4-bit weights with act-order, about as large as the weights that they replace."""
    groups = {}  # In a real checkpoint too, the layers that read the same input have the same order of inputs.
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    del linears["lm_head"]  # GPTQ checkpoints leave the head in 16 bits.
    for name, layer in linears.items():
        inputs, outputs = layer.in_features, layer.out_features
        with layer.weight.device:
            if inputs not in groups:
                groups[inputs] = torch.randperm(inputs) // GROUP_SIZE
            qweight = torch.randint(-(2**31), 2**31, (inputs // 8, outputs)).int()
            zeros = torch.randint(7, 9, (inputs // GROUP_SIZE, outputs))
            scales = torch.empty(zeros.shape, dtype=torch.float16).uniform_(0.003, 0.005)
        model.set_submodule(name, GptqLinear(layer, 4, GROUP_SIZE, qweight, zeros, scales, groups[inputs]))
