"""What the demos that really compile share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from helpers.backends.fast.build import find_compiler
from helpers.errors import UsageError
from helpers.hub import quietly

TICK_SECONDS = 2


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
    """Print dots during a long step, and then its time. torch's warnings about its own insides are held back."""
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        while not done.wait(TICK_SECONDS):
            print(".", end="", flush=True)

    print(f"{title} ", end="", flush=True)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        with quietly():
            yield
    finally:
        done.set()
        ticker.join()
        print(f" {time.monotonic() - start:.0f} s", flush=True)
