"""Running the sections, and comparing each figure with its peers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from helpers.bench import batching, caching, contenders, decoding, drafting, families, latency, machine, memory
from helpers.bench.gpu import aims
from helpers.bench.gpu import section as gpu_section
from helpers.bench.gpu.workload import MAX_REPEATS, Workload
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, progress, time_on
from helpers.errors import UsageError

SECTIONS = ("decode", "batch", "cache", "queue", "draft", "families", "memory", "latency", "gpu")
SECONDS = {"s": 1, "µs": 1e-6}
"""The units of time."""


def run(subject: Subject, sections: Sequence[str], names: Sequence[str], draft_model: str | None) -> dict[str, Any]:
    """Measure, and return what `--json` prints."""
    require_known("--only", sections, SECTIONS)
    require_known("--contender", names, contenders.EVERY)
    measures: dict[str, Callable[[], Iterable[Figure]]] = {
        "decode": lambda: decoding.measure(subject, names or contenders.DEFAULT),
        "batch": lambda: batching.measure_batch(subject),
        "cache": lambda: caching.measure(subject),
        "queue": lambda: batching.measure_queue(subject),
        "draft": lambda: drafting.measure(subject, draft_model),
        "families": lambda: families.measure(subject),
        "memory": lambda: memory.measure(subject),
        "latency": lambda: latency.measure(subject),
    }
    time_on(subject.device)
    bandwidth = Figure("memory", "read", "GB/s", machine.bandwidth(subject.device, subject.scaled(1024)))
    report: dict[str, Any] = {"model": subject.model, "machine": machine.describe(subject.device), "sections": {}}
    report["sections"]["machine"] = compare([bandwidth], bandwidth.median)
    for section in sections or SECTIONS:
        progress(f"== {section}")
        try:
            if section == "gpu":
                workload = replace(Workload.fitting(subject.device), repeats=min(subject.repeats, MAX_REPEATS))
                add_gpu_section(report, list(gpu_section.measure(workload)), workload)
            else:
                report["sections"][section] = compare(list(measures[section]()), bandwidth.median)
        except UsageError as error:
            if sections or section == SECTIONS[0]:  # If the first section fails, the model itself can't be loaded.
                raise
            progress(f"left out: {error}")
    return report


def add_gpu_section(report: dict[str, Any], figures: list[Figure], workload: Workload) -> None:
    """This section has its own model and its own readings of the bandwidth, and some of its figures have aims."""
    bandwidth = max((figure.median for figure in figures if figure.unit == "GB/s"), default=None)
    rows = report["sections"]["gpu"] = compare(figures, bandwidth)
    report["gpu"] = {"model": workload.describe(), "aims": aims.judge(rows, workload, report["machine"]["device"])}


def require_known(flag: str, asked: Sequence[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            raise UsageError(f"{flag} has no {name!r}; choose from: {', '.join(known)}.")


def compare(figures: list[Figure], bandwidth: float | None) -> list[dict[str, Any]]:
    """Group figures by quantity, and give each its ratios to its peers. For a time, a ratio above 1 means sooner."""
    medians = {(figure.contender, figure.quantity): figure.median for figure in figures}
    order = list(dict.fromkeys(figure.quantity for figure in figures))
    rows = []
    for figure in sorted(figures, key=lambda figure: (figure.unit != "tok/s", order.index(figure.quantity))):
        peers = [figure.peer, contenders.PEERS.get(figure.contender)] if figure.peer else []
        row: dict[str, Any] = asdict(figure) | {"ratios": {}}
        del row["peer"]
        for peer in peers:
            if peer and peer != figure.contender and (theirs := medians.get((peer, figure.quantity))):
                row["ratios"][peer] = theirs / figure.median if figure.unit in SECONDS else figure.median / theirs
        least_bytes = figure.least_bytes
        if figure.quantity == decoding.DECODE:
            least_bytes = medians[figure.contender, decoding.WEIGHTS] * 1e6
        if least_bytes and bandwidth:
            per_second = 1 / (figure.median * SECONDS[figure.unit]) if figure.unit in SECONDS else figure.median
            row["share_of_limit"] = per_second * least_bytes / 1e9 / bandwidth
        rows.append(row)
    return rows
