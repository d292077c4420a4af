"""Which ops a model runs on."""

import os
from functools import cache, partial

import torch

from helpers.backends.fast.ops.build import build_library
from helpers.backends.fast.ops.comparing import compare_ops
from helpers.backends.fast.ops.native import NativeOps
from helpers.backends.fast.ops.torch_ops import RoundingOps, TorchOps
from helpers.backends.fast.ops.workload import Format, Workload
from helpers.errors import UsageError, warn_once
from helpers.kernels.trust import can_use_kernels, forced_ops


def pick_ops_for(workload: Workload, device: torch.device, dtype: torch.dtype) -> TorchOps:
    """Triton's ops on CUDA, if they agree with their twins on this workload. Otherwise those of `pick_ops`."""
    if can_use_kernels(device, dtype, partial(compare_ops, workload, device, dtype)):
        from helpers.backends.fast.ops.triton_ops import TritonOps

        return TritonOps()
    return pick_ops_without_triton(workload, device, dtype)


def pick_ops_without_triton(workload: Workload, device: torch.device, dtype: torch.dtype) -> TorchOps:
    ops = pick_ops(device, dtype)
    if isinstance(ops, NativeOps) or workload.formats <= {Format("w8")}:
        return ops
    warn_once(
        "torch's own ops unpack these weights for each product, which saves memory but is slow. "
        "The ops that read packed weights need a CPU in float32 with a C++ compiler, or CUDA with Triton."
    )
    return RoundingOps() if workload.has_integers and device.type == "cpu" and dtype == torch.float32 else ops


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
