"""Taking pairs of samples from two checkouts, and saying what the pairs prove."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb
from pathlib import Path
from typing import Any

from helpers.bench import machine
from helpers.bench.contenders import DEFAULT, OURS
from helpers.bench.paired.checkout import Checkout, started
from helpers.bench.paired.workloads import Sample, Workload, Workloads
from helpers.bench.report import require_known
from helpers.bench.subject import Subject
from helpers.bench.timing import progress
from helpers.errors import UsageError

THIS_CHECKOUT = Path(__file__).resolve().parents[3]
DEFAULT_SECTIONS = ("decode", "batch", "cache", "queue", "draft")
SECTIONS = (*DEFAULT_SECTIONS, "startup")
LOWEST_RATIO = 0.95
KEPT, SLOWER, UNSURE = "not 5% slower", "SLOWER", "unsure"
SECONDS_PER_REPEAT = 170
"""Unsure rows get more pairs only until the timing as a whole has taken this long."""


@dataclass
class Row:
    section: str
    workload: Workload
    ours: list[Sample] = field(default_factory=list)
    theirs: list[Sample] = field(default_factory=list)

    def take_two_pairs(self, ours: Checkout, theirs: Checkout) -> None:
        """Run A, B, B, A, which cancels a steady drift. The checkouts take turns to be A."""
        progress(f"{self.workload.contender}, {self.workload.quantity} ({len(self.ours)} pairs so far)")
        sides = [(ours, self.ours), (theirs, self.theirs)]
        if len(self.ours) % 4:
            sides.reverse()
        for checkout, samples in [*sides, *reversed(sides)]:
            samples.append(self.workload.run(checkout))

    def summary(self) -> dict[str, Any]:
        """A ratio is our speed divided by theirs, so a ratio above 1 means that this checkout is faster."""
        pairs = list(zip(self.ours, self.theirs, strict=True))
        ratios = [theirs.seconds / ours.seconds for ours, theirs in pairs]
        interval = median_interval(ratios)
        return {
            "section": self.section,
            "contender": self.workload.contender,
            "quantity": self.workload.quantity,
            "ratio": statistics.median(ratios),
            "interval": interval,
            "verdict": verdict(interval),
            "same_tokens": all(ours.replies == theirs.replies for ours, theirs in pairs),
            "seconds": [[ours.seconds, theirs.seconds] for ours, theirs in pairs],
        }


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the sign test's 95% confidence interval for the median, or None for fewer than six values.

    Each value falls below the true median with probability 1/2, however the noise is distributed.
    """
    ordered = sorted(values)
    interval = None
    tail = 0.0
    for num_dropped in range(len(ordered)):
        tail += comb(len(ordered), num_dropped) / 2 ** len(ordered)
        if tail > 0.025:
            break
        interval = ordered[num_dropped], ordered[-1 - num_dropped]
    return interval


def verdict(interval: tuple[float, float] | None) -> str:
    if interval is None or interval[0] < LOWEST_RATIO <= interval[1]:
        return UNSURE
    return KEPT if interval[0] >= LOWEST_RATIO else SLOWER


def run(
    subject: Subject, other: Path, sections: Sequence[str], names: Sequence[str], draft_model: str | None
) -> dict[str, Any]:
    """Compare this checkout with the checkout `other`, and return what `--json` prints."""
    if not (other / "helpers" / "__init__.py").is_file():
        raise UsageError(f"{other} has no helpers/__init__.py; pass --against the top folder of another checkout.")
    require_known("With --against, --only", sections, SECTIONS)
    require_known("With --against, --contender", names, OURS)
    saved = subject.on_disk()
    workloads = Workloads(saved, names or [name for name in OURS if name in DEFAULT], draft_model)
    rows = [Row(name, workload) for name in sections or DEFAULT_SECTIONS for workload in getattr(workloads, name)()]
    with started(THIS_CHECKOUT, saved) as ours, started(other.resolve(), saved) as theirs:
        left_out = _warm_up(rows, ours, theirs)
        take_pairs(rows, ours, theirs, subject.repeats)
    return {
        "model": subject.model,
        "machine": machine.describe(subject.device),
        "against": str(other),
        "rows": [row.summary() for row in rows],
        "left_out": left_out,
    }


def _warm_up(rows: list[Row], ours: Checkout, theirs: Checkout) -> dict[str, str]:
    """Run every row once, untimed. Remove the rows of a contender that a checkout refuses, and return the reasons."""
    left_out: dict[str, str] = {}
    for row in rows:
        name = row.workload.contender
        if name not in left_out:
            progress(f"{name}, {row.workload.quantity}: warming up")
            try:
                row.workload.run(ours)
                row.workload.run(theirs)
            except UsageError as error:
                left_out[name] = str(error)
    rows[:] = [row for row in rows if row.workload.contender not in left_out]
    if not rows:
        raise UsageError(next(iter(left_out.values())))
    return left_out


def take_pairs(rows: list[Row], ours: Checkout, theirs: Checkout, repeats: int) -> None:
    """Take two pairs of every row for each repeat, and then spend the remaining time on the unsure rows."""
    deadline = time.monotonic() + SECONDS_PER_REPEAT * repeats
    for row in rows * repeats:
        row.take_two_pairs(ours, theirs)
    # Choose the unsure rows only once. Stopping as soon as a row looked decided would make false verdicts likelier.
    summaries = [(row, row.summary()) for row in rows]
    unsure = [row for row, summary in summaries if summary["interval"] and summary["verdict"] == UNSURE]
    for row in unsure * 5 * repeats:
        if time.monotonic() < deadline:
            row.take_two_pairs(ours, theirs)
