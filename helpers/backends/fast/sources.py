"""Where a model's tensors come from: a checkpoint's files, or a transformers model in memory."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch

from helpers.backends.fast.families import require_supported
from helpers.backends.fast.model import Model
from helpers.backends.fast.ops.choosing import pick_ops
from helpers.backends.fast.stored import Stored, tensors_in
from helpers.backends.fast.weights import build_model
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.multimodal import TEXT_KEY_MAPPING, is_multimodal
from helpers.quant.models import load_plain, plain_copy


class Source(NamedTuple):
    config: Any
    """transformers' config of the text model."""
    generation_config: Any
    tensors: Mapping[str, Stored]

    def build_model(self, device: torch.device, dtype: torch.dtype, quant: str | None) -> Model:
        return build_model(self.config, self.tensors, pick_ops(device, dtype), device, dtype, quant)


def from_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype, quant: str | None) -> Source:
    """Plain safetensors are read from their files. An adapter, GPTQ or a .bin file is first loaded by transformers."""
    require_supported(checkpoint.text_config, quant)  # Before any weight is downloaded.
    is_plain = checkpoint.adapter is None and checkpoint.quantized is None
    files = checkpoint.safetensors_files() if is_plain else []
    if not files:
        return from_transformers(load_plain(checkpoint, dtype), dtype, quant)
    tensors: Mapping[str, Stored] = tensors_in(files)
    if is_multimodal(checkpoint.config):
        tensors = _text_tensors(tensors)
    return Source(checkpoint.text_config, checkpoint.generation_config(), tensors)


def from_transformers(model: Any, dtype: torch.dtype, quant: str | None) -> Source:
    model = plain_copy(model, dtype)
    require_supported(model.config, quant)
    return Source(deepcopy(model.config), deepcopy(model.generation_config), model.state_dict(keep_vars=True))


def _text_tensors(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Keep the text model's tensors from a multimodal checkpoint, under the names that they have in a text model."""
    kept = {}
    for name, tensor in tensors.items():
        text_name = name
        for pattern, replacement in TEXT_KEY_MAPPING.items():
            text_name = re.sub(pattern, replacement, text_name)
        if text_name != name or name.startswith("lm_head."):
            kept[text_name] = tensor
    return kept
