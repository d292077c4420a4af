"""Lesson 11's references, against torch's sampler, the standard library and real processes."""

import json
import os
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from helpers.course.checks.many_processes import cases, reference


@given(st.integers(1, 30), st.integers(1, 8))
def test_shards_are_the_samplers_without_its_padding_and_gather_undoes_them(count, world_size):
    rows = list(range(count))
    shards = [reference.shard(rows, rank, world_size) for rank in range(world_size)]
    for rank, shard in enumerate(shards):
        padded = list(DistributedSampler(rows, world_size, rank, shuffle=False))
        assert shard == padded[: len(shard)] and len(padded) - len(shard) <= 1
    assert reference.gather(shards) == rows


@given(st.lists(st.lists(st.integers(0, 1), max_size=2)))
def test_copies_are_what_list_count_finds(prompts):
    assert reference.count_copies(prompts) == [prompts[:row].count(prompt) for row, prompt in enumerate(prompts)]


@given(st.permutations(range(8)))
def test_in_order_sorts(rows):
    assert list(reference.in_order((row, str(row)) for row in rows)) == [str(row) for row in sorted(rows)]


def test_a_log_may_be_cut_anywhere():
    order = [2, 0, 3]
    log = "".join(json.dumps({"row": row, "text": "a\nb"}) + "\n" for row in order)
    for length in range(len(log) + 1):
        done = order[: log[:length].count("\n")]
        assert reference.rows_left(5, [log[:length]]) == sorted({*range(5)} - {*done})


def test_the_checks_other_process_changes_the_hashes_that_a_real_one_does():
    values = [(1, (2, 3)), "text", (1, b"bytes")]
    command = [sys.executable, "-S", "-c", f"print(*map(hash, {values}))"]
    runs = [subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": salt}).split() for salt in "12"]
    stable = [first == second for first, second in zip(*runs, strict=True)]
    assert [cases._hash_elsewhere(value) == hash(value) for value in values] == stable
