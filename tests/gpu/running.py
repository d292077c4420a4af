"""The parts of a run, most valuable first, and the loop over them."""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.gpu.parts import Part, run_part
from tests.gpu.report import Report

# Most of a test's time goes to compiling, so tests share the GPU. A measurement has the GPU to itself.
TEST_WORKERS = min(max((os.cpu_count() or 1) // 4, 1), 4)


def benchmark(*groups):
    return ["tests/gpu/benchmark.py", "-k", " or ".join(f"{group}:" for group in groups)]


def plan(expression=""):
    name = f"tests that match {expression!r}" if expression else "tests"
    return [
        Part(name, ["tests", "-k", expression], seconds=180, test_seconds=150, workers=TEST_WORKERS),
        Part("decoding", benchmark("decode"), seconds=160, test_seconds=80),
        Part("race of single kernels", benchmark("race"), seconds=90, test_seconds=50),
        Part("decoding on torch's ops, and profiles", benchmark("twins", "profile"), seconds=150, test_seconds=60),
    ]


def run(parts, out, device, started, patience=1.0):
    """Run every part, and return the exit status. `started` is a value of `time.monotonic`."""
    report = Report(out / "report.md", device, parts)
    report.write(time.monotonic() - started)
    options = ["-m", "gpu", *(["--rehearse"] if report.is_rehearsal else [])]
    deadline = started
    with TemporaryDirectory(prefix="decodelab-gpu-", ignore_cleanup_errors=True) as scratch:
        for number, part in enumerate(parts):
            print(f"{number + 1}/{len(parts)} {part.name}", flush=True)
            deadline += patience * part.seconds
            part = part._replace(arguments=[*options, *part.arguments], test_seconds=patience * part.test_seconds)
            report.records[part.name] = run_part(part, Path(scratch, str(number)), deadline)
            report.write(time.monotonic() - started)
    for record in report.failures():
        print(f"{record.outcome}: {record.name}")
    print(f"{report.summary()}\nThe report is {report.path}.")
    return 1 if report.failures() else 0
