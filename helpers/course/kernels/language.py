"""`triton` and `tl`. Where Triton is missing, they are stand-ins with which a cell can still define a kernel."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from helpers.course.notice import wrapped

triton: Any
tl: Any
WHY_MISSING = ""


def has_triton() -> bool:
    """Whether kernels can run here. If they can't, say so."""
    if WHY_MISSING:
        advice = "Kernels earn no points, so you can go on. To run them, open this lesson on Linux or on Colab."
        print(*wrapped(f"Skipped: {WHY_MISSING} {advice}"), sep="\n")
    return not WHY_MISSING


def _stand_in_for_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    print(*wrapped(f"`{function.__name__}` is defined, but can't run here without Triton."), sep="\n")
    return function


try:
    import triton  # type: ignore[no-redef]
    import triton.language as tl  # type: ignore[no-redef]
except (ImportError, OSError) as error:
    WHY_MISSING = f"Triton can't be imported here ({error})."
    triton, tl = SimpleNamespace(jit=_stand_in_for_jit), SimpleNamespace(constexpr=object)
