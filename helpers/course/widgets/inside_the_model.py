"""Lesson 03b's pictures."""

import warnings
from functools import lru_cache
from typing import Any

import ipywidgets
import torch
from torch import Tensor

from helpers.course.plain_llama import ModelWeights, attention_maps
from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer, text_box
from helpers.course.widgets.page import Markup, join, paragraph, visible

MOST_TOKENS = 14  # A larger map has no room for its numbers.
LONGEST_LABEL = 12  # Characters.


def attention_explorer(weights: ModelWeights, tokenizer: Any, text: str) -> ipywidgets.VBox:
    """The attention weights of any head of any layer, on a text that the reader can change."""

    @lru_cache(maxsize=1)  # Choosing another head needs no new forward pass.
    def maps_of(ids: tuple[int, ...]) -> Tensor:
        return attention_maps(torch.tensor(ids), weights)

    def render(text: str, layer: int, head: int) -> Markup:
        ids = tokenizer.encode(text)
        if len(ids) < 2:
            return paragraph("Type a text of at least two tokens.")
        shown = tuple(ids[:MOST_TOKENS])
        shares = maps_of(shown)[layer, head]
        on_first = float(shares[1:, 0].mean())
        remark = f"On average, the later tokens give {on_first:.0%} of their weight to the first token."
        cut = f" The map shows the first {MOST_TOKENS} of {len(ids):,} tokens." if len(ids) > MOST_TOKENS else ""
        labels = [_label(tokenizer.decode(token)) for token in shown]
        return join(_heat_map(shares, labels, f"Layer {layer}, head {head}"), paragraph(remark, cut))

    last_layer, last_head = len(weights.layers) - 1, weights.layers[0].self_attn.num_heads - 1
    return explorer(
        render,
        text=text_box("text", text),
        layer=ipywidgets.IntSlider(min(2, last_layer), min=0, max=last_layer, description="layer"),
        head=ipywidgets.IntSlider(min(1, last_head), min=0, max=last_head, description="head"),
    )


def _label(token: str) -> str:
    label = visible(token)
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"


def _heat_map(shares: Tensor, labels: list[str], title: str) -> Markup:
    ax = plots.axes("key: the token that is looked at", "query: the token that looks", height=4.8)
    is_later = torch.ones_like(shares, dtype=torch.bool).triu(diagonal=1)
    ax.imshow(shares.masked_fill(is_later, torch.nan).numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.set_title(f"{title}: attention weights (each row adds up to 1)", fontsize=11)
    ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    for row, column in (~is_later).nonzero().tolist():
        share = float(shares[row, column])
        ax.text(column, row, f"{share:.2f}", ha="center", va="center", size=9, c="white" if share > 0.6 else "black")
    favourites = (f"{label} to {labels[best]}" for label, best in zip(labels, shares.argmax(dim=-1), strict=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The reader may type in any script.
        return plots.image(ax, f"{title}. Each token's largest attention weight: {'; '.join(favourites)}.")
