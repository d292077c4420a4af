"""The middle of the MLP, `activation(gate) * up`, in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from helpers.axes import Float

TILE = 1024


@triton.jit
def swiglu_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr
) -> None:
    """One program takes one tile of one token's row."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < DIM

    row_ptr = gate_up_ptr + token * 2 * DIM
    gate = tl.load(row_ptr + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(row_ptr + DIM + columns, mask, other=0.0).to(tl.float32)

    # SiLU is x * sigmoid(x). GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3)).
    argument = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out_ptr + token * DIM + columns, gate * tl.sigmoid(argument) * up, mask)


def swiglu(gate_up: Float[Tensor, "token 2*dim"], activation: str) -> Float[Tensor, "token dim"]:
    num_tokens, dim = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, dim)
    swiglu_kernel[num_tokens, triton.cdiv(dim, TILE)](gate_up.contiguous(), out, dim, TILE, activation != "silu")
    return out
