"""Running an exported package: the fast backend, with its step compiled ahead of time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch._C._aoti import AOTIModelPackageLoader
from transformers import AutoConfig, GenerationConfig

from helpers.aot.manifest import Machine, Manifest
from helpers.axes import Float
from helpers.backends.fast import FastBackend
from helpers.backends.fast.batch import MAX_STEP_TOKENS, Batch
from helpers.backends.fast.cache import LayerPool
from helpers.backends.fast.decoder import Shape
from helpers.backends.fast.memory import WeightStore
from helpers.backends.fast.native import load_library
from helpers.errors import UsageError
from helpers.loading.devices import dtype_name, pick_device, pick_dtype
from helpers.loading.failures import explaining_failures

STEP_FILE = "step.pt2"
WEIGHTS_FILE = "weights.safetensors"


class PackagedStep:
    """The compiled step. Its inputs are the weights in order of name, each layer's pool, and the batch."""

    def __init__(self, folder: Path, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            store = WeightStore(device)
            self.weights = {name: store.copy(file.get_tensor(name)) for name in sorted(file.keys())}
        self.device = next(iter(self.weights.values())).device
        # Not aoti_load_package: that probes the CPU by compiling small programs, and so needs a compiler.
        lock_free, runners = device.type == "cuda", 1  # A CUDA graph can't record the waiting that locks involve.
        self.gpu = -1 if self.device.index is None else self.device.index
        self.loader = AOTIModelPackageLoader(str(folder / STEP_FILE), "model", lock_free, runners, self.gpu)

    def __call__(self, pool: Sequence[LayerPool], batch: Batch) -> Float[Tensor, "pick vocab"]:
        check_inputs(pool, batch, self.shape, self.dtype, self.device)
        with torch.cuda.device(self.gpu):  # -1 selects nothing.
            return self.loader.run([*self.weights.values(), *pool, *batch])[0]


def check_inputs(
    pool: Sequence[LayerPool], batch: Batch, shape: Shape, dtype: torch.dtype, device: torch.device
) -> None:
    """Compiled code reads memory as it was laid out in the example, and answers any other input with nonsense."""
    if len(pool) != len(shape.windows):
        raise UsageError(f"The pool has {len(pool)} layers, not {len(shape.windows)}; use this backend's new_cache().")
    tokens, rows, picks = batch.tokens.numel(), len(batch.grid), batch.picks.numel()
    if not (0 < tokens <= MAX_STEP_TOKENS and 0 < picks <= MAX_STEP_TOKENS):
        raise UsageError(f"A step has {tokens} tokens and {picks} picks; pass from 1 to {MAX_STEP_TOKENS} of each.")

    def require(name: str, tensor: Tensor, size: tuple[int, ...], dtype: torch.dtype) -> None:
        if tensor.shape != size or tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
            raise UsageError(f"{name} would be misread; pass a contiguous {dtype} tensor of shape {size} on {device}.")

    pool_size = (2, shape.kv_heads, pool[0].shape[-2], shape.head_dim)
    for layer in pool:
        require("The pool", layer, pool_size, dtype)
    sizes = {"grid": (rows, batch.grid.shape[-1]), "tables": (rows, batch.tables.shape[-1]), "picks": (picks,)}
    for name, tensor in zip(Batch._fields, batch, strict=True):
        require(name, tensor, sizes.get(name, (tokens,)), torch.int64)


def load_package(
    path: Path, quant: str | None = None, adapter: Any = None, device: Any = None, dtype: Any = None
) -> FastBackend:
    """Load what `helpers.export` wrote. The options were fixed then, so they may only repeat what the package is."""
    manifest = Manifest.read(path)
    if adapter is not None:
        raise UsageError("A package takes no adapter; export the model again with the adapter, which merges it.")
    if manifest.device == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"{path} was exported for CUDA, and this machine has none; export it again here.")
    chosen = pick_device(manifest.device if device is None else device)
    chosen_dtype = pick_dtype(manifest.dtype if dtype is None else dtype, chosen)
    asked = {"device": chosen.type, "dtype": dtype_name(chosen_dtype), "quant": quant or manifest.quant}
    for name, value in asked.items():
        if value != getattr(manifest, name):
            raise UsageError(
                f"{path} was exported with {name}={getattr(manifest, name)!r}; "
                f"leave {name} out, or export it again with {name}={value!r}."
            )
    manifest.machine.require_runs_on(Machine.current(chosen))
    manifest.require_whole(path)

    with explaining_failures(str(path)):
        configs = AutoConfig.from_pretrained(path), GenerationConfig.from_pretrained(path)
        if manifest.native_library:
            load_library(path / manifest.native_library)
        try:
            step = PackagedStep(path, manifest.shape, chosen, chosen_dtype)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(f"torch can't load {path / STEP_FILE} ({reason}); copy or export it again.") from error
    graph_step = step if chosen.type == "cuda" else None
    return FastBackend(
        step,
        manifest.shape,
        step.device,
        chosen_dtype,
        *configs,
        context_length=manifest.max_length,
        graph_step=graph_step,
    )
