"""Device and dtype are chosen here and nowhere else."""

import torch

from helpers.errors import UsageError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """CUDA if there is one, then Apple's MPS, then the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # device_count includes unusable GPUs.
    counts = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if device is None:
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = str(device).partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= counts.get(kind, 0):
        usable = ", ".join(kind for kind, count in counts.items() if count)
        raise UsageError(f"This machine has no device {str(device)!r}; leave device out, or use one of: {usable}.")
    return torch.device(device)


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """16 bits on a GPU, and fp32 on a CPU, where bf16 can be many times slower. The stored dtype is ignored."""
    if dtype is None:
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.float16 if device.type == "mps" else torch.float32
    if dtype_name(dtype) not in DTYPES:
        raise UsageError(f"dtype is {dtype!r}; pass float32, bfloat16 or float16, or leave it out.")
    return DTYPES[dtype_name(dtype)]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
