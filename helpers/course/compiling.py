"""What the demos that really compile share."""

from collections.abc import Iterator
from contextlib import contextmanager

from helpers.backends.fast.build import find_compiler
from helpers.course import demo
from helpers.errors import UsageError
from helpers.hub import quietly


def has_compiler(otherwise: str) -> bool:
    """Is there a C++ compiler? If not, say how to get one, and what the lesson does `otherwise`."""
    from torch._inductor import config

    try:
        config.cpp.cxx = (None, find_compiler())  # On Linux, Inductor would look only for g++.
    except UsageError as error:
        print(f"{error}\n{otherwise}")
        return False
    return True


@contextmanager
def working(title: str) -> Iterator[None]:
    """`demo.working`, with torch's warnings about its own insides held back."""
    with demo.working(title), quietly():
        yield
