"""RoPE's frequencies, from a transformers config."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from helpers.axes import Float

FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The types of RoPE whose frequencies don't depend on a sequence's length."""


class Rope(NamedTuple):
    frequencies: Float[Tensor, "2 pair"]
    """One row for short sequences, and one for long ones. The two rows differ only under LongRoPE."""
    scale: float


def rope_settings(config: Any) -> dict[str, dict[str, Any]]:
    """A config has one group of settings, which we name "default", or a group for each type of layer."""
    settings = config.rope_parameters
    if "rope_type" in settings and not any(isinstance(value, dict) for value in settings.values()):
        return {"default": settings}
    return {name: group for name, group in settings.items() if isinstance(group, dict)}


def rope_frequencies(config: Any, name: str, head_dim: int, partial: bool) -> Rope:
    settings = rope_settings(config)[name]
    if settings["rope_type"] == "default":
        dim = int(head_dim * settings.get("partial_rotary_factor", 1)) if partial else head_dim
        exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        frequencies = 1 / settings["rope_theta"] ** exponents
        return Rope(frequencies.expand(2, -1), 1.0)

    compute = ROPE_INIT_FUNCTIONS[settings["rope_type"]]
    config = deepcopy(config)  # transformers' functions write defaults into the config.
    layer_type = None if name == "default" else name
    short, scale = compute(config, seq_len=1, layer_type=layer_type)
    long, _ = compute(config, seq_len=config.max_position_embeddings + 1, layer_type=layer_type)
    return Rope(torch.stack([short, long]), float(scale))
