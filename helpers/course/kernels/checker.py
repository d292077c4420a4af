"""`check_kernel`, as a notebook sees it. The modules that need Triton are imported only where it is installed."""

from importlib import import_module
from typing import Any

import torch

from helpers.course.checking.checker import CheckFailed
from helpers.course.checking.judge import Verdict
from helpers.course.checking.report import own_words
from helpers.course.kernels.exercise import KernelExercise
from helpers.course.kernels.language import WHY_MISSING, has_triton, triton
from helpers.course.lessons import lesson_slug
from helpers.course.notice import Notice, wrapped

NO_GPU = "It ran in Triton's interpreter, on the CPU. With an NVIDIA GPU, this cell also runs it for real and times it."


class KernelChecker:
    def __init__(self, lesson: str) -> None:
        module = import_module(f"helpers.course.checks.{lesson_slug(lesson)}.kernels")
        self.exercises: dict[str, KernelExercise] = {exercise.name: exercise for exercise in module.KERNELS}

    def __call__(self, kernel: Any) -> None:
        """Raise, with a counterexample, if the kernel is wrong. A kernel that is not written yet stops nothing."""
        if not has_triton():
            return
        verdict = self.verdict(kernel)
        if verdict.passed:
            verdict = self._on_gpu(kernel)
        if verdict.status == "not yet":
            raise CheckFailed(verdict)
        print(*wrapped(str(verdict)), sep="\n")

    def passes(self, kernel: Any, on_gpu: bool = False) -> bool:
        """For a demo that runs the learner's kernel: in the interpreter or, with `on_gpu`, for real."""
        return not WHY_MISSING and self.verdict(kernel).passed and (not on_gpu or self._on_gpu(kernel).passed)

    def verdict(self, kernel: Any) -> Verdict:
        from helpers.course.kernels.judge import judge_kernel

        name = getattr(kernel, "__name__", None)
        if name not in self.exercises:
            raise Notice(f"check_kernel takes one of this lesson's kernels, uncalled: {', '.join(self.exercises)}.")
        if not isinstance(kernel, triton.KernelInterface):
            return Verdict(
                name, "not yet", "This is a plain function. Put the line `@triton.jit` back above its `def`."
            )
        return judge_kernel(self.exercises[name], kernel)

    def _on_gpu(self, kernel: Any) -> Verdict:
        """The status is "stopped" if the kernel can't run on a GPU here, which is no fault of the learner's."""
        from helpers.course.kernels.on_gpu import race

        name = kernel.__name__
        if not torch.cuda.is_available() or not isinstance(kernel, triton.JITFunction):
            return Verdict(name, "stopped", NO_GPU, heading="passed")
        try:
            return race(self.exercises[name], kernel)
        except Exception as error:  # Such as an old card, or no C compiler to build Triton's launcher with.
            detail = f"It is right in the interpreter, but Triton could not run it on this GPU. {own_words(error)}"
            return Verdict(name, "stopped", detail, heading="passed")
