"""A fine-tune as one plain model."""

from contextlib import nullcontext
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.names import Name, as_name
from helpers.loading.quiet import quietly
from helpers.loading.saving import new_folder
from helpers.quant import lora
from helpers.quant.models import load_model


def merge_adapter(model: Any, out: Name | None = None, *, adapter: Name | None = None, **options: Any) -> Any:
    """Add a LoRA adapter to its base's dequantized weights, and return a plain transformers model.

    `model` is a LanguageModel or a PEFT model, which is left as it was. Or it is a name or a path, which is loaded
    with `adapter` and the `options` quant, device and dtype, as `load` would: pass the quant that it was trained
    over. With `out`, the result is also saved to that new folder, with the tokenizer if there is one.
    """
    with nullcontext() if out is None else new_folder(Path(as_name(out))) as folder:
        if isinstance(model, str | PathLike):
            wrapped, tokenizer = _from_files(Checkpoint.find(model, adapter), options)
        elif adapter is not None or options:
            raise UsageError("adapter, quant, device and dtype are for loading; leave them out, or pass a name.")
        else:
            wrapped, tokenizer = _from_memory(model)
        merged = lora.merge(wrapped)
        if folder is not None:
            with quietly():
                merged.save_pretrained(folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
    return merged


def _from_files(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, Any]:
    if checkpoint.adapter is None:
        raise UsageError(f"{checkpoint.name} is not an adapter; pass the adapter's folder, or add adapter=.")
    tokenizer = checkpoint.load_tokenizer()
    return load_model(checkpoint, **options), tokenizer


def _from_memory(model: Any) -> tuple[Any, Any]:
    wrapped, tokenizer = (
        (model.as_transformers(), model.tokenizer) if isinstance(model, LanguageModel) else (model, None)
    )
    if not isinstance(wrapped, lora.import_peft().PeftModel):
        raise UsageError("This model has no adapter to merge; pass a PeftModel, or load one with adapter=.")
    return deepcopy(wrapped), tokenizer
