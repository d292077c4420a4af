"""Lesson 11's pictures."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets
from torch.utils.data import DistributedSampler

from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, chip, join, legend, paragraph, phrase, table


def sampler_explorer() -> ipywidgets.VBox:
    """The rows that DistributedSampler gives to each process, and those that it doubles or loses."""

    def render(count: int, world_size: int, drop_last: bool) -> Markup:
        rows: Any = range(count)
        shards: list[list[int]] = [
            list(DistributedSampler(rows, world_size, rank, shuffle=False, drop_last=drop_last))
            for rank in range(world_size)
        ]
        times = Counter(row for shard in shards for row in shard)
        lines = [
            (f"rank {rank}", paragraph(*(chip(row, "blue" if times[row] == 1 else "orange") for row in shard)))
            for rank, shard in enumerate(shards)
        ]
        if lost := [row for row in rows if not times[row]]:
            lines.append(("nobody", paragraph(*(chip(row, "red") for row in lost))))
        return join(
            legend(blue="answered once", orange="more than once", red="never"),
            table(lines),
            paragraph(f"Rows in: {count}. Answers out: {times.total()}."),
        )

    return explorer(
        render,
        count=ipywidgets.IntSlider(10, min=1, max=24, description="rows"),
        world_size=ipywidgets.IntSlider(4, min=1, max=8, description="processes"),
        drop_last=ipywidgets.Checkbox(False, description="drop_last", indent=False),
    )


def arrivals(rows: Sequence[int], in_order: Callable[[Iterable[tuple[int, str]]], Iterable[str]]) -> Markup:
    """What is in the file and what is waiting, after each row's answer arrives."""
    lines = []
    for count in range(1, len(rows) + 1):
        written = list(in_order((row, str(row)) for row in rows[:count]))
        waiting = [row for row in sorted(rows[:count]) if str(row) not in written]
        lines.append(
            (
                chip(rows[count - 1]),
                join(*(chip(row, "orange") for row in waiting)),
                join(*(chip(row, "blue") for row in written)),
            )
        )
    return table(lines, ["arrives", "waiting", "in the file"])


def side_by_side(prompts: Sequence[str], runs: dict[str, Sequence[str]]) -> Markup:
    """Each row's answer in several runs, marked where it differs from the first run's."""
    lines = [
        (row, prompt, *(phrase(answer, "blue" if answer == answers[0] else "orange") for answer in answers))
        for row, (prompt, *answers) in enumerate(zip(prompts, *runs.values(), strict=True))
    ]
    return join(legend(blue="as in the first run", orange="different"), table(lines, ["row", "prompt", *runs]))
