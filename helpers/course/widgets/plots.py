"""Plots with labelled axes and alt text, on a white ground that suits either theme."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from helpers.course.widgets.page import Markup


def axes(xlabel: str, ylabel: str, height: float = 3.2) -> Any:
    """Start a plot. Give each label its unit."""
    ax = Figure(figsize=(7, height), layout="constrained").subplots()
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def log_axes(xlabel: str, ylabel: str, height: float = 3.2, ticks: Sequence[int] = (1,)) -> Any:
    """Start a plot with two logarithmic axes, which are numbered at these multiples of each power of ten."""
    ax = axes(xlabel, ylabel, height)
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set(major_locator=LogLocator(subs=ticks), major_formatter="{x:,.10g}", minor_formatter="")
    return ax


def image(ax: Any, alt: str, width: int = 680) -> Markup:
    """Finish a plot. A cell can end on the result, and an explorer can render it."""
    png = io.BytesIO()
    ax.figure.savefig(png, format="png", dpi=130, facecolor="white")
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return Markup(f'<img src="{source}" alt="{escape(alt)}" style="width:{width}px;max-width:100%">')


def lines(x: Sequence[float], series: Mapping[str, Sequence[float]], xlabel: str, ylabel: str, alt: str) -> Markup:
    """Plot each series against `x`, from zero, with a marker of its own."""
    ax = axes(xlabel, ylabel)
    for (label, y), marker in zip(series.items(), cycle("os^Dv")):
        ax.plot(x, y, marker=marker, markersize=4, label=label)
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return image(ax, alt)


def bars(values: Mapping[str, float], xlabel: str, alt: str) -> Markup:
    """One labelled bar for each value, top to bottom."""
    ax = axes(xlabel, "", height=0.9 + 0.4 * len(values))
    ax.bar_label(
        ax.barh(list(values), list(values.values())), fmt=lambda v: f"{v:,.0f}" if v >= 100 else f"{v:.3g}", padding=3
    )
    ax.margins(x=0.12)
    ax.invert_yaxis()
    return image(ax, alt)
