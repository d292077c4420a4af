"""Lesson 18's pictures."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import ipywidgets
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, chip, heading, join, paragraph, phrase, table, visible

NUM_FAVOURITES = 6
NUM_ALLOWED = 3
ROLE_STYLES = {"assistant": "orange", "tool": "green"}


def replies(texts: Mapping[str, str], fault_of: Callable[[str], str]) -> Markup:
    """Each reply beside what it answers. `fault_of` says why a reply can't be parsed, and is empty if it can be."""
    faults = [fault_of(text) for text in texts.values()]
    rows = [
        [label, join(*(_line(line) for line in text.splitlines())), paragraph(fault or "parsed")]
        for (label, text), fault in zip(texts.items(), faults, strict=True)
    ]
    summary = paragraph(f"{faults.count('')} of {len(faults)} replies can be parsed.")
    return join(table(rows, ["order", "reply", "json.loads"]), summary)


def _line(text: str) -> Markup:
    style = "font-family:var(--jp-code-font-family,monospace);font-size:12px;white-space:pre-wrap"
    return Markup(f'<div style="{style};overflow-wrap:anywhere;min-width:22ch">{join(text)}</div>')


def mask_explorer(
    tokenizer: Any,
    runs: Mapping[str, tuple[list[int], Float[Tensor, "step vocab"]]],
    mask_after: Callable[[str], Bool[Tensor, " vocab"]],
) -> ipywidgets.VBox:
    """Step through constrained replies. A run has a reply's ids, and the logits before each id and after the last."""
    mask_after = cache(mask_after)

    def render(name: str, step: int) -> Markup:
        reply, logits = runs[name]
        step = min(step, len(reply))
        allowed = mask_after(tokenizer.decode(reply[:step]))
        before = logits[step].softmax(dim=-1)
        after = logits[step].masked_fill(~allowed, -torch.inf).softmax(dim=-1)
        best_allowed = after.topk(min(NUM_ALLOWED, int(allowed.sum()))).indices.tolist()
        shown = dict.fromkeys(before.topk(NUM_FAVOURITES).indices.tolist() + best_allowed)
        rows = [
            [
                chip(tokenizer.decode(token), "green" if allowed[token] else "faint"),
                _share(before[token], "blue"),
                _share(after[token], "green") if allowed[token] else "ruled out",
            ]
            for token in shown
        ]
        written = [chip(tokenizer.decode(token), "blue") for token in reply[:step]]
        count = f"The mask allows {int(allowed.sum()):,} of {len(allowed):,} tokens."
        return join(
            paragraph("The reply so far: ", join(*written) or "nothing"),
            paragraph(f"{count} Together, the model gave them {_percent(before[allowed].sum())}."),
            table(rows, ["next token", "the model's probability", "after the mask"]),
        )

    longest = max(len(reply) for reply, _ in runs.values())
    step = ipywidgets.IntSlider(0, min=0, max=longest, description="tokens written")
    return explorer(render, name=ipywidgets.Dropdown(options=list(runs), description="order"), step=step)


def _percent(probability: Tensor) -> str:
    return "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def _share(probability: Tensor, style: str) -> Markup:
    return bar(float(probability), _percent(probability), style, label_room=6)


def next_tokens(tokenizer: Any, logits_after: Mapping[str, Float[Tensor, " vocab"]]) -> Markup:
    """Each text as its tokens, and the tokens that the model most expects after it."""
    parts = []
    for text, logits in logits_after.items():
        probabilities, favourites = logits.softmax(dim=-1).topk(4)
        labels = [visible(tokenizer.decode(token)).replace("\xa0", "\\xa0") for token in favourites.tolist()]
        rows = [[chip(label), _share(share, "blue")] for label, share in zip(labels, probabilities, strict=True)]
        fed = [chip(tokenizer.decode(token), "blue") for token in tokenizer.encode(text)]
        parts += [paragraph("After ", *fed), table(rows, ["next token", "the model's probability"])]
    return join(*parts)


def conversations(each: Sequence[Sequence[Mapping[str, str]]]) -> Markup:
    """Each conversation under its first message, which is the user's question."""
    parts = []
    for question, *messages in each:
        rows = [[said["role"], phrase(said["content"], ROLE_STYLES[said["role"]])] for said in messages]
        parts += [heading(question["content"]), table(rows)]
    return join(*parts)
