"""Record what a release offers and stores, into tests/released/NAME/.

    python -m tests.released.record NAME [--checkout DIR]

Run it once, on the released code, and commit the folder. It needs a C++ compiler.
Never record an old release again with newer code.
"""

import argparse
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from tests.released.support import HERE

PARTS = ["names", "commands", "lessons", "options", "jobs", "packages", "grades"]
"""Modules that have a `record`. Jobs and packages use the model that options stores."""
SCRATCH = Path("/tmp/class")  # A grades folder stores where its uploads came from, so the path must be neutral.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the release's commit or version")
    parser.add_argument("--checkout", type=Path, default=HERE.parents[1], help="the released code; by default, this")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS, help="record only these parts")
    arguments = parser.parse_args()
    if not (arguments.checkout / "helpers").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of decodelab.")
    if SCRATCH.exists():
        parser.error(f"{SCRATCH} is needed as a scratch folder; move it away.")

    sys.path.insert(0, str(arguments.checkout.resolve()))  # Before anything imports helpers.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    release = HERE / arguments.name
    release.mkdir(exist_ok=True)
    for part in arguments.only:
        print(f"Recording {part}")
        SCRATCH.mkdir(parents=True)
        try:
            import_module(f"tests.released.{part}").record(release, SCRATCH)
        finally:
            shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
