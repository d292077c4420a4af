"""Lesson 09's pictures, and the measurements that they are drawn against."""

from collections.abc import Callable
from typing import Any

import torch
from IPython.display import Code
from matplotlib.ticker import LogLocator

from helpers.backends.fast.ops.build import SOURCES
from helpers.bench.machine import bandwidth
from helpers.bench.timing import seconds
from helpers.course.widgets import plots
from helpers.course.widgets.page import Markup, bar, join, table

CODE_COLUMNS = 64


def measure_machine() -> tuple[float, float]:
    """The CPU's best bytes a second in summing a large tensor, and operations a second in a large matrix product."""
    square = torch.ones(1024, 1024)
    flops = 2 * 1024**3 / min(seconds(lambda: square @ square) for _ in range(7))
    return max(bandwidth(torch.device("cpu"), megabytes=512)) * 1e9, flops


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
        ax = plots.axes("tokens for each GB read", "speed (tokens a second)", height=4.2)
        places = [tokens / size * 1e9 for _, size, tokens in self.points.values()]
        span = [min(places) / 2 * (4 * max(places) / min(places)) ** (step / 100) for step in range(101)]
        ax.loglog(span, [self.limit(1e9 / place, 1) for place in span], color="black", label="the limit")
        for index, (label, (speed, _, _)) in enumerate(self.points.items()):
            ax.plot(places[index], speed, "os^DvP*X"[index % 8], label=label, alpha=0.8)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        ax.legend(fontsize=8, loc="lower right")  # In a frame, or its markers would look like measurements.
        return plots.image(ax, "Measured speeds under a limit that rises and then levels off")

    def table(self) -> Markup:
        rows = []
        for label, (speed, size, tokens) in self.points.items():
            share = speed / self.limit(size, tokens)
            rows.append((label, f"{size / 1e6:,.0f}", f"{speed:,.1f}", bar(share, f"{share:.0%}")))
        return table(rows, ["", "MB a step", "tokens a second", "share of its limit"])
