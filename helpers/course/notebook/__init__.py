"""What runs inside a learner's kernel. It loads as the kernel starts, so nothing here may import torch."""

from typing import Any

from helpers.course.notebook.guide import Guide


def load_ipython_extension(shell: Any) -> None:
    """IPython's hook. `decodelab start` names this package to each of its kernels."""
    Guide.of(shell)


def guide_learner(lesson: str) -> None:
    """Guide the person who runs this cell, if a person does. Graders, nbval and nbclient get every error as it is."""
    from IPython.core.getipython import get_ipython

    shell: Any = get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    if request.get("content", {}).get("allow_stdin"):  # Only a client with a keyboard offers to answer `input()`.
        Guide.of(shell).lesson = lesson
