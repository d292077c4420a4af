"""What an author writes to define a kernel exercise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from helpers.course.checking import Case, Exercise


@dataclass(frozen=True, kw_only=True)
class KernelExercise(Exercise):
    """The reference and the mistakes are plain torch. A kernel is known by what its launch returns."""

    kernel: str
    """The name of the function that the learner writes."""
    launch: Callable[..., Any]
    """`launch(kernel, *case)` makes the outputs, launches the kernel, and returns what the reference returns."""
    outputs: Sequence[str]
    """The pointer parameters whose tensors the kernel must fill. It may write to no other."""
    timed: Callable[[], Case]
    """Makes one case of a real model's size, to time on a GPU. A T4 has no bfloat16."""
    rival: Callable[..., Any] | None = None
    """The plain torch that is timed beside the kernel, if that is not the reference."""

    @property
    def name(self) -> str:
        return self.kernel
