"""Run every GPU test and the GPU benchmark offline, in under ten minutes, and write DIR/report.md.

The exit status is 1 if anything failed or did not run, and 2 if the run could not start. A missed aim is no failure.
"""

import argparse
import os
import sys
import time
from pathlib import Path

started = time.monotonic()
parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="The folder for the report.")
parser.add_argument("--rehearse", action="store_true", help="Run on the CPU, at tiny sizes, in Triton's interpreter.")
parser.add_argument("--tests", metavar="EXPRESSION", default="", help="Run only the tests that match, as pytest -k.")
parser.add_argument("--patience", metavar="FACTOR", type=float, default=1, help="Multiply every time limit by this.")
options = parser.parse_args()
if not 0 < options.patience <= 1000:
    parser.error(f"--patience is {options.patience:g}; pass a factor above 0 and up to 1000, such as 3 for a slow GPU.")
try:
    options.out.mkdir(parents=True, exist_ok=True)
except OSError as error:
    parser.error(f"--out can't be used ({error}); name a folder that can be written.")

# torch and Triton read their settings on import.
os.environ |= {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
for setting in ("DECODELAB_OPS", "TRITON_INTERPRET", "PYTEST_ADDOPTS"):
    os.environ.pop(setting, None)
if options.rehearse:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch  # noqa: E402

if not options.rehearse and not torch.cuda.is_available():
    parser.exit(
        2, f"torch {torch.__version__} finds no CUDA GPU here. Add --rehearse to run the same code on the CPU.\n"
    )

from tests.gpu.running import plan, run  # noqa: E402

device = torch.device("cpu" if options.rehearse else "cuda")
sys.exit(run(plan(options.tests), options.out, device, started, options.patience))
