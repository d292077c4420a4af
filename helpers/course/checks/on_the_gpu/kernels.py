"""Lesson 15's Triton exercise. It shares its cases and most of its mistakes with `norm_program`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, mistake
from helpers.course.checks.on_the_gpu.cases import NORM_PROGRAM
from helpers.course.checks.on_the_gpu.mistakes import SHARED_WITH_THE_KERNEL
from helpers.course.kernels import KernelExercise
from helpers.course.on_the_gpu.step import add_rms_norm
from helpers.course.on_the_gpu.tiles import launch_norm, tile_for

Results = dict[str, Tensor]


def _launch(kernel: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Results:
    rows, width = x.shape
    summed, out = torch.empty_like(x), torch.empty_like(x)
    kernel[(rows,)](x, residual, weight, summed, out, width, eps, TILE=tile_for(width))
    return {"summed": summed, "out": out}


def _in_float32(norm: Callable[..., Any], x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Results:
    summed, out, *_ = norm(x.float(), residual.float(), weight.float(), eps)
    return {"summed": summed.to(x.dtype), "out": out.to(x.dtype)}


@mistake("squares in float16")
def _overflowing(*case: Any) -> Results:
    """You square the numbers in the dtype that they were loaded in. The largest float16 is 65,504, so the square of 300
    is infinite, and the whole row becomes 0. A real residual holds such numbers. Convert with `.to(tl.float32)`."""
    return dict(zip(("summed", "out"), add_rms_norm(*case), strict=True))


def _timed() -> Case:
    """A batch of 64 tokens, in a model as wide as Llama 3.1 8B."""
    numbers = torch.randn(129, 4096, generator=torch.Generator().manual_seed(0)).half()
    return numbers[:64], numbers[64:128], numbers[128], 1e-5


_IN_FLOAT16 = (torch.tensor([[300.0, 0, 400]]).half(), torch.ones(1, 3).half(), torch.ones(3).half(), 0.0)

KERNELS = [
    KernelExercise(
        kernel="norm_kernel",
        launch=_launch,
        outputs=["summed_ptr", "out_ptr"],
        timed=_timed,
        reference=partial(_in_float32, add_rms_norm),
        examples=[*NORM_PROGRAM.examples, _IN_FLOAT16],
        draw=NORM_PROGRAM.draw,
        shown=lambda *case: {**NORM_PROGRAM.inputs(case), "dtype": case[0].dtype},
        tolerance=5e-3,
        mistakes=[
            *(
                replace(listed, function=partial(_in_float32, partial(launch_norm, listed.function)))
                for listed in SHARED_WITH_THE_KERNEL
            ),
            _overflowing,
        ],
    )
]
