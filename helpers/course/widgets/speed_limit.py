"""Lesson 09's pictures, and the measurements that they are drawn against."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from IPython.display import Code

from helpers.backends.fast.ops.build import SOURCES
from helpers.course.measuring import peak_rates
from helpers.course.widgets import plots
from helpers.course.widgets.page import Markup, bar, join, table

CODE_COLUMNS = 64
MARKERS = "os^DvP*X"
COLUMNS = ["", "MB a step", "tokens a second", "share of its limit"]


def measure_machine() -> tuple[float, float]:
    """The CPU's best bytes a second in summing a large tensor, and operations a second in a large matrix product."""
    return peak_rates(torch.device("cpu"), torch.float32, megabytes=512, side=1024)


def fast_bytes(lm: Any) -> int:
    """The bytes of weights that a step of the fast decoder reads."""
    return lm.backend.bytes_read()


def native_core() -> Code:
    source = (SOURCES / "product.h").read_text(encoding="utf-8")
    core = source.partition("// core: begin\n")[2].partition("// core: end")[0]
    return Code("\n".join(map(_folded, core.splitlines())), language="cpp")


def _folded(line: str) -> str:
    """Break a long line of C++ after a comma, so that a narrow window doesn't break the line in a worse place."""
    if len(line) <= CODE_COLUMNS:
        return line
    cut = line.rindex(", ", 0, CODE_COLUMNS) + 1
    indent = len(line) - len(line.lstrip()) + 4
    return f"{line[:cut]}\n{' ' * indent}{line[cut:].lstrip()}"


class Roofline:
    """Measured speeds under the limit, which is `limit(step_bytes, tokens)` tokens a second."""

    def __init__(self, limit: Callable[[float, int], float]) -> None:
        self.limit = limit
        self.points: dict[str, tuple[float, float, int]] = {}

    def add(self, label: str, speed: float, step_bytes: float, tokens: int = 1) -> None:
        self.points[label] = speed, step_bytes, tokens

    def __repr__(self) -> str:
        return "<a picture>"

    def _repr_html_(self) -> str:
        return str(join(self.plot(), self.table()))

    def plot(self) -> Markup:
        ax = _axes()
        self._draw_roof(ax, list(map(self._place, self.points)), color="black", label="the limit")
        for label, marker in zip(self.points, cycle(MARKERS)):
            self._draw_point(ax, label, marker, label=label)
        ax.legend(fontsize=8, loc="lower right")  # In a frame, or its markers would look like measurements.
        return plots.image(ax, "Measured speeds under a limit that rises and then levels off")

    def table(self) -> Markup:
        return table([(label, *self._cells(label)) for label in self.points], COLUMNS)

    def _place(self, name: str) -> float:
        _, step_bytes, tokens = self.points[name]
        return tokens / step_bytes * 1e9

    def _draw_roof(self, ax: Any, places: list[float], **style: Any) -> None:
        span = [min(places) / 2 * (4 * max(places) / min(places)) ** (step / 100) for step in range(101)]
        ax.plot(span, [self.limit(1e9 / place, 1) for place in span], **style)

    def _draw_point(self, ax: Any, name: str, marker: str, **style: Any) -> None:
        ax.plot(self._place(name), self.points[name][0], marker, alpha=0.8, **style)

    def _cells(self, name: str) -> tuple[str, str, Markup]:
        speed, step_bytes, tokens = self.points[name]
        share = speed / self.limit(step_bytes, tokens)
        percentage = f"{share:.1%}" if share < 0.01 else f"{share:.0%}"
        return f"{step_bytes / 1e6:,.0f}", f"{speed:,.1f}", bar(share, percentage)


def both_rooflines(cpu: Roofline, gpu: Roofline) -> Markup:
    """Both roofs on one plot, with the GPU's points, and the CPU's points that have the same labels."""
    ax, rows = _axes(ticks=(1,)), []
    places = list(map(gpu._place, gpu.points))
    for device, roofline, color, line in [("GPU", gpu, "tab:orange", "-"), ("CPU", cpu, "tab:blue", "--")]:
        roofline._draw_roof(ax, places, color=color, linestyle=line, label=f"{device}: the limit")
        for name, marker in zip(gpu.points, cycle(MARKERS)):
            if name in roofline.points:
                label = f"{device}: {name.removeprefix('supplied: ')}"
                roofline._draw_point(ax, name, marker, color=color, label=label)
                rows.append((label, *roofline._cells(name)))
    ax.figure.legend(fontsize=8, loc="outside upper center", ncols=2)
    return join(plots.image(ax, "The GPU's limit and the CPU's, each with its measured speeds"), table(rows, COLUMNS))


def _axes(ticks: tuple[int, ...] = (1, 2, 5)) -> Any:
    return plots.log_axes("tokens for each GB read", "speed (tokens a second)", height=4.2, ticks=ticks)
