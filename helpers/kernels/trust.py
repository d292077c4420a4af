"""When the kernels may be used. A kernel has to agree with its twin in torch on the user's own card first."""

import os
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from helpers.errors import UsageError, warn_once
from helpers.loading.devices import dtype_name

OPS_NAMES = ("torch", "native", "triton")


class Comparison(NamedTuple):
    kernel: str
    actual: Tensor
    expected: Tensor


Compare = Callable[[], Iterable[Comparison]]
"""Runs kernels and their twins. It imports Triton only when it is called."""


def forced_ops() -> str | None:
    """The ops that DECODELAB_OPS asks for, or None if the choice is left to the library."""
    name = os.environ.get("DECODELAB_OPS", "").strip().lower()
    if name and name not in OPS_NAMES:
        raise UsageError(f"DECODELAB_OPS is {name!r}; set it to torch, native or triton, or unset it.")
    return name or None


def can_use_kernels(device: torch.device, dtype: torch.dtype, compare: Compare) -> bool:
    """Decide whether to run on Triton's kernels. If they are wanted and don't work, say why, once."""
    forced = forced_ops()
    is_wanted = forced == "triton" if forced else _is_default(device)
    if not is_wanted:
        return False
    fault = find_fault(device, dtype, compare)
    if fault and forced:
        raise UsageError(f"DECODELAB_OPS is triton. {fault} To run on other ops, unset DECODELAB_OPS.")
    if fault:
        warn_once(f"Running on torch's own ops, which are slower. {fault}")
    return fault is None


def find_fault(device: torch.device, dtype: torch.dtype, compare: Compare) -> str | None:
    """Return a sentence on why the kernels can't be used, or None if every kernel agrees with its twin."""
    try:
        if obstacle := _obstacle(device, dtype):
            return obstacle
        with torch.inference_mode(), on_device(device):
            for kernel, actual, expected in compare():
                if not agree(actual, expected, dtype):
                    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
                    return f"The kernel for {kernel} differs from torch's result, in {dtype_name(dtype)} on {place}."
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler, the driver and the C toolchain each raise their own errors.
        reason = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
        return (
            f"Triton can't build or launch its kernels ({reason}). It needs a C compiler and Python's headers "
            "(`apt install gcc python3-dev`), and the release of Triton that this torch was made for."
        )
    return None


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Is every element right up to rounding in `dtype`, compared with the largest of its row? NaN never agrees."""
    tolerance = 0.04 if dtype == torch.bfloat16 else 0.005  # fp32 is no stricter, since torch may be set to use TF32.
    errors = (actual.float() - expected.float()).abs()
    return bool((errors <= tolerance * expected.float().abs().amax(dim=-1, keepdim=True)).all())


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, wherever the tensors are. This makes `device` current, if it is a GPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _is_default(device: torch.device) -> bool:
    return device.type == "cuda"


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Find what is known not to work. On a card that it has no code for, the compiler can end the process."""
    if find_spec("triton") is None:
        return "Triton is not installed; run `pip install triton` on Linux, or `pip install triton-windows`."
    import triton
    from triton.runtime import JITFunction

    is_interpreted = not isinstance(triton.language.sum, JITFunction)  # Triton chose as it was imported.
    if is_interpreted != (device.type == "cpu") or device.type not in ("cpu", "cuda"):
        return "The kernels run on CUDA with TRITON_INTERPRET unset, or on a CPU if Python starts with it set to 1."
    if is_interpreted:
        if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
            return "The interpreter of Triton 3.6 fails with NumPy 2.4; install Triton 3.7, or an older NumPy."
        return "Triton's interpreter can't multiply bfloat16; use float32." if dtype == torch.bfloat16 else None
    capability = torch.cuda.get_device_capability(device)
    if capability < (7, 5):
        return "The kernels need a T4 or a newer card."
    if capability < (8, 0) and dtype == torch.bfloat16:
        return "This card has no bfloat16 instructions; use float16."
    return None
