"""NF4 and int8 through bitsandbytes, with the surprises taken out."""

import logging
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
    """Ask for "int8" or "nf4". Left to its defaults, 4 bits would mean FP4, with a scale in fp32 for every block."""
    if quant == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def import_bitsandbytes() -> Any:
    """Import it offline: on some CPUs the import would download a kernel for the repacking that `settle` turns off."""
    try:
        with quietly(), patch.object(constants, "HF_HUB_OFFLINE", True):
            bitsandbytes = import_module("bitsandbytes")
    except ImportError as error:
        raise UsageError(f"bitsandbytes can't be imported ({error}); run `pip install bitsandbytes`.") from error
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_about_casting)
    return bitsandbytes


def _is_not_about_casting(record: logging.LogRecord) -> bool:
    """int8 announces its cast to fp16 in every layer, for every token."""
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
    """By name, so that bitsandbytes need not be imported. PEFT's wrappers have the same names, but are no Linear."""
    return isinstance(module, nn.Linear) and any(kind.__name__ == name for kind in type(module).__mro__)


def settle(model: Any, compute_dtype: torch.dtype) -> None:
    """Make the model compute in `compute_dtype`, whatever a checkpoint asked for, and 4-bit layers keep their layout.

    On CPUs with AVX512-BF16 they would repack at the first forward pass. After that `dequantize_4bit` is silently
    wrong, and double quantization is gone.
    """
    if not any(map(is_bnb, model.modules())):
        raise UsageError(f"bitsandbytes can quantize no layer of {type(model).__name__}; leave quant out.")
    stored_dtype = model.get_input_embeddings().weight.dtype  # transformers ignores `dtype` if it was saved quantized.
    for weight in model.parameters():
        if weight.dtype == stored_dtype and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(compute_dtype)
    for layer in filter(is_4bit, model.modules()):
        layer.compute_dtype, layer.support_avx512bf16_for_cpu = compute_dtype, False
        if cpu_kernel_misreads(layer):
            layer.forward = MethodType(_forward_across_rows, layer)


def cpu_kernel_misreads(layer: Any) -> bool:
    """bitsandbytes' CPU kernel takes the wrong scales where a 4-bit block runs on from one row into the next."""
    return layer.weight.is_cpu and layer.in_features % layer.weight.blocksize != 0


def _forward_across_rows(layer: Any, x: Float[Tensor, "*batch in"]) -> Float[Tensor, "*batch out"]:
    return nn.functional.linear(x, dequantized(layer).T.to(x.dtype), layer.bias)


@torch.no_grad()
def dequantized(layer: Any) -> Float[Tensor, "in out"]:
    """The weight that a bitsandbytes layer computes with."""
    weight = layer.weight
    if not is_4bit(layer):
        absmax = layer.state.SCB if weight.SCB is None else weight.SCB  # The first forward pass moves it.
        return (weight.data.float() * absmax[:, None] / 127).T
    import bitsandbytes

    if getattr(weight.quant_state, "packing_format_for_cpu", False):  # Only its own product can read this layout.
        identity = torch.eye(layer.in_features, dtype=torch.bfloat16)
        return bitsandbytes.matmul_4bit(identity, weight, quant_state=weight.quant_state)
    as_one_row = copy(weight.quant_state)  # So that no block runs across rows.
    as_one_row.shape = torch.Size([1, layer.out_features * layer.in_features])
    as_one_row.dtype = torch.float32  # Or the result would be rounded to the dtype that it was quantized from.
    return bitsandbytes.functional.dequantize_4bit(weight.data, as_one_row).reshape(layer.out_features, -1).T
