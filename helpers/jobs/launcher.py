"""What torchrun tells a process about itself. This module imports no torch, so it can run before that slow import."""

import os
import time
from dataclasses import dataclass
from threading import Thread
from typing import Self


@dataclass(frozen=True)
class Rank:
    """A process's number among all the processes of a job, and among those on its own machine."""

    index: int = 0
    world_size: int = 1
    local_index: int = 0
    local_world_size: int = 1
    launched: bool = False
    """Whether torchrun started this process."""

    @classmethod
    def find(cls) -> Self:
        """Read torchrun's variables. All four must be set, since a cluster sets some of them for a lone process too."""
        values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        if not all(values):
            return cls()
        index, world_size, local_index, local_world_size = map(int, values)
        return cls(index, world_size, local_index, local_world_size, launched=True)


def end_with_launcher() -> None:
    """Exit when torchrun dies. A killed torchrun leaves its processes running, holding the GPUs and the job's files."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    Thread(target=watch, daemon=True).start()
