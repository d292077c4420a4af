"""The processes of a job, and the messages between them.

Each process has a whole model, and inference has no gradients to average, so DistributedDataParallel is not needed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from queue import SimpleQueue
from threading import Thread
from typing import Any

import psutil
import torch
import torch.distributed as dist

from helpers.errors import UsageError
from helpers.jobs.answering import Answerer, Record
from helpers.jobs.launcher import Rank
from helpers.jobs.rows import Answer, Row
from helpers.loading.devices import pick_device
from helpers.loading.gpus import usable_gpus

TIMEOUT = timedelta(days=7)
"""One reply may take hours, so the timeout is long. A dead process is noticed sooner, when its connections close."""
MORE, FINISHED = "more rows", "finished"
"""What a process can send to process 0, besides an answer."""


def own_device(rank: Rank, asked: str | None) -> str | None:
    """Give each process a GPU of its own. A lone process is left to `load`, which may spread a model over several."""
    device = pick_device(asked)
    if rank.local_world_size == 1 or device.type != "cuda":
        return asked
    if asked is not None and device.index is not None:
        raise UsageError(f"--device {asked} would put every process on one GPU; choose with CUDA_VISIBLE_DEVICES.")
    gpus = usable_gpus()
    if rank.local_world_size > len(gpus):
        raise UsageError(
            f"{rank.local_world_size} processes need as many GPUs, and this machine has {len(gpus)}; "
            f"pass --nproc-per-node {len(gpus)}, or --device cpu."
        )
    return f"cuda:{gpus[rank.local_index]}"


def own_threads(rank: Rank) -> int:
    """Divide the cores among this machine's processes. torchrun sets OMP_NUM_THREADS to 1, which leaves cores idle."""
    if rank.local_world_size == 1 or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return torch.get_num_threads()
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    share, spare = divmod(cores, rank.local_world_size)
    return max(1, share + (rank.local_index < spare))


@contextmanager
def joined(rank: Rank, device: torch.device) -> Iterator[None]:
    """Join the process group, and leave it together. Rows and answers are text, so gloo carries them even on GPUs."""
    if not rank.launched:
        yield
        return
    torch.set_num_threads(own_threads(rank))
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    yield
    dist.barrier()
    dist.destroy_process_group()  # Skipped after an error, when it would wait for messages that never come.


def from_everyone(rank: Rank, value: Any) -> list[Any]:
    """Return every process's `value`, by rank."""
    values = [value] * rank.world_size
    if rank.launched:
        dist.all_gather_object(values, value)
    return values


def follow(answerer: Answerer) -> None:
    """Answer the rows that process 0 sends, and send back each answer as it finishes."""

    def chunks() -> Iterator[list[Row]]:
        while rows := _receive(0):
            yield rows
            _send(MORE, 0)

    answerer.answer(chunks(), lambda answer: _send(answer, 0))
    _send(FINISHED, 0)


def lead(rank: Rank, answerer: Answerer, take_chunk: Callable[[], list[Row]], record: Record) -> None:
    """Answer rows on process 0. For each other process, a thread sends it chunks and records its answers."""
    ended: SimpleQueue[None] = SimpleQueue()
    failures: list[Exception] = []

    def serve(peer: int, first_chunk: list[Row]) -> None:
        try:
            _send(first_chunk, peer)
            while (message := _receive(peer)) != FINISHED:
                if message == MORE:
                    _send(take_chunk(), peer)
                else:
                    record(message)
        except Exception as error:
            failures.append(error)
        ended.put(None)

    def record_own(answer: Answer) -> None:
        record(answer)
        if failures:
            raise failures[0]

    # Every process gets a chunk at once. Otherwise the first process to ask could take all of a short file.
    first_chunks = [take_chunk() for _ in range(rank.world_size)]
    for peer in range(1, rank.world_size):
        Thread(target=serve, args=[peer, first_chunks[peer]], daemon=True).start()
    answerer.answer(chain([first_chunks[0]], iter(take_chunk, [])), record_own)
    for _ in range(1, rank.world_size):
        ended.get()
        if failures:
            raise failures[0]


def _send(value: Any, peer: int) -> None:
    with _noticing_loss_of(peer):
        dist.send_object_list([value], peer)


def _receive(peer: int) -> Any:
    box = [None]
    with _noticing_loss_of(peer):
        dist.recv_object_list(box, peer)
    return box[0]


@contextmanager
def _noticing_loss_of(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"Process {peer} no longer answers; run the same command again to go on.") from error
