"""Lesson 15's references and demo code, against torch's profiler, transformers, networkx and real storage."""

import random
from collections import Counter
from functools import partial

import networkx
import pytest
import torch
from torch.nn import functional as F

from helpers.course.checks.on_the_gpu import reference
from helpers.course.on_the_gpu import traces
from helpers.course.on_the_gpu.operations import Operation, kernel_bytes, needed_after, operations_of
from helpers.course.on_the_gpu.step import DecodeStep, add_rms_norm, shrunken
from helpers.course.on_the_gpu.tiles import launch_norm
from helpers.course.tiny import tiny_model

ONE_TOKEN = {"token_ids": torch.tensor([5]), "slots": torch.tensor([0])}


def test_gpu_times_agrees_with_the_profilers_own_totals(monkeypatch):
    """A CPU has no kernel events, so the products play them."""
    profiler, step = torch.profiler.profile(), DecodeStep(tiny_model())
    monkeypatch.setattr(traces, "profile", lambda: profiler)
    events = traces.profiled_trace(partial(step, **ONE_TOKEN))
    busy, idle = reference.gpu_times([e | {"cat": "kernel"} if e["name"] == "aten::mm" else e for e in events])

    ranges = [event.time_range for event in profiler.events()]
    (products,) = [row for row in profiler.key_averages() if row.key == "aten::mm"]
    assert busy == pytest.approx(products.cpu_time_total, abs=1)
    assert busy + idle == pytest.approx(max(span.end for span in ranges) - min(span.start for span in ranges), abs=1)


def test_the_counted_operations_are_among_those_that_the_profiler_sees():
    step = partial(DecodeStep(tiny_model()), **ONE_TOKEN)
    counted = Counter(f"aten::{operation.name}" for operation in operations_of(step)[0])
    seen = Counter(event["name"] for event in traces.profiled_trace(step))
    assert counted <= seen and all(counted[name] == seen[name] > 0 for name in ("aten::mm", "aten::bmm", "aten::rsqrt"))
    assert "aten::view" in seen and not counted.keys() & {"aten::view", "aten::t", "aten::_unsafe_view"}


@pytest.mark.parametrize("seed", range(5))
def test_the_queue_ends_with_the_longest_path_through_its_waits(seed):
    rng, waits = random.Random(seed), networkx.DiGraph()
    work = [rng.choice([1, 2, 30]) for _ in range(9)]
    for index, duration in enumerate(work):
        waits.add_edge(("launched", index - 1), ("launched", index), weight=10)
        waits.add_edge(("launched", index), ("ended", index), weight=duration)
        waits.add_edge(("ended", index - 1), ("ended", index), weight=duration)
    end = networkx.dag_longest_path_length(waits)
    assert reference.finish_time(work, 10) == end
    assert reference.gpu_times(traces.queued(["mm"] * 9, work, 10)) == (sum(work), end - sum(work))


def test_the_products_read_each_weight_once_and_a_lookup_reads_one_row():
    model = tiny_model(tie_word_embeddings=False)
    operations, sizes = operations_of(partial(DecodeStep(model), **ONE_TOKEN))
    moved = Counter()
    for operation in operations:
        moved[operation.name] += kernel_bytes([operation], sizes, {operation.output})
    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert moved["mm"] == sum(layer.weight.nbytes + 4 * (layer.in_features + layer.out_features) for layer in linears)
    assert moved["embedding"] == 2 * model.get_input_embeddings().weight[0].nbytes + 8


def test_the_fused_norm_is_torchs_and_moves_the_bytes_that_are_counted_for_it():
    x, residual, weight = torch.randn(3, 1, 6, generator=torch.Generator().manual_seed(0))
    summed, out, numbers_moved = launch_norm(reference.norm_program, x, residual, weight[0], 0.5)
    torch.testing.assert_close((summed, out), (x + residual, F.rms_norm(x + residual, [6], weight[0], 0.5)))
    operations, sizes = operations_of(partial(add_rms_norm, x, residual, weight[0], 0.5))
    needed, _ = needed_after([operations, [Operation("add", [operations[0].output], "later")]])
    assert len(operations) == 7 and kernel_bytes(operations, sizes, needed) == 4 * numbers_moved


def test_the_shrunken_model_runs_the_same_operations_on_fewer_bytes():
    model = tiny_model()
    real, small = (operations_of(partial(DecodeStep(one), **ONE_TOKEN)) for one in (model, shrunken(model)))
    assert [operation.name for operation in real[0]] == [operation.name for operation in small[0]]
    assert sum(small[1].values()) < sum(real[1].values()) / 2
