"""GPTQ's idea: round one input's weights at a time, and let the inputs not yet rounded make up for the error."""

import torch
from torch import Tensor

from helpers.axes import Float, Int

BLOCK = 128  # The errors of this many inputs are passed on to the later inputs in one matrix product.


def fit_grid(
    weight: Float[Tensor, "in out"], bits: int, sym: bool
) -> tuple[Float[Tensor, " out"], Float[Tensor, " out"]]:
    """Choose, for each output, the scale and zero point whose levels span one group's weights."""
    low, high = weight.amin(dim=0).clamp(max=0), weight.amax(dim=0).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if sym else high - low
    scale = (span / (2**bits - 1)).clamp(min=1e-7).half().float()  # Round against the scale that will be stored.
    zero = torch.full_like(scale, 2 ** (bits - 1)) if sym else (-low / scale).round().clamp(max=2**bits - 1)
    return scale, zero


def round_to_nearest(
    weight: Float[Tensor, "*in out"], scale: Float[Tensor, " out"], zero: Float[Tensor, " out"], bits: int
) -> Float[Tensor, "*in out"]:
    """Return each weight's nearest level, from 0 to 2**bits - 1."""
    return ((weight / scale).round() + zero).clamp(0, 2**bits - 1)


def hessian(inputs: Float[Tensor, "token in"], damping: float) -> Float[Tensor, "in in"]:
    """Measure how the inputs are correlated. Damping keeps the matrix invertible, and reduces overfitting."""
    products = inputs.T @ inputs / len(inputs)
    products.diagonal().add_(damping * products.diagonal().mean().clamp(min=1e-12))
    return products


def act_order(hessian: Float[Tensor, "in in"]) -> Int[Tensor, " in"]:
    """Round the inputs with the largest activations first, while the most inputs remain to absorb their errors."""
    return hessian.diagonal().argsort(descending=True, stable=True)


def inverse_factor(hessian: Float[Tensor, "in in"]) -> Float[Tensor, "in in"]:
    """The upper Cholesky factor of the inverse. Row i says how the later inputs best make up for an error in i."""
    return torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)


def round_with_compensation(
    weight: Float[Tensor, "in out"],
    factor: Float[Tensor, "in in"],
    scale: Float[Tensor, " out"],
    zero: Float[Tensor, " out"],
    bits: int,
) -> Float[Tensor, "in out"]:
    """Round one input at a time, and subtract its error from the later inputs' weights. Return the levels."""
    weight, q = weight.clone(), torch.empty_like(weight)
    for i in range(len(weight)):
        q[i] = round_to_nearest(weight[i], scale, zero, bits)
        error = (weight[i] - scale * (q[i] - zero)) / factor[i, i]
        weight[i + 1 :] -= torch.outer(factor[i, i + 1 :], error)
    return q


def round_layer(
    weight: Float[Tensor, "in out"], factor: Float[Tensor, "in in"] | None, bits: int, group_size: int, sym: bool
) -> tuple[Int[Tensor, "in out"], Int[Tensor, "group out"], Float[Tensor, "group out"]]:
    """Return a layer's levels, zero points and scales. Without a `factor`, this is plain round-to-nearest."""
    weight = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    levels, zeros, scales = [], [], []
    for group in range(0, len(weight), group_size):
        group_end = min(group + group_size, len(weight))
        scale, zero = fit_grid(weight[group:group_end], bits, sym)
        scales.append(scale)
        zeros.append(zero)
        if factor is None:
            levels.append(round_to_nearest(weight[group:group_end], scale, zero, bits))
            continue
        for start in range(group, group_end, BLOCK):
            block = slice(start, min(start + BLOCK, group_end))
            levels.append(round_with_compensation(weight[block], factor[block, block], scale, zero, bits))
            difference = weight[block] - scale * (levels[-1] - zero)
            errors = torch.linalg.solve_triangular(factor[block, block].T, difference, upper=False)
            weight[block.stop :].addmm_(factor[block, block.stop :].T, errors, alpha=-1)
    return torch.cat(levels).int(), torch.stack(zeros).int(), torch.stack(scales).half()
