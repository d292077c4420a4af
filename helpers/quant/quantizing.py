"""A model in, a GPTQ checkpoint out."""

import json
import re
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from helpers.axes import Int
from helpers.errors import UsageError
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import pick_device, pick_dtype
from helpers.loading.names import Name, as_name
from helpers.loading.quiet import quietly
from helpers.loading.saving import new_folder
from helpers.quant.damage import calibration_text
from helpers.quant.dense import cast_parameters
from helpers.quant.gptq.quantizer import Quantizer
from helpers.quant.gptq.settings import Settings
from helpers.quant.models import load_unquantized
from helpers.text.control import encode_as_text
from helpers.text.templates import Template, automatic_prefix

ROW_LENGTH = 256
MAX_CALIBRATION_TOKENS = 65_536  # They pass through the model as one batch.


def quantize_gptq(
    name_or_path: Name,
    out: Name,
    bits: int = 4,
    group_size: int = 32,
    *,
    act_order: bool = True,
    sym: bool = True,
    method: str = "gptq",
    damping: float = 0.1,
    calibration: str | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    revision: str | None = None,
) -> Path:
    """Quantize every linear layer but the head, write a GPTQ checkpoint to the new folder `out`, and return that.

    `method` is "gptq", or "rtn" to round each weight to its nearest level. `calibration` is text like the text that
    the model will read; the default is a few pages of English.
    """
    # An asymmetric zero point can be 0, and readers disagree on what 0 less one is: those are written as gptq_v2.
    settings, chosen = Settings(bits, group_size, act_order, sym, less_one=sym), pick_device(device)
    if method not in ("gptq", "rtn"):
        raise UsageError(f"method is {method!r}; pass 'gptq', or 'rtn' for round-to-nearest.")
    if not isinstance(damping, int | float) or not 0 < damping <= 1:
        raise UsageError(f"damping is {damping!r}; pass a number above 0 and up to 1, such as 0.1.")
    checkpoint = Checkpoint.find(name_or_path, revision=revision)
    if checkpoint.quantized:
        raise UsageError(f"{checkpoint.name} is already quantized; pass the unquantized model.")

    out = Path(as_name(out))
    with new_folder(out) as folder:
        tokenizer = checkpoint.load_tokenizer()
        context = getattr(checkpoint.text_config, "max_position_embeddings", None) or ROW_LENGTH
        ids = _calibration_rows(tokenizer, calibration, min(ROW_LENGTH, context))
        preferred = pick_dtype(None, chosen)
        model = load_unquantized(checkpoint, preferred)
        stored_dtype = model.dtype
        if preferred.itemsize > stored_dtype.itemsize:  # Any other cast would round what is saved unquantized.
            cast_parameters(model, preferred)
        model.to(chosen)
        compensate = method == "gptq"
        Quantizer(model, settings, compensate, damping).run(ids if compensate or act_order else None, progress)
        cast_parameters(model, stored_dtype)
        with quietly():
            model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "quantize_config.json").write_text(json.dumps(settings.to_config(), indent=2), encoding="utf-8")
    return out


def _calibration_rows(tokenizer: Any, texts: str | Sequence[str] | None, length: int) -> Int[Tensor, "batch seq"]:
    """Cut the text into rows of equal length, so that no padding enters a Hessian. Every other one is a chat."""
    texts = calibration_text() if texts is None else texts
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise UsageError("calibration is not text; pass a string or a list of strings.")
    ids, prefix = encode_as_text(tokenizer, "\n\n".join(texts).strip()), automatic_prefix(tokenizer)
    if not 1 <= len(ids) <= MAX_CALIBRATION_TOKENS:
        raise UsageError(f"calibration has {len(ids):,} tokens; pass between 1 and {MAX_CALIBRATION_TOKENS:,}.")
    count = ceil(len(ids) / (length - len(prefix)))
    width = len(ids) // count
    pieces = [ids[row * width : (row + 1) * width] for row in range(count)]
    rows = [prefix + piece for piece in pieces]
    if tokenizer.chat_template:
        for row in range(1, count, 2):
            rows[row] = (_as_conversation(tokenizer, pieces[row]) + pieces[row])[: len(rows[row])]
    return torch.tensor(rows)


def _as_conversation(tokenizer: Any, ids: list[int]) -> list[int]:
    """Deal the text's sentences out as turns. Control tokens stir channels that plain text leaves quiet."""
    sentences = re.split(r"(?<=[.?!])\s+", tokenizer.decode(ids).strip())
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(sentences)]
    return Template(tokenizer).encode(turns if len(turns) % 2 else turns[:-1])
