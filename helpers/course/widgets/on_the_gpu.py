"""Lesson 15's pictures."""

from collections.abc import Callable, Mapping, Sequence

import ipywidgets

from helpers.course.on_the_gpu.tiles import tile_for
from helpers.course.on_the_gpu.traces import BANDWIDTH, LAUNCH, START_UP, Event, queued
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, card, chip, heading, join, legend, paragraph, table

MODEL = (
    f"A model of a GPU, and not a measurement. It assumes {BANDWIDTH / 1000:,.0f} GB a second, {LAUNCH:.0f} µs for "
    f"each launch, and {START_UP:.0f} µs for each kernel to start. The operations and bytes are the real step's."
)
KERNELS, ROWS = 6, 3  # In the two explorers.


def timeline(events: Sequence[Event], microseconds: float, start: float = 0.0) -> Markup:
    """Some microseconds of a trace, counted from its first event, with a lane for the CPU and a lane for the GPU."""
    origin = min(event["ts"] for event in events)
    ax = plots.axes("time since the step began (µs)", "", height=1.7)
    for lane, (is_kernel, fill, edge) in enumerate([(True, "#fde9c4", "#d97706"), (False, "#dbeafe", "#3b82f6")]):
        spans = [(event["ts"] - origin, event["dur"]) for event in events if (event["cat"] == "kernel") == is_kernel]
        shown = [(begin, length) for begin, length in spans if start - length < begin < start + microseconds]
        ax.broken_barh(shown, (lane - 0.35, 0.7), facecolors=fill, edgecolors=edge)
    ax.set(xlim=(start, start + microseconds), ylim=(-0.6, 1.6), yticks=[0, 1])
    ax.set_yticklabels(["GPU runs", "CPU launches"])
    return plots.image(ax, "A timeline of the CPU's launches, above the kernels that the GPU runs")


def queue_explorer(finish_time: Callable[[list[float], float], float]) -> ipywidgets.VBox:
    """Six equal kernels, launched one by one or as a graph."""

    def render(launch: int, work: int, as_graph: bool) -> Markup:
        kernels = [float(work)] * KERNELS
        end = finish_time([sum(kernels)] if as_graph else kernels, float(launch))
        return join(
            timeline(queued(["kernel"] * KERNELS, kernels, launch, as_graph), microseconds=150),
            paragraph(
                f"The last kernel ends at {end:.0f} µs. The GPU is busy for {sum(kernels) / end:.0%} of the time."
            ),
        )

    return explorer(
        render,
        launch=ipywidgets.IntSlider(10, min=1, max=20, description="launch (µs)"),
        work=ipywidgets.IntSlider(4, min=1, max=20, description="each kernel (µs)"),
        as_graph=ipywidgets.Checkbox(False, description="one launch for all", indent=False),
    )


def tile_explorer() -> ipywidgets.VBox:
    """The offsets that one program touches, in a tensor of three rows."""

    def render(program: int, width: int, masked: bool) -> Markup:
        columns = range(tile_for(width))
        offsets = [program * width + column for column in columns]
        styles = {offset: "orange" if column < width else "red" for column, offset in enumerate(offsets)}
        touched = {offset: style for offset, style in styles.items() if style == "orange" or not masked}

        def cells(start: int) -> Markup:
            return join(*(chip(f"{at:02}", touched.get(at, "plain")) for at in range(start, start + width)))

        lines = [("columns", *columns), ("offsets", *offsets)]
        lines += [("mask", *("T" if column < width else "F" for column in columns))] if masked else []
        rows = [card(f"row {row}", cells(row * width)) for row in range(ROWS)]
        return join(
            heading(f"Program {program}, with a tile of {len(columns)}"),
            table(lines),
            heading("Memory, with the offset of each number"),
            paragraph(*rows, card("another tensor", cells(ROWS * width))),
            legend(orange="its own row", red="touched by mistake"),
        )

    return explorer(
        render,
        program=ipywidgets.IntSlider(1, min=0, max=ROWS - 1, description="program"),
        width=ipywidgets.IntSlider(5, min=3, max=8, description="width"),
        masked=ipywidgets.Checkbox(True, description="use the mask", indent=False),
    )


def speeds(steps: Mapping[str, tuple[int, int, float]], limit: float) -> Markup:
    """For each way of running a step on the imaginary GPU: its kernels, its bytes and its microseconds."""
    rows = [
        (name, f"{kernels:,}", f"{nbytes / 1e6:.0f}", bar(1e6 / time / limit, f"{1e6 / time:,.0f}", "orange"))
        for name, (kernels, nbytes, time) in steps.items()
    ]
    rows.append(("the limit of lesson 09", "", "", bar(1, f"{limit:,.0f}", "faint")))
    return join(table(rows, ["step", "kernels", "MB", "tokens a second"]), paragraph(MODEL))
