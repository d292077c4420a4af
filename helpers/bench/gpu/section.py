"""The measurements that make up the section. Each builds its own model, so each can run alone."""

import gc
from collections.abc import Callable, Iterator
from functools import partial

import torch

from helpers.bench.gpu import clock, decoding, race
from helpers.bench.gpu.contenders import DENSE, FORMATS, ON_TORCH_OPS
from helpers.bench.gpu.workload import Workload
from helpers.bench.timing import Figure, progress

Measurement = Callable[[Workload], Iterator[Figure]]


def _on_many_rows(function: Callable[[str, int, Workload], Iterator[Figure]], contender: str) -> Measurement:
    return lambda workload: function(contender, workload.many_rows, workload)


GROUPS: dict[str, dict[str, Measurement]] = {
    "decode": {
        "bandwidth": clock.bandwidth,
        **{name: partial(decoding.speed, name, 1) for name in FORMATS},
        "transformers": decoding.baseline_speed,
        "many rows": _on_many_rows(decoding.speed, DENSE),
    },
    "race": {
        **{name: partial(race.products, name) for name in FORMATS},
        "other kernels": race.other_kernels,
    },
    "twins": {
        "one row": partial(decoding.speed, ON_TORCH_OPS, 1),
        "many rows": _on_many_rows(decoding.speed, ON_TORCH_OPS),
    },
    "profile": {
        **{name: partial(decoding.profile, name, 1) for name in FORMATS},
        "many rows": _on_many_rows(decoding.profile, DENSE),
    },
}


def measure(workload: Workload) -> Iterator[Figure]:
    for group, measurements in GROUPS.items():
        for name, measurement in measurements.items():
            progress(f"{group}: {name}")
            yield from measurement(workload)
            gc.collect()
            torch.cuda.empty_cache()
