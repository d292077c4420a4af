"""From a checkpoint's tensors to the model's weights. A matrix is copied a few rows at a time, to save memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from helpers.backends.fast.families import FAMILIES, read_config
from helpers.backends.fast.fused import model_class_for
from helpers.backends.fast.gptq import GptqTensor, packed_format, stack_packed
from helpers.backends.fast.matching import match_tensors
from helpers.backends.fast.memory import WeightStore, return_freed_memory
from helpers.backends.fast.model import Model
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.backends.fast.rope import rope_frequencies
from helpers.backends.fast.stored import Stored, are_equal, read_rows, row_ranges
from helpers.quant import nf4, w8


@torch.no_grad()
def build_model(
    text_config: Any,
    tensors: Mapping[str, Stored],
    ops: TorchOps,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None = None,
) -> Model:
    """Copy a text model's tensors into the form that `ops` reads. The tensors are neither changed nor kept."""
    config = read_config(text_config)
    family = FAMILIES[text_config.model_type]
    matched = match_tensors(text_config, config, tensors)
    return_freed_memory()  # Loading a tokenizer frees much memory, which would count towards the peak.
    store = WeightStore(device)
    weights = {}

    [embedding], [head] = matched.pop("embedding"), matched["head.weight"]
    if isinstance(head, GptqTensor) or not are_equal(embedding, head):
        weights["embedding"] = store.copy(embedding)
    for name, parts in matched.items():
        if name.endswith("_norm"):
            weights[name] = store.copy(parts[0][:].float() + family.norm_offset)
        elif name.endswith(".bias"):
            weights[name] = store.copy(torch.cat([part[:] for part in parts]).to(dtype))
        else:
            if quant == "nf4" and name != "head.weight":  # As in bitsandbytes, the head keeps its precision.
                matrix = _quantize_to_nf4(parts, device)
            elif quant is None and ops.has_kernels and packed_format(parts):
                matrix = stack_packed(cast(list[GptqTensor], parts), device)
            else:
                matrix = _pack_matrix(parts, store, ops, dtype, quant)
            weights |= {name.removesuffix("weight") + kind: tensor for kind, tensor in matrix.items()}
    if quant == "nf4":
        weights["nf4_levels"] = torch.tensor(nf4.LEVELS, dtype=torch.float32, device=device)
    for name in config.rope_scales:
        rope = rope_frequencies(text_config, name, config.head_dim, family.partial_rope)
        weights[f"rope.{name}"] = store.copy(rope.frequencies)

    return_freed_memory()
    return model_class_for(ops)(config, weights, ops, dtype)


def _quantize_to_nf4(parts: Sequence[Stored], device: torch.device) -> dict[str, Tensor]:
    pieces = [nf4.quantize(read_rows(parts, rows).to(device)) for rows in row_ranges(parts)]
    words, absmax = zip(*pieces, strict=True)
    return {"weight": torch.cat(words, dim=1).contiguous(), "absmax": torch.cat(absmax, dim=1).contiguous()}


def _pack_matrix(
    parts: Sequence[Stored], store: WeightStore, ops: TorchOps, dtype: torch.dtype, quant: str | None
) -> dict[str, Tensor]:
    """Stack matrices that read the same input, so that one product does the work of all of them."""
    num_rows = sum(part.shape[0] for part in parts)
    num_panels = math.ceil(num_rows / ops.panel_size)
    tensors = {}
    for first_row, kind, piece in _converted_pieces(parts, ops, store.device, dtype, quant):
        packed = ops.pack(piece)
        if first_row == 0:
            tensors[kind] = store.empty((num_panels, *packed.shape[1:]), packed.dtype)
        first_panel = first_row // ops.panel_size
        tensors[kind][first_panel : first_panel + len(packed)] = packed
    return tensors


def _converted_pieces(
    parts: Sequence[Stored], ops: TorchOps, device: torch.device, dtype: torch.dtype, quant: str | None
) -> Iterator[tuple[int, str, Tensor]]:
    """Yield each piece's first row, its kind ("weight" or "scales") and its values."""
    widest = reduce(torch.promote_types, (part.dtype for part in parts))
    for rows in row_ranges(parts, multiple_of=ops.panel_size):
        piece = read_rows(parts, rows).to(device)
        if quant == "w8":
            levels, scales = w8.quantize(piece)
            yield rows.start, "weight", levels
            yield rows.start, "scales", scales
        else:
            yield rows.start, "weight", piece.to(ops.storage_dtype(widest, dtype))
