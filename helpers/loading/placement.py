"""Placing a model on one device or, if it doesn't fit on one GPU, on several."""

from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_max_memory

from helpers.errors import UsageError

DeviceMap = str | dict[str, torch.device]
SEQUENTIAL = "sequential"
"""The device map that fills one GPU before it uses the next."""


def pick_device_map(requested: str | torch.device | None, device: torch.device) -> DeviceMap:
    """Use several GPUs only if the caller requested no particular device."""
    return SEQUENTIAL if requested is None and device.type == "cuda" else {"": device}


def max_memory_for_weights() -> dict[int | str, int] | None:
    """Keep a tenth of each GPU except the last for the KV cache. transformers would fill those GPUs completely."""
    filled_gpus = range(torch.cuda.device_count() - 1)
    if not filled_gpus:
        return None
    return {device: int(0.9 * free) if device in filled_gpus else free for device, free in get_max_memory().items()}


def place(model: Any, device_map: DeviceMap) -> Any:
    """Move a model from the CPU. Across GPUs, keep a fifth of each free for the KV cache and unpacked weights."""
    if isinstance(device_map, dict):
        return model.to(device_map[""])
    gpus = range(torch.cuda.device_count())
    max_memory: dict[int | str, int] = {gpu: int(0.8 * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
    devices = infer_auto_device_map(model, max_memory, no_split_module_classes=list(model._no_split_modules or ()))
    if "disk" in devices.values():
        raise UsageError("The model doesn't fit in the free memory of the GPUs; free some, or pass device='cpu'.")
    return dispatch_model(model, devices)
