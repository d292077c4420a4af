"""Turning an AWQ or compressed-tensors checkpoint into a GPTQ checkpoint, in memory. No weight changes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from helpers.errors import UsageError
from helpers.loading.config import quantization_method
from helpers.quant.gptq.awq import AwqLayout
from helpers.quant.gptq.compressed_tensors import CompressedTensorsLayout
from helpers.quant.gptq.linear import is_linear, weight_of
from helpers.quant.gptq.parts import take_parts
from helpers.quant.gptq.settings import Settings

Layout = AwqLayout | CompressedTensorsLayout
LAYOUTS: dict[str | None, type[Layout]] = {"awq": AwqLayout, "compressed-tensors": CompressedTensorsLayout}
PACKED_METHODS = ("gptq", *LAYOUTS)
"""The values of `quant_method` whose layers become GptqLinears."""


def read_layout(config: Any) -> Layout | None:
    """The layout that a model's config describes, or None for GPTQ's own. Refuse settings that can't be read."""
    if layout := LAYOUTS.get(quantization_method(config)):
        return layout(config.quantization_config)
    Settings.from_config(config.quantization_config)
    return None


def convert_to_gptq(layout: Layout, model: Any, tensors: dict[str, Tensor]) -> None:
    """Replace the quantized tensors, and the model's settings, so that `save_pretrained` writes a GPTQ checkpoint."""
    names_by_settings = defaultdict(list)
    plain_names = []
    for name, module in model.named_modules():
        if not is_linear(module):
            _refuse_other_module(layout, name, tensors)
        elif parts := take_parts(name, tensors, layout.parts):
            settings, gptq_parts = layout.to_gptq(name, parts, *weight_of(module).shape)
            tensors |= {f"{name}.{part}": tensor for part, tensor in gptq_parts.items()}
            names_by_settings[settings].append(name)
        else:
            plain_names.append(name)
    if not names_by_settings:
        raise UsageError(
            f"its config says {layout.name}, but no tensor is a {layout.parts[0]}; remove the quantization settings."
        )
    first, *others = names_by_settings
    dynamic = {"+:" + _pattern(names_by_settings[settings]): settings.to_config() for settings in others}
    if plain_names:
        dynamic["-:" + _pattern(plain_names)] = {}
    model.config.quantization_config = first.to_config() | {"dynamic": dynamic, "meta": {"converted_from": layout.name}}


def original_format(model: Any) -> str:
    """The format in which a model's GptqLinears were first stored: "GPTQ", "AWQ" or "compressed-tensors"."""
    settings = dict(getattr(model.config, "quantization_config", None) or {})
    return str((settings.get("meta") or {}).get("converted_from", "GPTQ"))


def _refuse_other_module(layout: Layout, name: str, tensors: dict[str, Tensor]) -> None:
    if f"{name}.{layout.parts[0]}" in tensors:
        raise UsageError(f"{name} is quantized, but is no linear layer; use a release that leaves it unquantized.")
    if f"{name}.scales" in tensors:  # In GPT-NeoX, Falcon, BLOOM, MPT, GPT-J and StarCoder.
        raise UsageError(
            f"{name}.scales is one of AWQ's scaled activations, which this architecture needs and which are not read; "
            "use a GPTQ release, or the unquantized model with quant='nf4'."
        )


def _pattern(names: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, names))})$"
