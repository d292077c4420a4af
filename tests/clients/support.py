"""Starting our server, and running another project's client against it."""

import os
import shlex
import subprocess
import sys

from helpers.bench.server_commands import DECODELAB_SERVE
from helpers.bench.server_process import running


def our_server(model, *flags):
    return running([*DECODELAB_SERVE, "--model", model, "--fast", "--device", "cpu", "--dtype", "float32", *flags])


def run_client(folder, *arguments):
    """Run offline: starting the server has downloaded the model, and the data is in `folder`."""
    print(f"$ {shlex.join(arguments)}", flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    result = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"FAILED: {arguments[0]} exited with {result.returncode}.\n{result.stdout}\n{result.stderr[-4000:]}")
