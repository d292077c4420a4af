"""Lesson 15's graphs and traces: on the CPU's stand-in and, where there is one, on a GPU."""

from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import torch

from helpers.course.checks.on_the_gpu import reference
from helpers.course.on_the_gpu.graphs import Graph, _capture
from helpers.course.on_the_gpu.step import SLOTS_PER_TEXT, DecodeStep
from helpers.course.on_the_gpu.traces import profiled_trace
from helpers.course.tiny import tiny_model

TEXTS = [[3, 9, 4, 1, 7], [8, 2, 6], [5, 5]]
on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
def test_replays_in_buckets_give_transformers_logits(where):
    model = deepcopy(tiny_model()).to(where)
    step, graphs = DecodeStep(model), {}
    for size in (1, 4):
        slots = torch.full([size], step.spare_slot, device=where)
        graphs[size] = Graph(step, {"token_ids": torch.zeros_like(slots), "slots": slots})
    expected = [model(torch.tensor([text], device=where)).logits[0] for text in TEXTS]

    for position in range(5):
        running = [index for index, text in enumerate(TEXTS) if position < len(text)]
        token_ids = torch.tensor([TEXTS[index][position] for index in running])
        slots = torch.tensor(running) * SLOTS_PER_TEXT + position
        logits = reference.run_in_bucket(graphs, token_ids, slots, step.spare_slot)
        right = torch.stack([expected[index][position] for index in running])
        torch.testing.assert_close(logits, right, atol=1e-3, rtol=1e-3)


@on_each_device
def test_a_replay_sees_only_the_captured_addresses(where):
    factor, numbers = [2], torch.tensor([1.0, 2.0], device=where)
    graph = Graph(lambda x: x * factor[0] + 1, {"x": numbers})
    numbers += 10
    factor[0], graph.inputs["x"] = 100, torch.zeros_like(numbers)
    graph.replay()
    assert graph.output.tolist() == [23, 25]


def test_a_capture_begins_outside_inference_mode_as_the_librarys_does():
    """All live graphs share one random state. If inference mode made that state, the library could not update it."""
    with mock.patch("torch.cuda"):
        _, is_in_inference_mode = _capture(torch.is_inference_mode_enabled)
    assert not is_in_inference_mode


@pytest.mark.gpu
def test_a_real_trace_has_a_kernel_for_each_product():
    model = deepcopy(tiny_model()).cuda()
    events = profiled_trace(partial(DecodeStep(model), torch.tensor([5]), torch.tensor([0])))
    products = sum(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    assert sum(event["cat"] == "kernel" for event in events) > products
    assert min(reference.gpu_times(events)) > 0
