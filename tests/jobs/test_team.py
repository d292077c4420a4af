"""How rows, GPUs and cores are shared out."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import UsageError
from helpers.jobs import team
from helpers.jobs.launcher import Rank
from helpers.jobs.work_queue import BATCHES_PER_CHUNK, WorkQueue


def on_one_node(rank, processes):
    return Rank(rank, processes, rank, processes, launched=True)


@given(st.integers(0, 2000), st.integers(1, 9), st.integers(1, 40))
def test_every_row_is_taken_once_and_no_chunk_takes_more_than_its_share(count, processes, batch_size):
    chunks = list(iter(WorkQueue(iter(range(count)), count, processes, batch_size).take, []))
    assert [row for chunk in chunks for row in chunk] == list(range(count))
    assert all(len(chunk) <= min(BATCHES_PER_CHUNK * batch_size, -(-count // processes)) for chunk in chunks)


def test_each_process_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [team.own_device(on_one_node(rank, 2), None) for rank in range(2)] == ["cuda:0", "cuda:1"]
    assert team.own_device(Rank(5, 8, 1, 2, launched=True), "cuda") == "cuda:1"
    assert team.own_device(on_one_node(2, 3), "cpu") == "cpu"
    assert team.own_device(Rank(), None) is None
    with pytest.raises(UsageError, match="nproc-per-node 2"):
        team.own_device(on_one_node(0, 3), None)
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES"):
        team.own_device(on_one_node(0, 2), "cuda:1")


def test_on_cuda_a_process_takes_its_gpu_first_and_uses_only_gloo():
    calls = mock.Mock()
    with (
        mock.patch.multiple(torch, cuda=calls.cuda, set_num_threads=mock.DEFAULT),
        mock.patch.object(team, "dist", calls.dist),
        team.joined(on_one_node(1, 2), torch.device("cuda:1")),
    ):
        pass
    expected = [
        mock.call.cuda.set_device(1),
        mock.call.dist.init_process_group("gloo", timeout=team.TIMEOUT),
        mock.call.dist.barrier(),
    ]
    assert [call for call in calls.mock_calls if call in expected] == expected


def test_the_cores_are_shared_out(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(team.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert [team.own_threads(on_one_node(rank, 3)) for rank in range(3)] == [3, 3, 2]
    assert team.own_threads(on_one_node(9, 10)) == 1
