"""Starts and stops the tests' workers, kernels and other programs as quickly as `helpers.cli` does a command.

It must not import `helpers`, since many of those programs have to find another copy of it.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)
atexit.register(gc.freeze)
sys.modules.setdefault("rfc3987_syntax", None)
