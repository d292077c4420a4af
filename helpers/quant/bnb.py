"""NF4 and int8 through bitsandbytes, and the workarounds that they need."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import constants
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from helpers.axes import Float
from helpers.errors import UsageError
from helpers.loading.quiet import quietly


def bnb_config(quant: str, compute_dtype: torch.dtype) -> Any:
    """The config for "int8" or "nf4". By default, 4 bits would mean FP4, with an fp32 scale for every block."""
    if quant == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def import_bitsandbytes() -> Any:
    """Import bitsandbytes without using the network.

    On CPUs with AVX512-BF16, the import downloads a kernel that `prepare_for_inference` turns off. An import can't
    take `local_files_only`, so this is the one place that patches the Hub client's constant.
    """
    try:
        with quietly(), patch.object(constants, "HF_HUB_OFFLINE", True):
            bitsandbytes = import_module("bitsandbytes")
    except ImportError as error:
        raise UsageError(f"bitsandbytes can't be imported ({error}); run `pip install bitsandbytes`.") from error
    # On macOS 26, the first 4-bit op would download a kernel from the Hub and run it. This selects torch's own ops.
    if mps_ops := sys.modules.get("bitsandbytes.backends.mps.ops"):
        vars(mps_ops)["_kernel_load_failed"] = True
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_about_casting)
    return bitsandbytes


def _is_not_about_casting(record: logging.LogRecord) -> bool:
    """An int8 layer logs its cast to fp16 on every forward pass."""
    return "inputs will be cast" not in str(record.msg)


@contextmanager
def quantizable(config: Any) -> Iterator[None]:
    """While a Falcon is built, make its layers plain nn.Linear.

    transformers quantizes no subclass of nn.Linear, and so would leave a Falcon at full size.
    """
    import_bitsandbytes()
    if config.model_type != "falcon":
        yield
        return
    with patch("transformers.models.falcon.modeling_falcon.FalconLinear", nn.Linear):
        yield


def is_4bit(module: nn.Module) -> bool:
    return _is_a(module, "Linear4bit")


def is_bnb(module: nn.Module) -> bool:
    return is_4bit(module) or _is_a(module, "Linear8bitLt")


def _is_a(module: nn.Module, name: str) -> bool:
    """Compare class names, to avoid importing bitsandbytes. PEFT's wrappers have the same names, but are no Linear."""
    return isinstance(module, nn.Linear) and any(kind.__name__ == name for kind in type(module).__mro__)


def prepare_for_inference(model: Any, compute_dtype: torch.dtype) -> None:
    """Make the model compute in `compute_dtype`, and stop its 4-bit layers from repacking their weights.

    On CPUs with AVX512-BF16, a 4-bit layer repacks its weight at the first forward pass. After that,
    `dequantize_4bit` silently returns wrong values, and double quantization is lost.
    """
    if not any(map(is_bnb, model.modules())):
        raise UsageError(f"bitsandbytes can quantize no layer of {type(model).__name__}; leave quant out.")
    # transformers ignores `dtype` for a checkpoint that was saved quantized.
    stored_dtype = model.get_input_embeddings().weight.dtype
    for weight in model.parameters():
        if weight.dtype == stored_dtype and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(compute_dtype)
    for layer in filter(is_4bit, model.modules()):
        layer.compute_dtype = compute_dtype
        layer.support_avx512bf16_for_cpu = False
        if cpu_kernel_misreads(layer):
            layer.forward = MethodType(_forward_by_dequantizing, layer)


def cpu_kernel_misreads(layer: Any) -> bool:
    """bitsandbytes' CPU kernel uses the wrong scales if a 4-bit block spans two rows of the matrix."""
    return layer.weight.is_cpu and layer.in_features % layer.weight.blocksize != 0


def _forward_by_dequantizing(layer: Any, x: Float[Tensor, "*batch in"]) -> Float[Tensor, "*batch out"]:
    return nn.functional.linear(x, dequantized(layer).T.to(x.dtype), layer.bias)


@torch.no_grad()
def dequantized(layer: Any) -> Float[Tensor, "in out"]:
    """The weight that a bitsandbytes layer computes with."""
    weight = layer.weight
    if not is_4bit(layer):
        absmax = layer.state.SCB if weight.SCB is None else weight.SCB  # The first forward pass moves the scales.
        return (weight.data.float() * absmax[:, None] / 127).T
    import bitsandbytes

    if getattr(weight.quant_state, "packing_format_for_cpu", False):  # Only matmul_4bit can read this layout.
        identity = torch.eye(layer.in_features, dtype=torch.bfloat16)
        return bitsandbytes.matmul_4bit(identity, weight, quant_state=weight.quant_state)
    return dequantize_4bit(weight.data, weight.quant_state).T


def dequantize_4bit(packed: Tensor, state: Any) -> Float[Tensor, "out in"]:
    import bitsandbytes

    as_one_row = copy(state)  # In a matrix of one row, no block spans two rows.
    as_one_row.shape = torch.Size([1, state.shape.numel()])
    as_one_row.dtype = torch.float32  # Otherwise the result is rounded to the original weight's dtype.
    return bitsandbytes.functional.dequantize_4bit(packed, as_one_row).reshape(state.shape)
