"""Lesson 07's pictures."""

from typing import Any

import ipywidgets
import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.course.nf4 import dequantize_nf4, pack_codes, quantize_nf4
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, chip, join, legend, paragraph, table

BLOCK_SIZE = 64
SHOWN = 32


def loss_mask(tokenizer: Any, ids: Int[Tensor, "batch seq"], labels: Int[Tensor, "batch seq"]) -> Markup:
    """A batch's tokens, marked by whether the loss counts them."""
    rows = [
        paragraph(
            *(chip(tokenizer.decode(t), "faint" if label < 0 else "green") for t, label in zip(*row, strict=True))
        )
        for row in zip(ids.tolist(), labels.tolist(), strict=True)
    ]
    return join(*rows, legend(green="counts in the loss", faint="ignored"))


def rounding_explorer(weight: Float[Tensor, "out in"], update: Float[Tensor, "out in"]) -> ipywidgets.VBox:
    """How far an update moves some dequantized weights, and how far they have moved once they are rounded again."""
    codes, _ = quantize_nf4(weight, BLOCK_SIZE)

    def render(times: int) -> Markup:
        wanted = times * update
        new_codes, absmax = quantize_nf4(weight + wanted, BLOCK_SIZE)
        got = dequantize_nf4(pack_codes(new_codes), absmax, (weight.shape[0], weight.shape[1])) - weight
        ax = plots.axes("weight (place in the layer's first row)", "change in the weight", height=2.8)
        places = torch.arange(SHOWN).numpy()
        ax.bar(places, wanted[0, :SHOWN].numpy(), label="the update")
        ax.plot(places, got[0, :SHOWN].numpy(), "o", color="tab:orange", markersize=4, label="after rounding again")
        ax.axhline(0, color="gray", linewidth=0.5)
        ax.figure.legend(loc="outside upper right", ncols=2, frameon=False)
        figures = [f"{wanted.norm() / weight.norm():.2%}", f"{(new_codes != codes).float().mean():.2%}"]
        return join(
            plots.image(ax, "The update to some weights, beside what is left of it after rounding to NF4"),
            table([figures], ["the update's size, as a share of the weights'", "codes that change, in the layer"]),
        )

    sizes = [(f"× {times}", times) for times in (1, 3, 10, 30, 100)]
    return explorer(render, times=ipywidgets.SelectionSlider(options=sizes, description="enlarge the update"))
