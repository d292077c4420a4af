"""The tokens that a model reads while it is quantized."""

import re
from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from helpers.axes import Int
from helpers.errors import UsageError
from helpers.quant.damage import calibration_text
from helpers.text.control import encode_as_text
from helpers.text.templates import Template, automatic_prefix

MAX_CALIBRATION_TOKENS = 65_536  # All of the tokens pass through the model as one batch.


def calibration_batch(tokenizer: Any, texts: str | Sequence[str] | None, max_length: int) -> Int[Tensor, "batch seq"]:
    """Cut the text into sequences of equal length, so that no padding enters a Hessian.

    Chat tokens cause activation outliers that plain text doesn't, so every second sequence is formatted as a chat.
    """
    texts = calibration_text() if texts is None else texts
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise UsageError("calibration is not text; pass a string or a list of strings.")
    ids = encode_as_text(tokenizer, "\n\n".join(texts).strip())
    if not 1 <= len(ids) <= MAX_CALIBRATION_TOKENS:
        raise UsageError(f"calibration has {len(ids):,} tokens; pass between 1 and {MAX_CALIBRATION_TOKENS:,}.")

    prefix = automatic_prefix(tokenizer)
    count = ceil(len(ids) / (max_length - len(prefix)))
    width = len(ids) // count
    sequences = []
    for index in range(count):
        piece = ids[index * width : (index + 1) * width]
        is_chat = index % 2 == 1 and tokenizer.chat_template
        start = _as_conversation(tokenizer, piece) if is_chat else prefix
        sequences.append((start + piece)[: len(prefix) + width])
    return torch.tensor(sequences)


def _as_conversation(tokenizer: Any, ids: list[int]) -> list[int]:
    """Make each sentence of the text a turn. The user has the first turn and the last."""
    sentences = re.split(r"(?<=[.?!])\s+", tokenizer.decode(ids).strip())
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(sentences)]
    return Template(tokenizer).encode(turns if len(turns) % 2 else turns[:-1])
