"""`torchrun --standalone` for every system: `python -m decodelab.jobs.torchrun --nproc-per-node 2 SCRIPT`.

torchrun's own stores need libuv, whatever USE_LIBUV says, and torch's Windows wheels are built without libuv. Here the
launcher keeps its records in a file. Process 0 then opens the processes' store, which needs no libuv on Windows.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed import run


def main(arguments: list[str]) -> None:
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows can't delete a file that is still open.
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={Path(folder, 'store')}"]
        run.main([*meeting, "--local-addr=127.0.0.1", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
