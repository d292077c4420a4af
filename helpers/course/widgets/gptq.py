"""Lesson 08's pictures."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, chip, grid, join, paragraph
from helpers.quant.gptq.packing import unpack
from helpers.quant.tracing import trace_layers

POINTS = 1500  # Weights drawn in a scatter plot.


def peaks(models: Mapping[str, Any], ids: Int[Tensor, "batch seq"]) -> Markup:
    """The largest value that each linear layer puts out, against the largest that fp16 can hold."""
    ax = plots.axes("linear layer, in the order in which they run", "largest output (log scale)")
    for (label, model), marker in zip(models.items(), "o^s", strict=False):
        linear = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        values = [trace.peak for trace in trace_layers(model, ids)[0] if trace.name in linear]
        ax.semilogy(values, marker, markersize=4, fillstyle="none", label=label)
    ax.axhline(torch.finfo(torch.float16).max, color="black", linestyle="--", linewidth=1, label="the limit of fp16")
    ax.figure.legend(loc="outside upper center", ncols=len(models) + 1, frameon=False)
    return plots.image(ax, "Each linear layer's largest output, for each model, and the limit of fp16")


def word_explorer(words: Int[Tensor, " word"]) -> ipywidgets.VBox:
    """One packed word, cut into fields of a chosen width."""

    def render(index: int, bits: int) -> Markup:
        word = int(words[index])
        fields = list(enumerate(unpack(words[index].reshape(1, 1), bits).flatten().tolist()))[::-1]
        rows = [
            ["bits", *(chip(f"{value:0{bits}b}", ("blue", "orange")[place % 2]) for place, value in fields)],
            ["value", *(value for _, value in fields)],
            ["field", *(place for place, _ in fields)],
            ["shift right by", *(place * bits for place, _ in fields)],
        ]
        return join(
            paragraph(f"This word is {word:,} as an int32, or 0x{word % 2**32:08X} in hexadecimal."), grid(rows)
        )

    return explorer(
        render,
        index=ipywidgets.IntSlider(0, min=0, max=len(words) - 1, description="word"),
        bits=ipywidgets.Dropdown(options=[2, 4, 8], value=8, description="read as fields of"),
    )


def misread_explorer(
    original: Float[Tensor, "in out"],
    suspect: Float[Tensor, "in out"],
    readings: Mapping[str, Callable[[], Float[Tensor, "in out"]]],
) -> ipywidgets.VBox:
    """Weights as read against weights as they were: the suspect's, with one way of reading them laid on top."""
    chosen = torch.randperm(original.numel(), generator=torch.Generator().manual_seed(0))[:POINTS]

    def sample(weight: Tensor) -> list[float]:
        return weight.flatten()[chosen].tolist()

    def render(reading: str) -> Markup:
        ax = plots.axes("original weight", "weight as read", height=3.8)
        ax.plot(sample(original), sample(suspect), "o", markersize=5, fillstyle="none", label="the suspect loader")
        ax.plot(sample(original), sample(readings[reading]()), ".", markersize=3, label=reading)
        ax.figure.legend(loc="outside upper center", ncols=2, frameon=False)
        return plots.image(ax, f"Weights as read against the originals, for the suspect loader and for: {reading}")

    return explorer(render, reading=ipywidgets.Dropdown(options=list(readings), description="reading"))
