"""Lesson 02's pictures."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import ipywidgets
import torch

from helpers.course.widgets import plots
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, chip, grid, join, legend, paragraph, table
from helpers.decoding.padding import left_pad, position_ids


def padding_explorer(model: Any, tokenizer: Any, texts: Sequence[str]) -> ipywidgets.VBox:
    """The three grids that a model is given, and whether each row's prediction survives them."""
    prompts = [tokenizer.encode(text) for text in texts]
    with torch.no_grad():
        alone = [model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]

    @cache
    def render(side: str, pass_mask: bool, pass_positions: bool) -> Markup:
        step = 1 if side == "left" else -1
        ids, real = left_pad([prompt[::step] for prompt in prompts], tokenizer.eos_token_id)
        ids, real = (ids, real) if side == "left" else (ids.flip(-1), real.flip(-1))
        mask = real if pass_mask else torch.ones_like(real)
        positions = position_ids(real if pass_positions else torch.ones_like(real))
        with torch.no_grad():
            logits = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1).logits[:, -1]

        def chips(cells: list[list[Any]]) -> list[list[object]]:
            pairs = (zip(row, flags, strict=True) for row, flags in zip(cells, real, strict=True))
            return [[chip(cell, "blue" if flag else "faint") for cell, flag in row] for row in pairs]

        words = [[tokenizer.decode(token) for token in row] for row in ids]
        words = [["pad" if word == tokenizer.eos_token else word for word in row] for row in words]
        grids = {"ids": chips(words), "mask": chips(mask.tolist()), "positions": chips(positions.tolist())}
        rows: list[list[object]] = []
        for name, cells in grids.items():
            rows += [["" if index else name, *row] for index, row in enumerate(cells)]
            rows.append([paragraph()])  # A gap between the grids.
        verdicts = [_verdict(tokenizer, *row) for row in zip(texts, alone, logits, strict=True)]
        return join(
            grid(rows),
            legend(blue="real token", faint="padding"),
            paragraph("The next token, read from the last column:"),
            table(verdicts, ["prompt", "alone", "in this batch", "largest change in a logit"]),
        )

    return explorer(
        render,
        side=ipywidgets.Dropdown(options=["right", "left"], description="pad on the"),
        pass_mask=ipywidgets.Checkbox(False, description="pass the mask", indent=False),
        pass_positions=ipywidgets.Checkbox(False, description="pass positions", indent=False),
    )


def _verdict(tokenizer: Any, text: str, alone: torch.Tensor, batched: torch.Tensor) -> list[object]:
    change = float((alone - batched).abs().max())
    guess = chip(tokenizer.decode(batched.argmax()), "green" if change < 0.01 else "orange")
    return [
        text,
        chip(tokenizer.decode(alone.argmax())),
        guess,
        f"{change:.2g}" + ("" if change < 0.01 else " (wrong)"),
    ]


def batches(lengths: Sequence[int], groups: Sequence[Sequence[int]], title: str) -> Markup:
    """Each batch as a rectangle of real tokens and padding."""
    rows = [
        [f"batch {number}" * (not place), chip("·" * (width - lengths[index]) + "█" * lengths[index])]
        for number, group in enumerate(groups)
        for width in [max(lengths[index] for index in group)]
        for place, index in enumerate(group)
    ]
    computed = sum(len(group) * max(lengths[index] for index in group) for group in groups)
    return join(paragraph(f"{title}: {1 - sum(lengths) / computed:.0%} of the work is padding."), table(rows))


def throughputs(cpu: Mapping[int, float], gpu: Mapping[int, float]) -> Markup:
    """Each device's tokens a second, for each batch size that it was timed at."""
    ax = plots.log_axes("batch size (rows)", "tokens a second, all rows", height=3.6, ticks=(1, 3))
    ax.plot(list(gpu), list(gpu.values()), "o-", color="tab:orange", label="GPU")
    ax.plot(list(cpu), list(cpu.values()), "s--", color="tab:blue", label="CPU")
    ax.set_xticks(sorted({*cpu, *gpu}))
    ax.legend()
    return plots.image(ax, "Speed against batch size, on the GPU and on the CPU")
