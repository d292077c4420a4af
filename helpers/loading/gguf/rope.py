"""A GGUF file's RoPE, as the `rope_parameters` of a transformers config."""

import warnings
from typing import Any

from helpers.errors import UsageError
from helpers.loading.gguf.file import GgufFile
from helpers.loading.gguf.settings import Settings

FIXED_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (FIXED_FACTORS, SHORT_FACTORS, LONG_FACTORS)
"""Each holds a divisor for every frequency."""
DEFAULT_THETA = 10000.0


def read_rope(settings: Settings, rope_dim: int) -> dict[str, Any]:
    context = settings.take("context_length")
    original_context = settings.take("rope.scaling.original_context_length", 0) or context
    kind = settings.take("rope.scaling.type", "linear")
    factor = settings.take("rope.scaling.factor", settings.take("rope.scale_linear", 0)) or 1.0
    is_scaled = kind != "none" and factor != 1
    tensors = {name for name in ROPE_TENSORS if name in settings.file.entries}

    if tensors and is_scaled:
        raise settings.refusal("rope.scaling.factor")
    if tensors == {FIXED_FACTORS}:
        # Llama 3's scaling is stored as its result. In transformers, only LongRoPE takes a divisor for each frequency.
        factors = _read_factors(settings.file, FIXED_FACTORS, rope_dim)
        scaling = _long_rope(settings, factors, factors, context)
    elif tensors or kind == "longrope":
        short, long = (_read_factors(settings.file, name, rope_dim) for name in (SHORT_FACTORS, LONG_FACTORS))
        scaling = _long_rope(settings, short, long, original_context)
    elif not is_scaled:
        scaling = {"rope_type": "default"}
    elif kind == "linear":
        scaling = {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        scaling = _yarn(settings, factor, original_context)
    else:
        raise settings.refusal("rope.scaling.type")
    if not tensors:
        settings.require("rope.scaling.attn_factor", 1)
    return {"rope_theta": settings.take("rope.freq_base", DEFAULT_THETA)} | scaling


def _long_rope(settings: Settings, short: list[float], long: list[float], short_context: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": short_context,
        "factor": settings.take("context_length") / short_context,
        "attention_factor": settings.take("rope.scaling.attn_factor", 1.0),
    }


def _yarn(settings: Settings, factor: float, original_context: int) -> dict[str, Any]:
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context}
    for name in ("beta_fast", "beta_slow", "truncate"):
        if (value := settings.take(f"rope.scaling.yarn_{name}", None)) is not None:
            scaling[name] = value
    settings.require("rope.scaling.yarn_ext_factor", 1)
    # The converter writes either of two settings under this key. One replaces YaRN's scale, and one multiplies it.
    if settings.take("rope.scaling.yarn_attn_factor", None) is not None:
        message = (
            f"{settings.file.name} has a yarn_attn_factor, whose meaning the file doesn't record. It is ignored, "
            "as in llama.cpp, so the replies may differ from the original model's."
        )
        warnings.warn(message, stacklevel=2)
    return scaling


def _read_factors(file: GgufFile, name: str, rope_dim: int) -> list[float]:
    entry, count = file.entries.get(name), rope_dim // 2
    if entry is None or entry.type_name != "F32" or entry.shape != (count,):
        raise UsageError(f"{file.name} lacks {name} with {count} numbers in F32; convert it again with llama.cpp.")
    return entry.read_bytes(0, count).view("<f4").ravel().tolist()
