"""A name or a path in, a LanguageModel out."""

from pathlib import Path

import torch

from helpers.language_model import LanguageModel
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import pick_device, pick_dtype
from helpers.loading.names import Name, as_name
from helpers.loading.tokenizer import load_tokenizer
from helpers.quant.models import check_pairing, check_quant, load_model, load_plain


def load(
    name_or_path: Name,
    quant: str | None = None,
    adapter: Name | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    fast: bool = False,
) -> LanguageModel:
    """Load a model and its tokenizer from the Hugging Face Hub or a folder.

    `quant` is "nf4" or "int8" (bitsandbytes), or "w8" with `fast=True`. `adapter` is a LoRA adapter, which
    `fast=True` merges as it loads. A GPTQ or bitsandbytes checkpoint, an adapter alone and an exported package are
    recognised from their files.
    """
    name = as_name(name_or_path)
    if (Path(name) / "manifest.json").is_file() and any(Path(name).glob("*.pt2")):
        from helpers.aot.package import load_package

        backend = load_package(Path(name), quant=quant, adapter=adapter, device=device, dtype=dtype)
        return LanguageModel.from_backend(backend, load_tokenizer(name))

    chosen = pick_device(device)
    dtype = pick_dtype(dtype, chosen)
    check_quant(quant, fast)
    checkpoint = Checkpoint.find(name, adapter)
    check_pairing(checkpoint, quant, fast)
    tokenizer = checkpoint.load_tokenizer()
    if fast:
        from helpers.backends.fast import FastBackend
        from helpers.backends.fast.convert import require_supported

        require_supported(checkpoint.config, quant)  # Before any weight is downloaded.
        source = load_plain(checkpoint, dtype)
        return LanguageModel.from_backend(FastBackend.from_transformers(source, chosen, dtype, quant), tokenizer)
    return LanguageModel(load_model(checkpoint, quant, device, dtype), tokenizer)
