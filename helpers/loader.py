"""`load`: a name, a path or a model object in, a LanguageModel out."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import dtype_name, pick_device, pick_dtype, pick_fast_device
from helpers.loading.names import Name, as_name, check_revision
from helpers.loading.objects import check_model_object, is_model_object, tokenizer_for, unwrap
from helpers.loading.tokenizer import as_tokenizer, load_saved_tokenizer
from helpers.quant.models import load_model
from helpers.quant.options import check_pairing, check_quant

Device = str | torch.device | None
Dtype = str | torch.dtype | None


def load(
    name_or_path: Name | nn.Module,
    quant: str | None = None,
    adapter: Name | None = None,
    device: Device = None,
    dtype: Dtype = None,
    fast: bool = False,
    *,
    revision: str | None = None,
    tokenizer: Any = None,
) -> LanguageModel:
    """Load a model and its tokenizer from the Hugging Face Hub or a folder, or take a model that is already loaded.

    The name may also be that of a GGUF file, such as "owner/repository/file.gguf". A checkpoint in GPTQ, AWQ,
    compressed-tensors or bitsandbytes' formats, an adapter alone and an exported package are known by their files.

    `quant` is "nf4" or "int8" (bitsandbytes), or with `fast=True`, "w8", "w8a8", "w4" or "nf4". `adapter` is a LoRA
    adapter. `revision` is a branch, a tag or a commit on the Hub. `tokenizer` is a tokenizer, or the name or folder of
    one, to use in place of the model's own.

    A model object is never changed. It runs as it is or, with `fast=True`, the fast decoder copies its weights.
    """
    if tokenizer is not None:
        tokenizer = as_tokenizer(tokenizer)
    if is_model_object(name_or_path):
        _refuse_file_options(None if fast else quant, adapter, revision)
        return _load_object(name_or_path, quant, device, dtype, fast, tokenizer)

    name = as_name(name_or_path)
    check_revision(name, revision)
    if _is_package(Path(name)):
        from helpers.aot.package import load_package

        backend = load_package(Path(name), quant=quant, adapter=adapter, device=device, dtype=dtype)
        return LanguageModel.from_backend(backend, load_saved_tokenizer(name) if tokenizer is None else tokenizer)

    chosen_device = pick_fast_device(device, dtype) if fast else pick_device(device)
    dtype = pick_dtype(dtype, chosen_device)
    check_quant(quant, fast)
    checkpoint = Checkpoint.find(name, adapter, revision)
    check_pairing(checkpoint, quant, fast)
    if tokenizer is None:
        tokenizer = checkpoint.load_tokenizer()
    if fast:
        from helpers.backends.fast.backend import FastBackend

        backend = FastBackend.from_checkpoint(checkpoint, chosen_device, dtype, quant)
        return LanguageModel.from_backend(backend, tokenizer)
    return LanguageModel(load_model(checkpoint, quant, device, dtype), tokenizer)


def _is_package(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and any(folder.glob("*.pt2"))


def _load_object(
    model: Any, quant: str | None, device: Device, dtype: Dtype, fast: bool, tokenizer: Any
) -> LanguageModel:
    check_quant(quant, fast)
    check_model_object(model)
    model = unwrap(model)
    tokenizer = tokenizer_for(model, tokenizer)
    if not fast:
        _refuse_to_move(model, device, dtype)
        return LanguageModel(model, tokenizer)

    from helpers.backends.fast.backend import FastBackend

    device = pick_device(model.device if device is None else device)
    dtype = pick_dtype(dtype, device)
    backend = FastBackend.from_transformers(model, device, dtype, quant)
    return LanguageModel.from_backend(backend, tokenizer)


def _refuse_file_options(quant: str | None, adapter: Name | None, revision: str | None) -> None:
    """These options act while a model's files are read, so they can't apply to a model object."""
    if revision is not None:
        raise UsageError("revision can't apply to a loaded model; leave revision out, or pass the model's name.")
    if adapter is not None:
        raise UsageError(
            "adapter can't apply to a loaded model; pass the model's name, or wrap it with PeftModel.from_pretrained."
        )
    if quant in ("nf4", "int8"):
        raise UsageError(
            f"quant={quant!r} can't apply to a loaded model; pass the model's name, or quant='w8' with fast=True."
        )


def _refuse_to_move(model: Any, device: Device, dtype: Dtype) -> None:
    """Moving or casting the model would change the user's object."""
    if device is not None:
        requested = pick_device(device)
        if requested.type != model.device.type or requested.index not in (None, model.device.index or 0):
            raise UsageError(
                f"This model is on {model.device}, and load never changes a loaded model; "
                f"leave device out, or call model.to('{requested}') first."
            )
    if dtype is not None and (requested_dtype := pick_dtype(dtype, model.device)) != model.dtype:
        raise UsageError(
            f"This model is in {dtype_name(model.dtype)}, and load never changes a loaded model; "
            f"leave dtype out, or call model.to({requested_dtype}) first."
        )
