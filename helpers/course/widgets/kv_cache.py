"""Lesson 04's pictures."""

from collections.abc import Callable

import ipywidgets
import torch

from helpers.course.model_configs import CONFIGS
from helpers.course.short_decoder import causal_mask
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, chip, grid, join, legend, paragraph, table

GIB = 2**30
CARD = 24 * GIB
PARAMETERS = {"SmolLM2-135M": 134.5e6, "Llama-2-7B": 6.74e9, "Llama-3.1-8B": 8.03e9, "Falcon-7B": 6.92e9}
CONTEXTS = {"SmolLM2-135M": 8192, "Llama-2-7B": 4096, "Llama-3.1-8B": 131072, "Falcon-7B": 2048}


def repeated_work(tokens: list[str], prompt_length: int) -> Markup:
    """What a loop with no cache feeds the model at each step."""
    rows, seen = [], 0
    for step, length in enumerate(range(prompt_length, len(tokens) + 1), start=1):
        fed = (chip(token, "blue" if index < seen else "orange") for index, token in enumerate(tokens[:length]))
        rows.append((step, join(*fed)))
        seen = length
    return join(table(rows, ["step", "fed to the model"]), legend(orange="new", blue="the same work as before"))


def mask_explorer() -> ipywidgets.VBox:
    """Which keys each new token may see."""

    def render(cached: int, new: int) -> Markup:
        styles = ["blue"] * cached + ["orange"] * new
        rows = [
            (
                f"position {position}",
                *(chip(1, style) if seen else chip(0, "faint") for seen, style in zip(row, styles, strict=True)),
            )
            for position, row in enumerate(causal_mask(cached, new).tolist(), start=cached)
        ]
        return join(
            grid(rows, ["query ↓   key →", *range(cached + new)]),
            legend(blue="a cached key", orange="a new key", faint="hidden"),
        )

    return explorer(
        render,
        cached=ipywidgets.IntSlider(4, min=0, max=10, description="cached tokens"),
        new=ipywidgets.IntSlider(3, min=1, max=6, description="new tokens"),
    )


def memory_calculator(cache_bytes: Callable[..., int]) -> ipywidgets.VBox:
    """The weights and the cache of a model, beside a GPU of 24 GiB."""

    def render(model: str, tokens: int, batch: int, dtype: torch.dtype, weight_bits: int) -> Markup:
        weights = int(PARAMETERS[model] * weight_bits / 8)
        cache = int(cache_bytes(CONFIGS[model], tokens, batch, dtype))
        parts = [("weights", weights, "blue"), ("KV cache", cache, "orange"), ("the GPU", CARD, "plain")]
        longest = max(size for _, size, _ in parts)
        spare = CARD - weights - cache
        verdict = f"It fits, with {_size(spare)} to spare." if spare >= 0 else f"It doesn't fit, by {_size(-spare)}."
        most_rows = max(0, CARD - weights) * batch // cache
        too_long = f"This model's context ends at {CONTEXTS[model]:,} tokens." if tokens > CONTEXTS[model] else ""
        return join(
            table([(name, bar(size / longest, _size(size), style, label_room=11)) for name, size, style in parts]),
            paragraph(f"The cache is {cache:,} bytes, or {_size(cache // (tokens * batch))} a token."),
            paragraph(f"{verdict} The largest batch that fits at this length is {most_rows:,}. {too_long}"),
        )

    def powers_of_two(description: str, exponents: range, value: int) -> ipywidgets.SelectionSlider:
        options = [(f"{2**exponent:,}", 2**exponent) for exponent in exponents]
        return ipywidgets.SelectionSlider(options=options, value=value, description=description)

    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": torch.int8}
    return explorer(
        render,
        model=ipywidgets.Dropdown(options=list(CONFIGS), value="Llama-3.1-8B", description="model"),
        tokens=powers_of_two("context, in tokens", range(7, 18), 8192),
        batch=powers_of_two("batch", range(9), 1),
        dtype=ipywidgets.Dropdown(options=list(dtypes.items()), description="cache dtype"),
        weight_bits=ipywidgets.Dropdown(options=[32, 16, 8, 4], value=16, description="bits a weight"),
    )


def _size(count: int) -> str:
    unit, name = next(((u, n) for u, n in [(GIB, "GiB"), (2**20, "MiB")] if count >= u), (2**10, "KiB"))
    return f"{count / unit:,.1f} {name}"
