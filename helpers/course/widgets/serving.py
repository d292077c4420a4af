"""Lesson 19's pictures."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import cycle
from typing import Any

import ipywidgets

from helpers.course.serving.simulation import Stream, open_loop
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, join, paragraph, table

RATES = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
BUDGETS = {"8": 8, "16": 16, "64": 64, "256": 256, "no limit": 10**6}
CACHE_SIZES = (0, 32, 64, 128, 256)


def streams(runs: Mapping[str, Mapping[str, Stream]]) -> Markup:
    """A plot for each run, of each stream's tokens against time. A dotted line marks the last stream's arrival."""
    end = max(stream.token_times[-1] for run in runs.values() for stream in run.values())
    pictures = []
    for title, run in runs.items():
        ax = plots.axes("time (seconds)", "tokens received", height=2.7)
        for (name, stream), dashes in zip(run.items(), cycle(["-", "--", "-.", "-"])):
            times = [stream.arrival, *stream.token_times]
            ax.step(times, range(len(times)), where="post", linestyle=dashes, label=name)
        last = list(run)[-1]
        ax.axvline(run[last].arrival, color="grey", linestyle=":", label=f"{last} arrives")
        ax.set(xlim=(0, 1.02 * end), title=title)
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        pictures.append(paragraph(plots.image(ax, f"The tokens that each user has received, against time. {title}")))
    return join(*pictures)


def latency_table(runs: Mapping[str, Mapping[str, Stream]], latencies: Any) -> Markup:
    """The three latencies of each stream of each run."""
    rows = []
    for title, run in runs.items():
        for index, (name, stream) in enumerate(run.items()):
            seconds = latencies(stream.arrival, stream.token_times)
            rows.append(["" if index else title, name, *(f"{1000 * each:,.0f}" for each in seconds)])
    return table(rows, ["", "user", "TTFT (ms)", "TPOT (ms)", "longest gap (ms)"])


def waits(runs: Mapping[str, Sequence[Stream]], latencies: Any) -> Markup:
    """Each request's time to first token, in order of arrival."""
    series = {name: [latencies(each.arrival, each.token_times)[0] for each in run] for name, run in runs.items()}
    numbers = range(1, 1 + len(next(iter(runs.values()))))
    alt = "Each request's time to first token, in order of arrival"
    return plots.lines(numbers, series, "request, in order of arrival", "time to first token (seconds)", alt)


def load_explorer(parts: Any) -> ipywidgets.VBox:
    """Latency against arrival rate, on the simulated clock."""

    @cache
    def render(budget: int, blocks: int) -> Markup:
        series: dict[str, list[float]] = {"TTFT, p50": [], "TTFT, p95": [], "longest gap, p95": []}
        for rate in RATES:
            run = open_loop(parts, rate, token_budget=budget, cache_blocks=blocks)
            ttfts, _, gaps = zip(*(parts.latencies(each.arrival, each.token_times) for each in run), strict=True)
            for line, (values, p) in zip(series.values(), [(ttfts, 50), (ttfts, 95), (gaps, 95)], strict=True):
                line.append(parts.percentile(list(values), p))

        ax = plots.axes("arrival rate (requests a second)", "simulated seconds (log scale)")
        for (name, line), marker in zip(series.items(), "os^", strict=True):
            ax.plot(RATES, line, marker=marker, markersize=4, label=name)
        ax.set(yscale="log", ylim=(0.01, 300))  # The same for every setting, so that the lines can be compared.
        ax.yaxis.set(major_formatter="{x:g}")
        ax.minorticks_off()
        ax.grid(axis="y", alpha=0.3)
        ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
        rows = [[f"{name} (s)", *(f"{seconds:.2f}" for seconds in line)] for name, line in series.items()]
        numbers = table(rows, ["arrival rate", *(f"{rate:g}" for rate in RATES)])
        return join(plots.image(ax, "Time to first token and longest gap, against the arrival rate"), numbers)

    return explorer(
        render,
        budget=ipywidgets.Dropdown(
            options=list(BUDGETS.items()), value=BUDGETS["no limit"], description="token budget"
        ),
        blocks=ipywidgets.Dropdown(options=CACHE_SIZES, description="blocks in the prefix cache"),
    )
