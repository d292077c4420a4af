"""Lesson 01's pictures."""

from typing import Any

import ipywidgets
from jaxtyping import Float
from torch import Tensor

from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, chip, join, paragraph, table
from helpers.decoding.sampling import Sampling, process_logits

SHOWN = 10


def forward_pass(tokenizer: Any, ids: list[int], logits: Float[Tensor, "1 seq vocab"]) -> Markup:
    """Each position's token beside the model's best guess at the one after it."""
    probs, guesses = logits[0].softmax(-1).max(-1)
    rows = [
        (
            f"logits[0, {position}]",
            join(*(chip(tokenizer.decode(token)) for token in ids[: position + 1])),
            chip(tokenizer.decode(guesses[position]), "strong" if position == len(ids) - 1 else "faint"),
            f"{probs[position]:.0%}",
        )
        for position in range(len(ids))
    ]
    shapes = paragraph(f"ids {[1, len(ids)]} → model → logits {list(logits.shape)}, that is [batch, seq, vocab]")
    return join(shapes, table(rows, ["row", "has seen", "best guess", "probability"]))


def sampling_explorer(tokenizer: Any, logits: Float[Tensor, " vocab"]) -> ipywidgets.VBox:
    """The distribution that a token is drawn from, under temperature, top-k and top-p."""
    leaders = logits.topk(SHOWN).indices

    def render(temperature: float, top_k: int | None, top_p: float) -> Markup:
        probs = process_logits(logits[None], [Sampling(temperature, top_k, top_p)])[0].softmax(-1)
        best = [(chip(tokenizer.decode(t), "plain" if probs[t] else "red"), float(probs[t])) for t in leaders]
        others = f"the other {len(logits) - SHOWN:,} together", float(probs.index_fill(0, leaders, 0).sum())
        bars = [(name, bar(p, f"{p:.1%}" if p else "ruled out", label_room=7)) for name, p in [*best, others]]
        return join(
            table(bars, ["token", "probability"]),
            paragraph(f"Tokens that can still be drawn: {int(probs.count_nonzero()):,}"),
        )

    cuts = [*((str(k), k) for k in (1, 2, 3, 5, 10, 50, 1000)), ("off", None)]
    return explorer(
        render,
        temperature=ipywidgets.FloatSlider(1.0, min=0.1, max=2.5, step=0.1, description="temperature"),
        top_k=ipywidgets.SelectionSlider(options=cuts, index=len(cuts) - 1, description="top-k"),
        top_p=ipywidgets.FloatSlider(1.0, min=0.05, max=1.0, step=0.05, description="top-p"),
    )
