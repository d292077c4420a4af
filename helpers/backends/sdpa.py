"""Which of its kernels torch's `scaled_dot_product_attention` (SDPA) may use on CUDA.

On recent cards, torch sends attention with a mask to cuDNN. cuDNN makes a new plan for each shape, and the keys have
a new length at every step. It has also been reported to corrupt generation (pytorch/pytorch#193893).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_lock = Lock()
_choice = ExitStack()
_num_inside = 0


@contextmanager
def safe_sdpa(device: torch.device | str) -> Iterator[None]:
    """Keep SDPA off cuDNN while this block runs on a CUDA device. On any other device, do nothing.

    torch holds one choice for the whole process. So the first thread to enter makes the choice, and the last thread
    to leave undoes it.
    """
    global _num_inside
    if torch.device(device).type != "cuda":
        yield
        return
    with _lock:
        if not _num_inside:
            _choice.enter_context(sdpa_kernel(_allowed_backends()))
        _num_inside += 1
    try:
        yield
    finally:
        with _lock:
            _num_inside -= 1
            if not _num_inside:
                _choice.close()


def _allowed_backends() -> list[SDPBackend]:
    """The backends that the user has left on. cuDNN stays among them only if no other one can take a mask."""
    cuda = torch.backends.cuda
    has_other = cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()
    is_allowed = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled() and not has_other,
    }
    return [backend for backend, allowed in is_allowed.items() if allowed]
