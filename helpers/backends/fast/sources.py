"""Where a model's tensors come from: a checkpoint's files, or a transformers model in memory."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch

from helpers.backends.fast.families import FAMILIES, read_config, require_supported
from helpers.backends.fast.gptq import GptqTensor, packed_format
from helpers.backends.fast.model import Model
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.backends.fast.ops.workload import Format, Workload
from helpers.backends.fast.rope import rope_frequencies
from helpers.backends.fast.stored import Stored, tensors_in
from helpers.backends.fast.weights import build_model
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.multimodal import TEXT_KEY_MAPPING, is_multimodal, text_model_of
from helpers.loading.objects import check_model_object, uncompiled, unwrap
from helpers.quant.gptq.linear import gptq_layers
from helpers.quant.lora import has_adapter
from helpers.quant.models import load_plain, plain_copy, read_checked_gptq
from helpers.quant.options import refuse_adapter_in_nf4


class Source(NamedTuple):
    config: Any
    """transformers' config of the text model."""
    generation_config: Any
    tensors: Mapping[str, Stored]

    def build_model(self, ops: TorchOps, device: torch.device, dtype: torch.dtype, quant: str | None) -> Model:
        return build_model(self.config, self.tensors, ops, device, dtype, quant)

    def workload(self, quant: str | None) -> Workload:
        config = read_config(self.config)
        partial_rope = FAMILIES[self.config.model_type].partial_rope
        num_pairs = {
            rope_frequencies(self.config, name, config.head_dim, partial_rope).frequencies.shape[1] if name else 0
            for name in set(config.ropes)
        }
        formats = [Format(quant)] if quant else [packed_format([tensor]) for tensor in self.tensors.values()]
        return Workload(config, frozenset(num_pairs), frozenset(filter(None, formats)))


def from_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype, quant: str | None) -> Source:
    """Plain safetensors are read from their files. An adapter, GPTQ or a .bin file is first loaded as a model."""
    require_supported(checkpoint.text_config, quant)  # Before any weight is downloaded.
    if checkpoint.adapter is None and checkpoint.quantized == "gptq":
        checkpoint.refuse_adapter_among_weights()
        return from_transformers(read_checked_gptq(checkpoint, dtype), dtype, quant)
    is_plain = checkpoint.adapter is None and checkpoint.quantized is None
    files = checkpoint.safetensors_files() if is_plain else []
    if not files:
        return from_transformers(load_plain(checkpoint, dtype), dtype, quant)
    tensors: Mapping[str, Stored] = tensors_in(files)
    if is_multimodal(checkpoint.config):
        tensors = _text_tensors(tensors)
    return Source(checkpoint.text_config, checkpoint.generation_config(), tensors)


def from_transformers(model: Any, dtype: torch.dtype, quant: str | None) -> Source:
    check_model_object(model)
    model = uncompiled(unwrap(model))
    if has_adapter(model):
        refuse_adapter_in_nf4(quant)
        model = plain_copy(model, dtype)
    elif gptq_layers(model):
        model = text_model_of(model)  # The layers stay packed until the ops have been chosen.
    else:
        model = plain_copy(model, dtype)
    require_supported(model.config, quant)
    config = deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    tensors: dict[str, Stored] = dict(model.named_parameters(remove_duplicate=False))
    tensors |= {f"{name}.weight": GptqTensor(layer, dtype) for name, layer in gptq_layers(model).items()}
    return Source(config, deepcopy(model.generation_config), tensors)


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
