"""bitsandbytes' weights, from a checkpoint's files or from a model, for the fast decoder. NF4 stays packed."""

import math
import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any

import torch

from helpers.backends.fast.stored import Stored
from helpers.errors import UsageError
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.failures import explaining_failures
from helpers.loading.tensors import refuse_missing_tensors
from helpers.quant import bnb, nf4
from helpers.quant.bnb_tensor import Nf4Tensor

STATE_PARTS = ("absmax", "quant_map", "quant_state.bitsandbytes__nf4")
NESTED_PARTS = ("nested_absmax", "nested_quant_map")
"""The tensors that double quantization adds."""
CURE = "leave fast out, or pass the unquantized model with a quant"


def require_nf4(checkpoint: Checkpoint) -> None:
    """Refuse bitsandbytes' other formats from the config alone, before any weight is downloaded."""
    settings = checkpoint.config.quantization_config
    stored = "LLM.int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4").upper()
    if stored != "NF4":
        raise UsageError(
            f"{checkpoint.name} holds bitsandbytes' {stored} weights, and the fast decoder reads only its NF4; {CURE}."
        )


def join_nf4_tensors(name: str, tensors: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    """Replace each packed weight and the tensors of its state by one Nf4Tensor. The codes stay in their file."""
    joined = dict(tensors)
    unpacked = []
    for weight, packed in tensors.items():
        if weight.endswith(".weight") and packed.shape[1:] == (1,):
            state = _pop_state(name, weight, joined)
            _check_state(name, weight, packed, state)
            if _has_whole_blocks(state):
                joined[weight] = Nf4Tensor(packed, state, dtype)
            else:
                joined[weight] = bnb.dequantize_4bit(packed[:], state).to(dtype)
                unpacked.append(weight)
    if unpacked:
        warnings.warn(
            f"In {len(unpacked)} matrices of {name}, such as {unpacked[0]}, NF4's blocks span two rows. Those matrices "
            f"are unpacked, and take about {2 * dtype.itemsize} times the memory.",
            stacklevel=2,
        )
    return joined


def _pop_state(name: str, weight: str, tensors: dict[str, Stored]) -> Any:
    """Take a weight's other tensors out of `tensors`, and return them as bitsandbytes' QuantState."""
    keys = [f"{weight}.{part}" for part in STATE_PARTS]
    if f"{weight}.absmax" in tensors and not tensors[f"{weight}.absmax"].dtype.is_floating_point:
        keys += [f"{weight}.{part}" for part in NESTED_PARTS]
    refuse_missing_tensors(name, set(keys) - tensors.keys())
    parts = {key: tensors.pop(key)[:].clone() for key in keys}  # A slice would keep its file mapped.
    with explaining_failures(name):
        return bnb.import_bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))


def _check_state(name: str, weight: str, packed: Stored, state: Any) -> None:
    if state.blocksize != nf4.GROUP_SIZE:
        raise UsageError(
            f"{name} holds NF4 in blocks of {state.blocksize}, "
            f"and the fast decoder reads only blocks of {nf4.GROUP_SIZE}; {CURE}."
        )
    has_all_codes = packed.shape[0] * packed.dtype.itemsize == math.ceil(state.shape.numel() / 2)
    has_all_blocks = state.absmax.numel() == math.ceil(state.shape.numel() / nf4.GROUP_SIZE)
    if not (has_all_codes and has_all_blocks):
        raise UsageError(
            f"{weight} of {name} has too few or too many codes or blocks for its shape {list(state.shape)}; "
            "download or save the checkpoint again."
        )


def weight_of_layer(layer: Any, dtype: torch.dtype) -> Stored:
    """The weight of a bitsandbytes layer, which is not changed. Any format but NF4 in blocks of 64 is unpacked."""
    state = layer.weight.quant_state if bnb.is_4bit(layer) else None
    if state is None or state.quant_type != "nf4" or not _has_whole_blocks(state):
        return bnb.dequantized(layer).T.to(dtype)
    packed = layer.weight.data
    if getattr(state, "packing_format_for_cpu", False):
        state = copy(state)
        state.original_nested = False  # Otherwise bitsandbytes would round the absmax to 8 bits once more.
        packed, state = bnb.import_bitsandbytes().functional._convert_weight_packed_for_cpu_inverse(packed, state)
    return Nf4Tensor(packed, state, dtype)


def _has_whole_blocks(state: Any) -> bool:
    return state.blocksize == nf4.GROUP_SIZE and state.shape[1] % nf4.GROUP_SIZE == 0
