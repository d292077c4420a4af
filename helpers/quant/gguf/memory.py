"""Warning that a GGUF model will take more memory than its file."""

import math
import warnings
from collections.abc import Iterable

import torch

from helpers.loading.devices import dtype_name
from helpers.loading.gguf.file import FLOAT_TYPES, GgufFile
from helpers.loading.gguf.header import Entry
from helpers.quant.gguf.tensors import PACKED_BITS


def unpacked_dtype(compute_dtype: torch.dtype) -> torch.dtype:
    """The fast decoder keeps dequantized values in 16 bits. fp16's error is far below that of the file's levels."""
    return torch.float16 if compute_dtype == torch.float32 else compute_dtype


def warn_of_fast_memory(file: GgufFile, compute_dtype: torch.dtype) -> None:
    unpacked = [entry for entry in file.entries.values() if entry.type_name not in PACKED_BITS]
    cure = "pass quant='w4' or 'w8a8' to round them again, or use a file in Q4_0 or Q8_0, which stay packed"
    _warn(file, unpacked, unpacked_dtype(compute_dtype), cure)


def warn_of_plain_memory(file: GgufFile, dtype: torch.dtype) -> None:
    cure = "with fast=True, Q4_0 and Q8_0 stay packed, and quant='w4' or 'w8a8' packs the other types"
    _warn(file, file.entries.values(), dtype, cure)


def _warn(file: GgufFile, unpacked: Iterable[Entry], dtype: torch.dtype, cure: str) -> None:
    quantized = [entry for entry in unpacked if entry.type_name not in FLOAT_TYPES]
    if not quantized:
        return
    types = ", ".join(sorted({entry.type_name for entry in quantized}))
    in_file = sum(entry.num_bytes for entry in quantized)
    in_memory = sum(math.prod(entry.shape) for entry in quantized) * dtype.itemsize
    message = (
        f"The tensors of {file.name} in {types} are dequantized to {dtype_name(dtype)}, "
        f"so their {_size(in_file)} will take {_size(in_memory)} of memory; {cure}."
    )
    warnings.warn(message, stacklevel=2)


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 999.5e6 else f"{num_bytes / 1e6:.3g} MB"
