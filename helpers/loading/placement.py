"""Placing a model on one device or, if it doesn't fit on one GPU, on several."""

import warnings
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_max_memory

from helpers.errors import UsageError
from helpers.loading.gpus import usable_gpus

DeviceMap = str | dict[str, torch.device]
SEQUENTIAL = "sequential"
"""The device map that fills one GPU before it uses the next."""


def pick_device_map(requested: str | torch.device | None, device: torch.device) -> DeviceMap:
    """Use several GPUs only if the caller requested no particular device."""
    return SEQUENTIAL if requested is None and device.type == "cuda" else {"": device}


def max_memory_for_weights(share: float) -> dict[int | str, int] | None:
    """Let weights take `share` of each GPU except the last, and nothing of a GPU that torch can't run on."""
    if torch.cuda.device_count() < 2:
        return None
    gpus = usable_gpus()
    limits = {device: free for device, free in get_max_memory().items() if device in [*gpus, "cpu"]}
    return limits | {gpu: int(share * limits[gpu]) for gpu in gpus[:-1] if gpu in limits}


def warn_if_offloaded(name: str, model: Any) -> None:
    """transformers leaves whatever doesn't fit on the GPUs in the CPU's memory or on the disk, and only logs that."""
    devices = getattr(model, "hf_device_map", {"": model.device.type}).values()
    if places := [place for device, place in [("cpu", "the CPU"), ("disk", "the disk")] if device in devices]:
        message = (
            f"{name} doesn't fit in the free GPU memory, so weights stay on {' and '.join(places)}, and each token "
            "will take many times longer; free some GPU memory, or load a quantized model, as with quant='nf4'."
        )
        warnings.warn(message, stacklevel=2)


def place(model: Any, device_map: DeviceMap) -> Any:
    """Move a model from the CPU. Across GPUs, keep a fifth of each free for the KV cache and unpacked weights."""
    if isinstance(device_map, dict):
        return model.to(device_map[""])
    gpus = usable_gpus()
    max_memory: dict[int | str, int] = {gpu: int(0.8 * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
    devices = infer_auto_device_map(model, max_memory, no_split_module_classes=list(model._no_split_modules or ()))
    if "disk" in devices.values():
        raise UsageError("The model doesn't fit in the free memory of the GPUs; free some, or pass device='cpu'.")
    return dispatch_model(model, devices)
