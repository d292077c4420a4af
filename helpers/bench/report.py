"""Running the benchmarks, and showing what they found."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from helpers.bench import batching, caching, contenders, decoding, drafting, machine
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, progress, time_on
from helpers.errors import UsageError

SECTIONS = ("decode", "batch", "cache", "queue", "draft")


def run(subject: Subject, sections: Sequence[str], names: Sequence[str], draft_model: str | None) -> dict[str, Any]:
    """Measure, and return what `--json` prints."""
    for flag, asked, known in (("--only", sections, SECTIONS), ("--contender", names, contenders.EVERY)):
        if unknown := set(asked) - set(known):
            raise UsageError(f"{flag} has no {unknown.pop()!r}; choose from: {', '.join(known)}.")
    measures: dict[str, Callable[[], Iterable[Figure]]] = {
        "decode": lambda: decoding.measure(subject, names or contenders.DEFAULT),
        "batch": lambda: batching.measure_batch(subject),
        "cache": lambda: caching.measure(subject),
        "queue": lambda: batching.measure_queue(subject),
        "draft": lambda: drafting.measure(subject, draft_model),
    }
    time_on(subject.device)
    bandwidth = Figure("memory", "read", "GB/s", machine.bandwidth(subject.device, subject.size(1024)))
    report: dict[str, Any] = {"model": subject.model, "machine": machine.describe(subject.device), "sections": {}}
    report["sections"]["machine"] = compare([bandwidth], bandwidth.median)
    for section in sections or SECTIONS:
        progress(f"== {section}")
        try:
            report["sections"][section] = compare(list(measures[section]()), bandwidth.median)
        except UsageError as error:
            if sections or len(report["sections"]) == 1:
                raise
            progress(f"left out: {error}")
    return report


def compare(figures: list[Figure], bandwidth: float) -> list[dict[str, Any]]:
    """Group figures by quantity, and give each its ratios to its peers. For a time, above 1 means sooner."""
    medians = {(figure.contender, figure.quantity): figure.median for figure in figures}
    order = list(dict.fromkeys(figure.quantity for figure in figures))
    rows = []
    for figure in sorted(figures, key=lambda figure: (figure.unit != "tok/s", order.index(figure.quantity))):
        peers = [figure.peer, contenders.PEERS.get(figure.contender)] if figure.peer else []
        row: dict[str, Any] = asdict(figure) | {"ratios": {}}
        del row["peer"]
        for peer in peers:
            if peer and peer != figure.contender and (theirs := medians.get((peer, figure.quantity))):
                row["ratios"][peer] = theirs / figure.median if figure.unit == "s" else figure.median / theirs
        if figure.quantity == decoding.DECODE:
            row["share_of_limit"] = figure.median * medians[figure.contender, decoding.WEIGHTS] / 1e3 / bandwidth
        rows.append(row)
    return rows


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.print(", ".join([report["model"], *(f"{key} {value}" for key, value in report["machine"].items())]))
    for section, rows in report["sections"].items():
        table = Table("", "median", "range", "compared", title=section, title_justify="left")
        for quantity, group in groupby(rows, key=lambda row: row["quantity"]):
            table.add_section()
            table.add_row(quantity, style="bold")
            for row in group:
                low, high = min(row["samples"]), max(row["samples"])
                notes = [f"{ratio:.2f}x {peer}" for peer, ratio in row["ratios"].items()]
                notes += [f"{row['share_of_limit']:.0%} of the limit"] if "share_of_limit" in row else []
                spread = f"{_number(low)} to {_number(high)}" if low < high else ""
                table.add_row(
                    f"  {row['contender']}", f"{_number(row['median'])} {row['unit']}", spread, "\n".join(notes)
                )
        console.print(table)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot(report: dict[str, Any], path: Path) -> None:
    """Each contender's decode speed, inside the limit that the bytes of its weights set."""
    from matplotlib.figure import Figure as Canvas

    rows = [row for row in report["sections"]["decode"] if row["quantity"] == decoding.DECODE]
    names, medians = [row["contender"] for row in rows], [row["median"] for row in rows]
    limits = [row["median"] / row["share_of_limit"] for row in rows]
    spread = [
        [row["median"] - min(row["samples"]) for row in rows],
        [max(row["samples"]) - row["median"] for row in rows],
    ]
    canvas = Canvas(figsize=(7.5, 1.4 + 0.35 * len(rows)), layout="constrained")
    ax = canvas.subplots()
    ax.barh(names, medians, xerr=spread, label="measured: median and range")
    ax.barh(names, limits, fill=False, linestyle="--", edgecolor="grey", label="bandwidth / bytes of weights")
    ax.set(xlabel="decode speed at batch 1 (tokens a second)", title=report["model"])
    ax.invert_yaxis()
    ax.legend(frameon=False, loc="upper right")
    canvas.savefig(path, dpi=130)
