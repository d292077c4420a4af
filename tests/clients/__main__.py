"""Start `decodelab serve --fast` on a free loopback port, and test it with a client. The exit status is 1 on a failure.

lm-eval and guidellm are not installed with the course. docs/serving.md says how to put them on the PATH.
"""

import argparse
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.clients import guidellm, lm_eval, soak
from tests.support import SMOL

PROGRAMS = {"lm-eval": "lm_eval", "guidellm": "guidellm"}

parser = argparse.ArgumentParser(prog="python -m tests.clients", description=__doc__)
parser.add_argument("name", choices=[*PROGRAMS, "soak"])
parser.add_argument("--model", default=SMOL, help="A Hub name or a folder. The model needs a chat template.")
parser.add_argument("--requests", type=int, default=5000, help="The length of the soak.")
options = parser.parse_args()
if options.name in PROGRAMS and not shutil.which(PROGRAMS[options.name]):
    parser.error(f"{PROGRAMS[options.name]} is not on the PATH; install it as docs/serving.md says.")
if options.requests < 100:
    parser.error(f"--requests is {options.requests}; pass 100 or more.")

if options.name == "soak":
    failures = soak.check(options.model, options.requests)
else:
    client = {"lm-eval": lm_eval, "guidellm": guidellm}[options.name]
    with TemporaryDirectory(prefix="decodelab-clients-") as folder:
        failures = client.check(options.model, Path(folder))
print("\n".join(f"FAILED: {failure}" for failure in failures) or "Passed.")
sys.exit(bool(failures))
