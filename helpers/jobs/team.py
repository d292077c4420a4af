"""The processes of a job, and the little that they say to each other.

Each has a whole model and shares no gradients, so there is nothing for DistributedDataParallel to do.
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
from helpers.jobs.launcher import Place
from helpers.jobs.rows import Answer, Row
from helpers.loading.devices import pick_device

TIMEOUT = timedelta(days=7)
"""Silence is no sign of trouble, since one reply may take hours. A process that dies closes its connections."""
MORE, FINISHED = "more rows", "finished"
"""What a process can send to process 0, besides an answer."""


def own_device(place: Place, asked: str | None) -> str | None:
    """Give each process a GPU of its own. A lone process is left to `load`, which may spread a model over several."""
    device = pick_device(asked)
    if place.local_world_size == 1 or device.type != "cuda":
        return asked
    if device.index is not None:
        raise UsageError(f"--device {asked} would put every process on one GPU; choose with CUDA_VISIBLE_DEVICES.")
    if place.local_world_size > (gpus := torch.cuda.device_count()):
        raise UsageError(
            f"{place.local_world_size} processes need as many GPUs, and this machine has {gpus}; "
            f"pass --nproc-per-node {gpus}, or --device cpu."
        )
    return f"cuda:{place.local_rank}"


def own_threads(place: Place) -> int:
    """Share the cores out. torchrun would leave each process one thread, by setting OMP_NUM_THREADS to 1."""
    if place.local_world_size == 1 or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return torch.get_num_threads()
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, (cores + place.local_world_size - 1 - place.local_rank) // place.local_world_size)


@contextmanager
def joined(place: Place, device: torch.device) -> Iterator[None]:
    """Meet the other processes, and leave together. Rows and answers are text, so they go by gloo even among GPUs."""
    if not place.launched:
        yield
        return
    torch.set_num_threads(own_threads(place))
    uses_nccl = device.type == "cuda" and dist.is_nccl_available()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    dist.init_process_group("cpu:gloo,cuda:nccl" if uses_nccl else "gloo", timeout=TIMEOUT)
    yield
    torch.cuda.empty_cache()  # NCCL starts at the barrier, and can't use the memory that torch has kept.
    dist.barrier(device_ids=[torch.cuda.current_device()] if uses_nccl else None)
    dist.destroy_process_group()  # Not after an error: it would wait for messages that will never come.


def from_everyone(place: Place, value: Any) -> list[Any]:
    """Return every process's `value`, by rank."""
    values = [value] * place.world_size
    if place.launched:
        dist.all_gather_object(values, value)
    return values


def follow(answerer: Answerer) -> None:
    """Answer the rows that process 0 sends, and send back each answer as it finishes."""

    def hands() -> Iterator[list[Row]]:
        while rows := _receive(0):
            yield rows
            _send(MORE, 0)

    answerer.answer(hands(), lambda answer: _send(answer, 0))
    _send(FINISHED, 0)


def lead(place: Place, answerer: Answerer, deal: Callable[[], list[Row]], record: Record) -> None:
    """Answer rows as any process does, while a thread for each of the others deals to it and records for it."""
    ended: SimpleQueue[None] = SimpleQueue()
    failures: list[Exception] = []

    def serve(rank: int, first_hand: list[Row]) -> None:
        try:
            _send(first_hand, rank)
            while (message := _receive(rank)) != FINISHED:
                if message == MORE:
                    _send(deal(), rank)
                else:
                    record(message)
        except Exception as error:
            failures.append(error)
        ended.put(None)

    def record_own(answer: Answer) -> None:
        record(answer)
        if failures:
            raise failures[0]

    first_hands = [deal() for _ in range(place.world_size)]  # Or the quickest to ask might take all of a short file.
    for rank in range(1, place.world_size):
        Thread(target=serve, args=[rank, first_hands[rank]], daemon=True).start()
    answerer.answer(chain([first_hands[0]], iter(deal, [])), record_own)
    for _ in range(1, place.world_size):
        ended.get()
        if failures:
            raise failures[0]


def _send(value: Any, rank: int) -> None:
    with _noticing_loss_of(rank):
        dist.send_object_list([value], rank)


def _receive(rank: int) -> Any:
    box = [None]
    with _noticing_loss_of(rank):
        dist.recv_object_list(box, rank)
    return box[0]


@contextmanager
def _noticing_loss_of(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"Process {rank} no longer answers; run the same command again to go on.") from error
