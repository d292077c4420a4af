"""Replacing quantized layers by plain layers that compute the same outputs."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from helpers.errors import UsageError
from helpers.quant import bnb
from helpers.quant.gptq.linear import GptqLinear

QUANTIZATION_ATTRIBUTES = (
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "hf_quantizer",
    "quantization_method",
    "_weight_conversions",
)


def dequantize_model(model: Any) -> Any:
    """Replace, in place, every GPTQ or bitsandbytes layer by a plain one in the model's dtype. Return the model."""
    dtype = model.get_input_embeddings().weight.dtype
    names = [name for name, layer in model.named_modules() if isinstance(layer, GptqLinear) or bnb.is_bnb(layer)]
    if not names and getattr(model, "is_quantized", False):
        raise UsageError(
            "This model's quantized layers can't be dequantized; start from the unquantized model, or from a GPTQ, "
            "AWQ, W4A16, W8A16 or bitsandbytes checkpoint that helpers.load has read."
        )
    for name in names:
        model.set_submodule(name, _plain_layer(model.get_submodule(name), dtype))
    for attribute in QUANTIZATION_ATTRIBUTES:  # With these, save_pretrained would write packed weights.
        vars(model).pop(attribute, None)
    vars(model.config).pop("quantization_config", None)
    return model


def cast_parameters(model: Any, dtype: torch.dtype) -> Any:
    """Cast the unquantized parameters in place. `model.to(dtype)` would also round scales and RoPE's frequencies."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    return model


def _plain_layer(layer: Any, dtype: torch.dtype) -> nn.Module:
    weight = layer.dequantized() if isinstance(layer, GptqLinear) else bnb.dequantized(layer)
    inputs, outputs = weight.shape
    transposed = getattr(layer, "source_cls", None) is Conv1D
    with torch.device("meta"):
        plain = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs, bias=False)
    plain.weight = nn.Parameter((weight if transposed else weight.T).to(dtype).contiguous())
    if layer.bias is not None:
        plain.bias = nn.Parameter(layer.bias.data.to(dtype))
    if hook := getattr(layer, "_hf_hook", None):  # This hook moves inputs between the GPUs of a split model.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(plain, hook)
    return plain.eval()
