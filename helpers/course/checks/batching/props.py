"""What lesson 02's cases and mistakes both use."""

from dataclasses import dataclass


@dataclass
class SpecialIds:
    """As much of a tokenizer as choosing a pad id needs."""

    pad_token_id: int | None
    eos_token_id: int | None
