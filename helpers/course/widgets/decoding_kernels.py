"""Lesson 16's pictures."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import ipywidgets
import torch
from torch import Tensor

from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, bar, card, chip, grid, heading, join, legend, paragraph, slot, table

SCORES = [1, 2, 4, 3, 0, 1, 6, 2]
BLOCK_SIZE, CAPACITY = 4, 8
REQUESTS = {"A": ([5, 1, 6, 3, 0], 18), "B": ([4], 3)}
"""Each toy request's block table and length."""


def byte_bars(counts: Mapping[str, float], unit: str) -> Markup:
    """A bar for each count, with its ratio to the first."""
    first, largest = next(iter(counts.values())), max(counts.values())
    rows = [(name, bar(count / largest, f"{count:.2f}"), f"{count / first:.2f}×") for name, count in counts.items()]
    return table(rows, ["", unit, "ratio"])


def softmax_explorer() -> ipywidgets.VBox:
    """The running maximum and total, a tile at a time, beside an ordinary softmax of the scores so far."""
    orders = {"mixed": SCORES, "rising": sorted(SCORES), "falling": sorted(SCORES, reverse=True)}

    def render(tiles: int, order: str, corrects: bool) -> Markup:
        seen = orders[order][: 2 * tiles]
        maximum, total, rows = -math.inf, 0.0, []
        for first, second in zip(seen[::2], seen[1::2], strict=True):
            new_maximum = max(maximum, first, second)
            correction = math.exp(maximum - new_maximum) if corrects else 1.0
            added = math.exp(first - new_maximum) + math.exp(second - new_maximum)
            sums = f"{total:.2f} × {correction:.3f} + {added:.2f} = {total * correction + added:.2f}"
            rows.append((f"{first}, {second}", new_maximum, join(sums)))
            maximum, total = new_maximum, total * correction + added

        styles = ["blue"] * (len(seen) - 2) + ["orange"] * 2 + ["faint"] * (len(SCORES) - len(seen))
        weights = [math.exp(score - maximum) / total for score in seen]
        lines = {
            "score": [chip(score, style) for score, style in zip(orders[order], styles, strict=True)],
            "power / total": [chip(f"{weight:.2f}") for weight in weights],
            "softmax": [chip(f"{weight:.2f}") for weight in torch.tensor(seen).float().softmax(dim=0).tolist()],
        }
        return join(
            legend(blue="counted, and forgotten", orange="the tile on the chip", faint="not read yet"),
            grid([name, *cells, *[""] * (len(SCORES) - len(cells))] for name, cells in lines.items()),
            paragraph(f"The weights from the running total add up to {sum(weights):.2f}."),
            table(rows, ["tile", "maximum", "old total × correction + new powers"]),
        )

    return explorer(
        render,
        tiles=ipywidgets.IntSlider(2, min=1, max=len(SCORES) // 2, description="tiles read"),
        order=ipywidgets.Dropdown(options=list(orders), description="order"),
        corrects=ipywidgets.Checkbox(True, description="correct the old total", indent=False),
    )


class _Program(NamedTuple):
    request: str
    blocks: list[int]
    length: int

    def keys_after(self, turn: int) -> int:
        return min(self.length, turn * BLOCK_SIZE)

    def style(self, entry: int, turn: int) -> str:
        return "orange" if entry == turn - 1 else "blue" if entry < turn else "plain"


def _programs(most_blocks: int) -> list[_Program]:
    return [
        _Program(name, blocks[entry : entry + most_blocks], min(most_blocks * BLOCK_SIZE, length - entry * BLOCK_SIZE))
        for name, (blocks, length) in REQUESTS.items()
        for entry in range(0, len(blocks), most_blocks)
    ]


def _pool(programs: list[_Program], turn: int) -> Markup:
    blocks = [[slot("-", "faint")] * BLOCK_SIZE for _ in range(CAPACITY)]
    for program in programs:
        for position in range(program.length):
            entry, offset = divmod(position, BLOCK_SIZE)
            blocks[program.blocks[entry]][offset] = slot(program.request, program.style(entry, turn))
    return paragraph(*(card(f"block {block}", join(*slots)) for block, slots in enumerate(blocks)))


def tile_explorer(paged_attention: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> ipywidgets.VBox:
    """A model of a kernel's programs, which all take one block in each turn of their loops."""
    keys = torch.tensor([5 * index % 7 / 2 + index % 3 for index in range(CAPACITY * BLOCK_SIZE)])[:, None]
    values = torch.arange(float(len(keys)))[:, None]

    def render(turn: int, most_blocks: int) -> Markup:
        programs, rows = _programs(most_blocks), []
        for number, program in enumerate(programs):
            summary = paged_attention(
                torch.ones(1, 1), keys, values, program.blocks, program.keys_after(turn), BLOCK_SIZE
            )
            blocks = join(*(chip(block, program.style(entry, turn)) for entry, block in enumerate(program.blocks)))
            rows.append((f"{number}, for {program.request}", blocks, *(f"{part.item():.2f}" for part in summary)))
        loaded = sum(program.keys_after(turn) for program in programs)
        tokens = sum(program.length for program in programs)
        busy = sum(len(program.blocks) >= turn > 0 for program in programs)
        return join(
            legend(orange="loaded in this turn", blue="done", plain="still to load", faint="- never loaded"),
            heading("In memory: the pool"),
            _pool(programs, turn),
            heading("On the chip: each program's summary"),
            table(rows, ["program", "its blocks", "maximum", "total", "weighted"]),
            paragraph(f"Keys loaded: {loaded} of {tokens}. Programs at work in this turn: {busy} of {len(programs)}."),
        )

    longest = max(len(blocks) for blocks, _ in REQUESTS.values())
    return explorer(
        render,
        turn=ipywidgets.IntSlider(1, min=0, max=longest, description="turn"),
        most_blocks=ipywidgets.IntSlider(longest, min=1, max=longest, description="blocks for a program"),
    )
