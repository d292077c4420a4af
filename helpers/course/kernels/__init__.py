"""Exercises in which the learner writes a Triton kernel. They earn no points, since some systems have no Triton."""

from typing import Any

from helpers.course.kernels.checker import KernelChecker
from helpers.course.kernels.exercise import KernelExercise
from helpers.course.kernels.language import has_triton, tl, triton

__all__ = ["KernelExercise", "has_triton", "interpreted", "kernel_checker", "tl", "triton"]


def kernel_checker(lesson: str) -> KernelChecker:
    """Return the `check_kernel` function of a lesson, such as "15_on_the_gpu"."""
    return KernelChecker(lesson)


def interpreted(kernel: Any) -> Any:
    """Return a kernel that is launched as usual, but runs on CPU tensors with every load and store checked."""
    from helpers.course.kernels.interpreter import Interpreted

    return Interpreted(kernel)
