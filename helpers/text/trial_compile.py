"""Compiles a grammar in a process of its own, to find out whether the caller's process can afford to.

llguidance has limits, but they miss too much: a schema of 1,400 characters can take gigabytes, and a chain of $refs
overflows the stack. Either ends the process, and no thread can stop a compilation once it has started.
"""

import os
import subprocess
import sys
import threading
import time
from functools import lru_cache

MAX_CPU_SECONDS = 2
MAX_MEGABYTES = 512
STACK_BYTES = 2**20
"""Less than a thread has on Linux, macOS or Windows."""
OUT_OF_TIME = 3
PYTHON_FAILED = 1


@lru_cache(maxsize=128)
def is_affordable(source: str) -> bool:
    """Whether llguidance compiles or refuses the Lark `source` within the limits."""
    command = [sys.executable, "-I", "-S", __file__, *sys.path]  # Without the site module, Python starts sooner.
    # In its own session, the trial doesn't get the terminal's Ctrl-C, which would look like a crash.
    trial = subprocess.run(command, input=source.encode(), capture_output=True, start_new_session=True)
    if trial.returncode == PYTHON_FAILED:
        raise RuntimeError(f"The process that checks a grammar failed:\n{trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def _compile_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    source = sys.stdin.buffer.read().decode()
    if sys.platform == "linux":  # Elsewhere, the time limit bounds the memory.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEGABYTES * 2**20,) * 2)
    threading.stack_size(STACK_BYTES)
    compiling = threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask())
    compiling.start()
    while compiling.is_alive():  # llguidance releases the GIL.
        compiling.join(0.02)
        if time.process_time() > MAX_CPU_SECONDS:
            os._exit(OUT_OF_TIME)


if __name__ == "__main__":
    sys.path = sys.argv[1:]
    _compile_standard_input()
