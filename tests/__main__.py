"""Everything that CI runs: `python course.py test`. With --quick, what loads no real model and compiles nothing."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from helpers.course.lessons import lesson_named, notebook_path
from helpers.errors import UsageError

parser = argparse.ArgumentParser(prog="course.py test", description=__doc__)
choice = parser.add_mutually_exclusive_group()
choice.add_argument("--quick", action="store_true")
choice.add_argument("--lesson", metavar="NUMBER", help="Only run this lesson's solution, with short demos.")
options = parser.parse_args()

# A file stays on one worker, since a notebook's cells share a kernel and a module's tests share its fixtures.
# A worker may take 4 GB, so a machine with many cores doesn't get one for each.
# Slow tests also wait, for downloads, builds, servers and the disk, so a spare worker keeps the cores busy.
workers = min((os.cpu_count() or 1) + (0 if options.quick else 1), 4)
pytest = ["pytest", f"--numprocesses={workers}", "--dist=loadfile", "--no-loadscope-reorder"]
nbval = ["--nbval-lax", "--nbval-current-env"]
if sys.platform == "darwin":
    pytest += ["-p", "tests.without_mps"]
if options.quick:
    pytest += ["-m", "not slow", "tests"]
else:
    pytest += [*nbval, "--durations=15", "tests", "solutions"]
linters = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["tests.lint_imports", "--no-cache"]]
steps = [*linters, pytest]
if options.lesson:
    try:
        lesson = lesson_named(options.lesson, Path("solutions"))
    except UsageError as error:
        parser.error(str(error))
    steps = [["pytest", *nbval, str(notebook_path(lesson, Path("solutions")))]]

# Each worker has one core at most, and torch's threads are far slower than one thread when they have to share it.
# The PATH is left as it is, so that the tests fail wherever the product needs an activated venv.
environment = os.environ | {"DECODELAB_QUICK": "1", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# Inductor's wrapper only calls the kernels, which are optimized as usual.
environment["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"
# The tests start Python hundreds of times.
environment["PYTHONPATH"] = str(Path(__file__).with_name("startup"))
environment.pop("PYTHONDONTWRITEBYTECODE", None)


def start(step):
    return subprocess.Popen([sys.executable, "-m", *step], env=environment)


processes = [start(step) for step in steps]
failed = [step[0] for step, process in zip(steps, processes, strict=True) if process.wait()]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
