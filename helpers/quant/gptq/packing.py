"""The GPTQ format's arithmetic: small unsigned integers packed into int32 words, and the weights they stand for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.axes import Float, Int


def unpack(words: Int[Tensor, "word out"], bits: int) -> Int[Tensor, "field out"]:
    """Split each word into fields of 1, 2, 4 or 8 bits, low bits first.

    The words are signed, so a right shift drags the sign bit in. The mask removes it.
    """
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[:, None] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)


def unpack_stream(words: Int[Tensor, "word out"], bits: int) -> Int[Tensor, "field out"]:
    """Like `unpack`, for 3 bits too, where a field can straddle two words."""
    if 32 % bits == 0:
        return unpack(words, bits)
    stream = unpack(words, 1)
    count = len(stream) // bits
    return sum((stream[bit::bits][:count] << bit for bit in range(1, bits)), start=stream[::bits][:count])


def pack(fields: Int[Tensor, "field out"], bits: int) -> Int[Tensor, "word out"]:
    """The inverse of `unpack_stream`. A last word that is not full is filled with zeros."""
    if 32 % bits:
        return pack(torch.stack([(fields >> bit) & 1 for bit in range(bits)], dim=1).flatten(0, 1), 1)
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=fields.device)
    whole = F.pad(fields.int(), (0, 0, 0, -len(fields) % len(shifts)))
    return (whole.unflatten(0, (-1, len(shifts))) << shifts[:, None]).sum(dim=1, dtype=torch.int32)


def zero_points(qzeros: Int[Tensor, "group word"], bits: int, less_one: bool = True) -> Int[Tensor, "group out"]:
    """Read the zero points. With `less_one`, as in every format except gptq_v2, each is stored minus 1.

    For 2, 4 and 8 bits, the ones were subtracted from the packed word, so a zero point of 0 borrowed from the next
    field. Adding the ones to the word undoes the borrow too. For 3 bits, 1 was subtracted from each field separately.
    """
    if less_one and bits == 3:
        return (unpack_stream(qzeros.T, bits).T + 1) % 8
    ones = sum(1 << shift for shift in range(0, 32, bits)) if less_one else 0
    return unpack_stream((qzeros + ones).T, bits).T


def pack_zero_points(zeros: Int[Tensor, "group out"], bits: int, less_one: bool = True) -> Int[Tensor, "group word"]:
    """The inverse of `zero_points`."""
    if less_one and bits == 3:
        return pack((zeros.T.int() - 1) % 8, bits).T.contiguous()
    ones = sum(1 << shift for shift in range(0, 32, bits)) if less_one else 0
    return (pack(zeros.T, bits).T - ones).contiguous()


def dequantize(
    q: Int[Tensor, "in out"],
    zeros: Int[Tensor, "group out"],
    scales: Float[Tensor, "group out"],
    g_idx: Int[Tensor, " in"],
) -> Float[Tensor, "in out"]:
    """Turn levels into fp32 weights. `g_idx` gives each input's group, since act-order mixes the groups up."""
    steps = q.float() - zeros.float().index_select(0, g_idx)
    return steps.mul_(scales.float().index_select(0, g_idx))
