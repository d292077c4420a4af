"""Lesson 06's pictures."""

import math
from collections.abc import Mapping
from typing import Any

import ipywidgets
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from helpers.course.nf4 import NF4_LEVELS
from helpers.course.weight_formats import PLAIN_TORCH, TRANSFORMERS, Measurement
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, join, paragraph, table
from helpers.quant.damage import relative_error

LEVELS = {"evenly spaced": torch.arange(-7, 8) / 7, "NF4": NF4_LEVELS}
PLANTED_EVERY = 4096


def _histogram(values: Tensor, levels: Tensor, xlabel: str, log: bool = False) -> Markup:
    ax = plots.axes(xlabel, "weights (count, log scale)" if log else "weights (count)", height=2.8)
    counts, edges = values.flatten().histogram(bins=151, range=(float(levels[0]), float(levels[-1])))
    ax.stairs(counts.numpy(), edges.numpy(), fill=True, label="weights")
    whole_height = ax.get_xaxis_transform()
    ax.vlines(levels.numpy(), 0, 1, transform=whole_height, colors="tab:orange", linewidth=1, label="levels")
    ax.set_yscale("log" if log else "linear")
    ax.figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return plots.image(ax, "A histogram of one layer's weights, with the levels that they are rounded to")


def one_scale(weight: Float[Tensor, "out in"]) -> Markup:
    """A layer's weights under 15 even levels that reach to the largest of them."""
    levels = LEVELS["evenly spaced"] * weight.abs().max()
    zeroed = (weight.abs() < levels[-1] / 14).float().mean()
    return join(_histogram(weight, levels, "weight", log=True), paragraph(f"Weights that round to 0: {zeroed:.0%}"))


def levels_explorer(weight: Float[Tensor, "out in"]) -> ipywidgets.VBox:
    """A layer's weights, each over its block's absmax, under the levels that they round to."""
    original = weight.flatten()

    def render(levels: str, block_size: int, outlier: int) -> Markup:
        table_of_levels, values = LEVELS[levels], original.clone()
        ordinary = torch.ones_like(values, dtype=torch.bool)
        if outlier:
            values[::PLANTED_EVERY], ordinary[::PLANTED_EVERY] = outlier * original.std(), False
        absmax = values.view(-1, block_size).abs().amax(-1).repeat_interleave(block_size)
        scaled = values / absmax.clamp(min=1e-12)
        rounded = table_of_levels[torch.bucketize(scaled, (table_of_levels[:-1] + table_of_levels[1:]) / 2)] * absmax
        figures = [
            f"{relative_error(values[ordinary], rounded[ordinary]):.1%}",
            f"{(rounded == 0).float().mean():.0%}",
            f"{4 + 32 / block_size:.2f}",
        ]
        return join(
            _histogram(scaled, table_of_levels, "weight ÷ its block's absmax"),
            table([figures], ["error, as a share of the real weights' size", "rounded to 0", "bits a weight"]),
        )

    sizes = [(str(size), size) for size in (16, 32, 64, 256, 1024, 4096) if len(original) % size == 0]
    sizes.append(("layer", len(original)))
    outliers = [("none", 0), *((f"× {times}", times) for times in (10, 30, 100))]
    return explorer(
        render,
        levels=ipywidgets.Dropdown(options=list(LEVELS), description="levels"),
        block_size=ipywidgets.SelectionSlider(options=sizes, index=len(sizes) - 1, description="block size"),
        outlier=ipywidgets.SelectionSlider(options=outliers, description="planted outliers"),
    )


def formats(measured: Mapping[str, tuple[int, float, float]]) -> Markup:
    """Each format's bytes, tokens a second and KL divergence."""
    rows = [(name, f"{size / 1e6:.0f}", f"{speed:.1f}", f"{kl:.3f}") for name, (size, speed, kl) in measured.items()]
    return table(rows, ["format", "size (MB)", "speed (tokens a second)", "KL (nats a token)"])


def every_format(measured: Mapping[str, Measurement], processor: str) -> Markup:
    """Four panels with a bar for each format. A bar's colour and hatching say which code ran the format."""
    rows = measured.values()
    panels = [
        ("Size: lower is better", "weights (MB)", [row.num_bytes / 1e6 for row in rows]),
        ("Damage: lower is better", "KL from fp32 (nats a token)", [row.kl for row in rows]),
        ("Decode: higher is better", "speed (tokens a second)", [row.decode_speed for row in rows]),
        ("Prefill: higher is better", "speed (tokens a second)", [row.prefill_speed for row in rows]),
    ]
    figure = Figure(figsize=(5.4, 2.6 + 0.44 * len(rows)), layout="constrained")  # Narrow enough for a phone.
    grid = figure.subplots(2, 2, sharey=True, gridspec_kw={"hspace": 0.08})
    for ax, (title, unit, values) in zip(grid.flat, panels, strict=True):
        lengths = [value if math.isfinite(value) else 0 for value in values]  # An overflow gives a KL of NaN.
        bars = ax.barh(list(measured), lengths)
        for bar, row in zip(bars, rows, strict=True):
            bar.set(**_look(row.ops))
        ax.bar_label(bars, [_short(value) for value in values], padding=3)
        ax.set_title(title, loc="left", size=10, weight="bold")
        ax.set(xlabel=unit, xticks=[], xlim=(0, 1.4 * max(lengths) or 1))
        ax.spines[["top", "right"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    keys = [Patch(label=ops, **_look(ops)) for ops in dict.fromkeys(row.ops for row in rows)]
    figure.legend(handles=keys, title=f"Run on the {processor} by", loc="outside upper center", ncols=2, frameon=False)
    return plots.image(grid[0, 0], f"Each format's size, KL, decode speed and prefill speed on the {processor}", 540)


def _look(ops: str) -> dict[str, Any]:
    if ops == TRANSFORMERS:
        return {"facecolor": "tab:blue", "edgecolor": "white"}
    if ops == PLAIN_TORCH:
        return {"facecolor": "tab:orange", "edgecolor": "white", "hatch": "xx"}
    return {"facecolor": "tab:green", "edgecolor": "white", "hatch": "//"}


def _short(value: float) -> str:
    """Two or three digits that matter. A KL that is only fp32's rounding error shows as 0."""
    if value >= 10:
        return f"{value:,.0f}"
    return "0" if value < 1e-4 else f"{value:.2g}"
