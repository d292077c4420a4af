"""Which ops a model runs on."""

import os
from functools import cache, partial

import torch

from helpers.backends.fast.ops.build import build_library
from helpers.backends.fast.ops.comparing import compare_ops
from helpers.backends.fast.ops.native import NativeOps
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.backends.fast.ops.workload import Format, Workload
from helpers.errors import UsageError, warn_once
from helpers.kernels.trust import can_use_kernels, forced_ops


def pick_ops_for(workload: Workload, device: torch.device, dtype: torch.dtype) -> TorchOps:
    """Triton's ops on CUDA, if they agree with their twins on this workload. Otherwise those of `pick_ops`."""
    if can_use_kernels(device, dtype, partial(compare_ops, workload, device, dtype)):
        from helpers.backends.fast.ops.triton_ops import TritonOps

        return TritonOps()
    if Format("nf4") not in workload.formats:
        return pick_ops(device, dtype)
    if forced_ops() == "native":
        raise UsageError("DECODELAB_OPS is native, and the native ops don't read NF4; unset it, or pass quant='w8'.")
    warn_once("Without Triton's kernels, NF4 is unpacked for each product, which is slow; on a CPU, use quant='w8'.")
    return TorchOps()


def pick_ops(device: torch.device, dtype: torch.dtype) -> TorchOps:
    """Native ops for fp32 on a CPU, unless they are turned off or can't be built. Otherwise torch's."""
    forced = forced_ops()
    suits_native = device.type == "cpu" and dtype == torch.float32
    if forced == "native":
        if not suits_native:
            raise UsageError("DECODELAB_OPS is native, and those ops run only on a CPU in float32; unset it.")
        return NativeOps(build_library())
    if forced == "torch" or not suits_native or os.environ.get("DECODELAB_NATIVE") == "0":
        return TorchOps()
    return _native_if_possible()


@cache
def _native_if_possible() -> TorchOps:
    try:
        return NativeOps(build_library())
    except (UsageError, OSError) as error:
        warn_once(f"Running on torch's own ops, which are slower. {error}")
        return TorchOps()
