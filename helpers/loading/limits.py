"""What a model's configuration says about where a reply must end."""

import sys
from typing import Any


def configured_end_ids(*configs: object) -> frozenset[int]:
    """Collect `eos_token_id` from transformers' configs, where it is an id, a list of ids or absent."""
    found: set[int] = set()
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return frozenset(found)


def context_length(config: Any) -> int:
    """The most tokens that a sequence can have. MPT has its own name for the limit, and BLOOM has no limit.

    Model cards switch YaRN on by adding a factor and the original length, and leave the stated limit as it was.
    """
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    limits = [stated or sys.maxsize]
    for rope in _rope_settings(config, "yarn", "linear"):
        if rope.get("factor") and rope.get("original_max_position_embeddings"):
            limits.append(int(rope["factor"] * rope["original_max_position_embeddings"]))
    return max(limits)


def short_context(config: Any) -> int | None:
    """The length past which LongRoPE, as in Phi-3.5, uses other frequencies. Other models have no such length."""
    return next((rope["original_max_position_embeddings"] for rope in _rope_settings(config, "longrope")), None)


def _rope_settings(config: Any, *rope_types: str) -> list[dict[str, Any]]:
    """Find the RoPE settings of these types. A config has one set for the model, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    candidates = [parameters, *parameters.values()]
    return [rope for rope in candidates if isinstance(rope, dict) and rope.get("rope_type") in rope_types]
