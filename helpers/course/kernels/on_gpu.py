"""Running a kernel for real, once the interpreter has shown that it stays inside its tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.compiler import CompilationError
from triton.testing import do_bench

from helpers.course.checking.compare import same
from helpers.course.checking.judge import Verdict
from helpers.course.kernels.crashes import explain_refusal
from helpers.course.kernels.exercise import KernelExercise

TOLERANCE = 2e-2  # A GPU's `tl.dot` rounds float32 to 10 bits, and the timed case is in float16.
DIFFERS = (
    "It is right in the interpreter, and wrong on the GPU at a real model's size. Two causes are common. A sum in "
    "float16 overflows or loses its small terms: convert what you load with `.to(tl.float32)`. Or one program reads "
    "what another writes: the interpreter runs the programs in turn, and a GPU runs them at once."
)


def race(exercise: KernelExercise, kernel: Any, device: str = "cuda") -> Verdict:
    """Compare the kernel with plain torch at a real model's size, and time both."""
    case = tree_map_only(Tensor, lambda tensor: tensor.to(device), exercise.timed())
    rival = exercise.rival or exercise.reference
    try:
        result = exercise.launch(kernel, *case)
    except CompilationError as error:  # The real case may have other dtypes and tiles than the small cases.
        return Verdict(exercise.name, "not yet", "\n\n".join(explain_refusal(error, kernel)))
    if not same(rival(*case), result, TOLERANCE):
        return Verdict(exercise.name, "not yet", DIFFERS)
    kernel_us = 1000 * do_bench(lambda: exercise.launch(kernel, *case), return_mode="median")
    torch_us = 1000 * do_bench(lambda: rival(*case), return_mode="median")
    shapes = ", ".join(str(list(value.shape)) for value in case if isinstance(value, Tensor))
    lines = [
        f"Measured on {torch.cuda.get_device_name()}, with inputs of shape {shapes}:",
        f"  your kernel  {kernel_us:9.1f} microseconds",
        f"  plain torch  {torch_us:9.1f} microseconds",
    ]
    return Verdict(exercise.name, "passed", "\n".join(lines))
