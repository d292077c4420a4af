"""Moving small values between the host and the device.

A GPU works through a queue while the host runs ahead and adds to it. An ordinary copy, in either direction, makes the
host wait until that queue is empty. So values travel together, as fp32, which holds every whole number up to 2**24.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host. CUDA can queue a copy from pinned memory, so the host does not wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send(*lists: Sequence[float], device: torch.device) -> Sequence[Tensor]:
    """Make an fp32 tensor on the device from each list, with one copy for all of them."""
    joined = torch.tensor([value for values in lists for value in values], dtype=torch.float32, device="cpu")
    return to_device(joined, device).split([len(values) for values in lists])


def read_back(*tensors: Tensor) -> list[Any]:
    """Call `tolist` on each tensor, with one wait for all of them."""
    if tensors[0].is_cpu:
        return [tensor.tolist() for tensor in tensors]
    joined = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype).tolist() for part, tensor in zip(parts, tensors, strict=True)]
