"""Lesson 12's pictures."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import ipywidgets

from helpers.backends.fast.blocks import slot_of
from helpers.course.paged_decoder import Request
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.page import Markup, card, grid, heading, join, legend, paragraph, slot, table

BATCH_SIZE, BLOCK_SIZE = 3, 4
TRAFFIC = {"A": (2, 12), "B": (1, 2), "C": (3, 4), "D": (2, 3), "E": (1, 10), "F": (3, 2), "G": (2, 7), "H": (1, 3)}
"""How long each toy request's question and reply are. One block of system message comes before the question."""


def static_batches(requests: Sequence[Request], batch_size: int) -> Markup:
    """Each step of each request, as a token that was asked for or as one computed only to keep the batch's shape."""
    batches = [requests[start : start + batch_size] for start in range(0, len(requests), batch_size)]
    rows, computed = [], 0
    for number, batch in enumerate(batches, 1):
        steps = max(request.max_new_tokens for request in batch)
        computed += steps * len(batch)
        for request in batch:
            useful, idle = [slot(request.name, "blue")] * request.max_new_tokens, [slot("-", "faint")] * steps
            rows.append((f"batch {number}" if request is batch[0] else "", join(*(useful + idle)[:steps])))
    wanted = sum(request.max_new_tokens for request in requests)
    return join(
        legend(blue="a token that was asked for", faint="computed and thrown away"),
        table(rows, ["", "steps →"]),
        paragraph(f"{wanted} of {computed} tokens were asked for: {wanted / computed:.0%}."),
    )


class Step(NamedTuple):
    """The requests just before a forward pass."""

    running: list[Request]
    waiting: list[Request]


def simulate(schedule: Callable[..., None], allocator: Any, static: bool) -> list[Step]:
    """Serve the toy traffic with no model. A static batch offers no places until all of it has finished."""
    waiting = [Request(name, [0] * BLOCK_SIZE + [ord(name)] * own, reply) for name, (own, reply) in TRAFFIC.items()]
    running: list[Request] = []
    steps = []
    for _ in range(sum(reply for _, reply in TRAFFIC.values())):  # Every step makes a token.
        closed = static and not all(request.finished for request in running)
        schedule(waiting, running, allocator, 0 if closed else BATCH_SIZE, BLOCK_SIZE)
        if not running:
            break
        steps.append(deepcopy(Step(running, waiting)))
        for request in running:
            request.advance(1)
    return steps


def _timeline(steps: list[Step]) -> Markup:
    """A line for each place in the batch, and a column for each step."""
    places: list[str | None] = [None] * BATCH_SIZE
    lines: list[list[Markup]] = [[] for _ in places]
    for step in steps:
        styles = {
            request.name: "blue" if len(request.unfed) == 1 and request.reply else "orange" for request in step.running
        }
        places = [name if name in styles else None for name in places]
        for name in styles:
            if name not in places:
                places[places.index(None)] = name
        for line, holder in zip(lines, places, strict=True):
            line.append(slot(holder, styles[holder]) if holder else slot("-", "faint"))
    return grid([[join(*line)] for line in lines])


def _pool(running: list[Request], capacity: int) -> Markup:
    """A card for each block: its slots, and the requests whose tables list it."""
    slots = [slot("-", "faint")] * (capacity * BLOCK_SIZE)
    holders = [[request.name for request in running if block in request.table] for block in range(capacity)]
    for request in running:
        for position in range(len(request.tokens)):
            place = slot_of(request.table, position, BLOCK_SIZE)
            own = slot(request.name, "blue" if position < request.cached else "orange")
            slots[place] = slot("*", "green") if len(holders[place // BLOCK_SIZE]) > 1 else own
    cards = [
        card(f"block {block}", join(*slots[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]), " ".join(names) or "free")
        for block, names in enumerate(holders)
    ]
    return paragraph(*cards)


def _panel(name: str, steps: list[Step], number: int, capacity: int) -> Markup:
    running, waiting = steps[number - 1] if number <= len(steps) else Step([], [])
    queue = ", ".join(request.name + " (preempted)" * bool(request.reply) for request in waiting) or "nobody"
    title = heading(f"{name}: {len(steps)} steps in all")
    return join(title, _timeline(steps[:number]), paragraph(f"Waiting: {queue}"), _pool(running, capacity))


def scheduler_explorer(schedule: Callable[..., None], allocator_class: Any) -> ipywidgets.VBox:
    """The same requests under static and continuous batching, a step at a time."""
    sizes = range(5, 11)
    runs = {size: [simulate(schedule, allocator_class(size), static) for static in (True, False)] for size in sizes}

    def render(step: int, blocks: int) -> Markup:
        static, continuous = runs[blocks]
        return join(
            legend(orange="prefill, or a slot written now", blue="decode, or a cached slot"),
            legend(green="* a slot in a shared block", faint="- empty"),
            _panel("static", static, step, blocks),
            _panel("continuous", continuous, step, blocks),
        )

    longest = max(len(steps) for pair in runs.values() for steps in pair)
    return explorer(
        render,
        step=ipywidgets.IntSlider(6, min=1, max=longest, description="step"),
        blocks=ipywidgets.IntSlider(sizes[-1], min=sizes[0], max=sizes[-1], description="blocks in the pool"),
    )
