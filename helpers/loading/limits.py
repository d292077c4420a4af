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
    """The most tokens that a sequence can have. MPT has its own name for the limit, and BLOOM has no limit."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return stated or sys.maxsize


def short_context(config: Any) -> int | None:
    """The length past which LongRoPE, as in Phi-3.5, turns to other frequencies. Other models have none."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
