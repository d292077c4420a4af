"""Which ops a model runs on."""

import logging
import os
from functools import cache

import torch

from helpers.backends.fast.ops.build import build_library
from helpers.backends.fast.ops.native import NativeOps
from helpers.backends.fast.ops.torch_ops import TorchOps
from helpers.errors import UsageError


def pick_ops(device: torch.device, dtype: torch.dtype) -> TorchOps:
    """Native ops for fp32 on a CPU, unless DECODELAB_NATIVE is 0 or they can't be built. Otherwise torch's."""
    if device.type != "cpu" or dtype != torch.float32 or os.environ.get("DECODELAB_NATIVE") == "0":
        return TorchOps()
    return _native_if_possible()


@cache
def _native_if_possible() -> TorchOps:
    try:
        return NativeOps(build_library())
    except (UsageError, OSError) as error:
        logging.getLogger(__name__).warning("Running on torch's own ops, which are slower. %s", error)
        return TorchOps()
