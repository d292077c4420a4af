"""A GGUF file's tensors, under their names in transformers."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from helpers.errors import UsageError
from helpers.loading.gguf.config import ARCHITECTURES
from helpers.loading.gguf.file import GgufFile
from helpers.loading.gguf.header import Entry
from helpers.loading.gguf.rope import ROPE_TENSORS
from helpers.loading.quiet import quietly
from helpers.quant.gguf.memory import unpacked_dtype, warn_of_plain_memory
from helpers.quant.gguf.tensors import GgufTensor

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def gguf_tensors(file: GgufFile, config: Any, dtype: torch.dtype) -> dict[str, GgufTensor]:
    """The tensors for a fast decoder that computes in `dtype`. Their values stay in the file."""
    return {
        name: _tensor(file, config, name, entry, FLOAT_DTYPES.get(entry.type_name, unpacked_dtype(dtype)))
        for name, entry in _match_entries(file, config).items()
    }


def read_state_dict(file: GgufFile, config: Any, dtype: torch.dtype | str) -> dict[str, torch.Tensor]:
    """Read every tensor as `dtype`. With "auto", that is the one dtype that holds all the stored matrices."""
    entries = _match_entries(file, config)
    if isinstance(dtype, str):
        stored = {FLOAT_DTYPES.get(entry.type_name) for entry in entries.values() if len(entry.shape) > 1}
        dtype = (stored.pop() if len(stored) == 1 else None) or torch.float32
    warn_of_plain_memory(file, dtype)
    return {name: _tensor(file, config, name, entry, dtype)[:] for name, entry in entries.items()}


def _match_entries(file: GgufFile, config: Any) -> dict[str, Entry]:
    """Find each of the model's weights in the file, and refuse a file with other tensors or other shapes."""
    import gguf

    with quietly(), torch.device("meta"):
        empty_model = AutoModelForCausalLM.from_config(deepcopy(config))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[file.architecture.upper()], config.num_hidden_layers)
    unused = {name: entry for name, entry in file.entries.items() if name not in ROPE_TENSORS}
    cure = "pass the model's release in safetensors, or convert that again with llama.cpp's default options"
    matched = {}
    for name, weight in empty_model.named_parameters():
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if stored_name not in unused:
            raise UsageError(f"{file.name} lacks the tensor {stored_name}; {cure}.")
        matched[name] = unused.pop(stored_name)
        if matched[name].shape != weight.shape:
            raise UsageError(
                f"{stored_name} of {file.name} has shape {list(matched[name].shape)}, "
                f"but the file's metadata calls for {list(weight.shape)}; {cure}."
            )
        _refuse_unreadable(file, stored_name)
    if unused:
        raise UsageError(f"{file.name} holds {min(unused)}, which a {config.model_type} model doesn't have; {cure}.")
    return matched


def _refuse_unreadable(file: GgufFile, name: str) -> None:
    import gguf

    entry = file.entries[name]
    try:
        gguf.dequantize(entry.read_bytes(0, 1), gguf.GGMLQuantizationType[entry.type_name])
    except NotImplementedError:
        raise UsageError(
            f"{name} of {file.name} has the type {entry.type_name}, which the gguf package can't dequantize; "
            "pass a file in another type, such as Q4_0."
        ) from None


def _tensor(file: GgufFile, config: Any, name: str, entry: Entry, dtype: torch.dtype) -> GgufTensor:
    architecture = ARCHITECTURES[file.architecture]
    is_interleaved = architecture.interleaves_rope and (".q_proj." in name or ".k_proj." in name)
    added = architecture.added_to_norms if name.endswith("norm.weight") else 0.0
    return GgufTensor(entry, dtype, config.head_dim if is_interleaved else None, added)
