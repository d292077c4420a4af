"""RMS norm, fused with the residual addition that comes before it. Lesson 15 builds this kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One program takes one row, which stays in its registers between the addition and the norm."""
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    mask = columns < DIM
    offsets = tl.program_id(0).to(tl.int64) * DIM + columns

    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + offsets, mask, other=0.0).to(tl.float32)
        rounded_sum = (x + update).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, rounded_sum, mask)
        x = rounded_sum.to(tl.float32)

    mean_square = tl.sum(x * x, axis=0) / DIM
    weight = tl.load(weight_ptr + columns, mask, other=0.0)
    tl.store(out_ptr + offsets, x * tl.rsqrt(mean_square + eps) * weight, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x.contiguous(), None, weight, None, eps)


def add_and_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    total = torch.empty_like(x)
    return total, _launch(x, update.contiguous(), weight, total, eps)


def _launch(x: Tensor, update: Tensor | None, weight: Tensor, total: Tensor | None, eps: float) -> Tensor:
    dim = x.shape[-1]
    out = torch.empty_like(x)
    norm_kernel[(x.numel() // dim,)](x, update, weight, total, out, eps, dim, num_warps=8 if dim > 2048 else 4)
    return out
