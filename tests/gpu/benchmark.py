"""The benchmark's `gpu` section, with a test for each measurement. Only the runner collects this file."""

from dataclasses import asdict

import pytest
import torch

from helpers.bench.gpu.contenders import ON_TORCH_OPS, TRITON_OPS
from helpers.bench.gpu.section import GROUPS
from helpers.bench.gpu.workload import Workload
from helpers.bench.random_models import Sizes

REHEARSAL_SIZES = Sizes(256, 128, 256, 1, 4, 2)


def workload_on(device):
    """A rehearsal takes float16, as a T4 does, because Triton's interpreter can't multiply bfloat16."""
    if device.type == "cuda":
        return Workload.fitting(device)
    return Workload("a tiny model", REHEARSAL_SIZES, device, torch.float16, context=3, many_rows=2, steps=1, repeats=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "measurement",
    [pytest.param(each, id=f"{group}: {name}") for group in GROUPS for name, each in GROUPS[group].items()],
)
def test_measure(measurement, device, record_property):
    fell_back = set()
    for figure in measurement(workload_on(device)):
        record_property("figure", asdict(figure))
        if figure.ops not in (None, TRITON_OPS) and figure.contender != ON_TORCH_OPS:
            fell_back.add(figure.ops)
    assert not fell_back, "The decoder took a slower path. Its warning says why."
