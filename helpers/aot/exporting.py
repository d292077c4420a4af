"""A model in, a folder out that generates with no compiler and no checkpoint."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from safetensors.torch import save_file

from helpers.aot.compiling import compile_step, inductor_compiler, trace_step
from helpers.aot.manifest import Machine, Manifest
from helpers.aot.package import STEP_FILE, WEIGHTS_FILE, load_package
from helpers.backends.fast import FastBackend
from helpers.backends.fast.convert import convert, require_supported
from helpers.backends.fast.decoder import Decoder
from helpers.backends.fast.native import NativeOps, pick_ops
from helpers.errors import UsageError, require_count
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import dtype_name, pick_device, pick_dtype
from helpers.loading.names import Name, as_name
from helpers.loading.quiet import quietly
from helpers.loading.saving import new_folder
from helpers.quant.damage import relative_error
from helpers.quant.models import load_plain


def export(
    model: Name,
    out: Name,
    *,
    quant: str | None = None,
    adapter: Name | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    max_length: int | None = None,
    progress: bool = True,
) -> Path:
    """Compile a Llama, Mistral or Qwen2 model with AOTInductor into the new folder `out`, which `load` runs.

    `max_length` is the most tokens in a prompt and its reply together; left out, it is the model's own context.
    The other options are `load`'s.
    """
    chosen = _pick_export_device(device)
    dtype = pick_dtype(dtype, chosen)
    _require_tools(chosen)
    checkpoint = Checkpoint.find(model, adapter)
    require_supported(checkpoint.config, quant)
    max_length = _pick_max_length(max_length, checkpoint.config.max_position_embeddings)

    out = Path(as_name(out))
    with new_folder(out) as folder:
        with _stage("1/4 Loading the model", progress):
            checkpoint.load_tokenizer().save_pretrained(folder)
            source = load_plain(checkpoint, dtype)
            decoder = convert(source, pick_ops(chosen, dtype), chosen, dtype, quant)
            _save_configs(source, folder)
            del source
        with _stage("2/4 Tracing the step", progress), quietly():
            program = trace_step(decoder, max_length)
        with _stage("3/4 Compiling, which can take minutes", progress), quietly():
            compile_step(program, folder / STEP_FILE)
        with _stage("4/4 Saving and checking the package", progress):
            _save(decoder, folder, quant, max_length)
            _verify(load_package(folder, device=chosen), decoder)
    return out


def _pick_export_device(device: str | torch.device | None) -> torch.device:
    chosen = pick_device(device)
    if chosen.type == "mps" and device is not None:
        raise UsageError("Packages run on a CPU or on CUDA; pass device='cpu', or load with fast=True on MPS.")
    return torch.device("cpu") if chosen.type == "mps" else chosen


def _require_tools(device: torch.device) -> None:
    inductor_compiler()
    if device.type == "cuda":
        from torch.utils.cpp_extension import CUDA_HOME

        if CUDA_HOME is None:
            raise UsageError("Exporting for CUDA needs the CUDA toolkit; install it, or set CUDA_HOME to its folder.")


def _pick_max_length(asked: int | None, context: int) -> int:
    if asked is None:
        return context
    require_count("max_length", asked)
    if not 2 <= asked <= context:
        raise UsageError(f"max_length is {asked}; pass from 2 to {context}, this model's context, or leave it out.")
    return int(asked)


@contextmanager
def _stage(title: str, shown: bool) -> Iterator[None]:
    start = monotonic()
    if shown:
        print(f"{title} ...", file=sys.stderr, flush=True)
    yield
    if shown:
        print(f"    took {monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _save_configs(model: Any, folder: Path) -> None:
    model.config.to_json_file(folder / "config.json")
    # Not save_pretrained, which refuses settings that checkpoints do ship with, such as a temperature without sampling.
    model.generation_config.to_json_file(folder / "generation_config.json")


def _save(decoder: Decoder, folder: Path, quant: str | None, max_length: int) -> None:
    save_file(dict(decoder.weights), folder / WEIGHTS_FILE)
    shutil.copymode(folder / STEP_FILE, folder / WEIGHTS_FILE)  # safetensors lets only the owner read it.
    library = Path(shutil.copy(decoder.ops.library, folder)).name if isinstance(decoder.ops, NativeOps) else None
    Manifest(
        machine=Machine.current(decoder.device),
        device=decoder.device.type,
        dtype=dtype_name(decoder.dtype),
        quant=quant,
        max_length=max_length,
        shape=decoder.shape,
        native_library=library,
        files={name: (folder / name).stat().st_size for name in (STEP_FILE, WEIGHTS_FILE, library) if name},
    ).write(folder)


def _verify(package: FastBackend, decoder: Decoder) -> None:
    """Compare the package with the step that it was made from, on the sizes that an export tends to get wrong."""
    eager = FastBackend(
        decoder.step, decoder.shape, decoder.device, decoder.dtype, package.config, package.generation_config
    )
    tolerance = 1e-3 if decoder.dtype == torch.float32 else 0.2  # Fused 16-bit kernels round at other places.
    prompt = [token % package.vocab_size for token in range(min(40, package.context_length - 1))]
    caches = eager.new_cache(), package.new_cache()
    for feeds in ({0: prompt[:1]}, {0: prompt[-1:], 1: prompt[:2], 2: prompt}, {2: prompt[:1]}):
        error = relative_error(eager.forward(caches[0], feeds), package.forward(caches[1], feeds))
        if not error <= tolerance:
            raise UsageError(
                f"The compiled step's logits differ from the model's by {error:.1%}, so no package was written; "
                "export in float32, or with another release of torch."
            )
