"""Lesson 12's figures."""

from collections.abc import Sequence
from copy import deepcopy

from helpers.course.checking.checker import exercises_of
from helpers.course.figures.canvas import Box, Canvas
from helpers.course.paged_decoder import Request

_Cell = tuple[str, str]  # A label and a style.
_EMPTY = ("", "faint")

# The figures show what the reference answers do.
_EXERCISES = exercises_of("12_continuous_batching")
BlockAllocator, schedule, slot_of = (_EXERCISES[name].reference for name in ("BlockAllocator", "schedule", "slot_of"))


def _blocks(
    canvas: Canvas, x: float, y: float, cells: Sequence[_Cell], size: int, width: float, gap: float
) -> list[Box]:
    """Draw `cells` in a line, with a gap after every `size` of them."""
    return [
        canvas.box(x + index * width + index // size * gap, y, width, 24, label, style, code=True)
        for index, (label, style) in enumerate(cells)
    ]


def _middle(boxes: Sequence[Box]) -> float:
    return (boxes[0].x + boxes[-1].right[0]) / 2


def two_kinds_of_batch() -> Canvas:
    """Four requests share two places in a batch. Static batching takes 9 steps, and wastes a place in 6 of them.
    Continuous batching hands each place to the next request as soon as it is free, and takes 6 steps."""
    canvas = Canvas("Continuous batching refills a place as soon as it is free", height=282)
    runs = {"static batching": ["AAAAACCCC", "BB---D---"], "continuous batching": ["AAAAAD", "BBCCCC"]}
    for top, (name, places) in zip((50, 156), runs.items(), strict=True):
        steps = len(places[0])
        canvas.text(16, top, f"{name}: {steps} steps", align="left")
        canvas.text(78, top + 21, "step", "faint", align="right", size=11)
        for step in range(steps):
            canvas.text(107 + 45 * step, top + 21, str(step + 1), "faint", size=11)
        for place, names in enumerate(places):
            y = top + 32 + 27 * place
            canvas.text(78, y + 12, f"place {place + 1}", align="right")
            styles = ["faint" if name == "-" else "blue" for name in names]
            canvas.tokens(86, y, [name.strip("-") for name in names], styles, width=42)
    canvas.legend(16, 264, blue="this request gets a token", faint="no useful work")
    return canvas


def block_table() -> Canvas:
    """Request A has the block table [2, 0], and a block has 4 slots. Its positions 0 to 3 are in slots 8 to 11 of the
    pool, and its positions 4 and 5 are in slots 0 and 1. Request B has block 1, and block 3 is free."""
    canvas = Canvas("A block table leads from a token's position to its slot", height=300)
    table, size = [2, 0], 4
    own = [(f"A{position}", "orange" if position == 5 else "blue") for position in range(6)]
    canvas.text(16, 58, "A's tokens", align="left")
    tokens = _blocks(canvas, 130, 46, [*own, _EMPTY, _EMPTY], size, 30, 14)

    cells = [_EMPTY] * 16
    for position, cell in enumerate(own):
        cells[slot_of(table, position, size)] = cell
    for position in range(3):
        cells[slot_of([1], position, size)] = (f"B{position}", "plain")
    pool = _blocks(canvas, 56, 196, cells, size, 27.5, 9)
    canvas.text(16, 208, "pool", align="left")
    canvas.text(16, 232, "slot", "faint", align="left", size=11)
    for slot, box in enumerate(pool):
        canvas.text(box.centre[0], 232, str(slot), "faint", size=11)
    middles = [_middle(pool[first : first + size]) for first in range(0, len(pool), size)]
    for block, x in enumerate(middles):
        canvas.text(x, 250, f"block {block}")

    canvas.text(16, 112, "A's block table", align="left")
    for index, (block, style) in enumerate(zip(table, ("blue", "orange"), strict=True)):
        x = _middle(tokens[index * size : (index + 1) * size])
        entry = canvas.box(x - 20, 100, 40, 24, str(block), style, code=True)
        canvas.text(x + 26, 112, f"entry {index}", "faint", align="left", size=11)
        canvas.arrow((x, 70), entry.top, style=style)
        canvas.arrow(entry.bottom, (middles[block], 194), style=style)
    canvas.text(
        16, 280, "A5: entry 1 names block 0, and the offset is 1, so the slot is 0 × 4 + 1 = 1", "orange", "left"
    )
    return canvas


def store_then_gather() -> Canvas:
    """With blocks of 2 and the block table [2, 0], positions 0, 1 and 2 lie in slots 4, 5 and 0. The new values 70 and
    80 are stored in slots 5 and 0. Gathering slots 4, 5 and 0 then gives 4, 70 and 80."""
    canvas = Canvas("Store the new vectors, then gather all of them in order", height=346)
    slots, new = [slot_of([2, 0], position, 2) for position in range(3)], [("70", "orange"), ("80", "orange")]
    before = [(str(slot), "blue" if slot == slots[0] else "faint") for slot in range(6)]
    after = list(before)
    for slot, cell in zip(slots[1:], new, strict=True):
        after[slot] = cell

    for y, name in ((90, "pool before"), (132, "new"), (190, "pool after"), (274, "result")):
        canvas.text(16, y, name, align="left")
    old = _blocks(canvas, 130, 78, before, 2, 56, 14)
    for slot, box in enumerate(old):
        canvas.text(box.centre[0], 66, f"slot {slot}", "faint", size=11)
    for block in range(3):
        canvas.text(_middle(old[2 * block : 2 * block + 2]), 48, f"block {block}")
    sources = canvas.tokens(242, 120, [label for label, _ in new], "orange", width=68)
    pool = _blocks(canvas, 130, 178, after, 2, 56, 14)
    result = canvas.tokens(207, 262, [after[slot][0] for slot in slots], "green", width=68)
    for source, slot in zip(sources, slots[1:], strict=True):
        canvas.arrow(source.bottom, pool[slot].top, style="orange")
    for position, (slot, target) in enumerate(zip(slots, result, strict=True)):
        canvas.arrow(pool[slot].bottom, target.top, style="green")
        canvas.text(target.centre[0], 298, f"position {position}", "faint", size=11)
    canvas.text(16, 161, "1. store", "orange", align="left")
    canvas.text(16, 232, "2. gather", "green", align="left")
    canvas.legend(16, 328, blue="cached", orange="new", faint="not this request's tokens")
    return canvas


def reference_counts() -> Canvas:
    """A block's reference count goes from 1 to 2 when B shares it with A, back to 1 when A finishes, and to 0 when B
    finishes. Only then is the block free."""
    canvas = Canvas("A block is free only when its reference count reaches 0", height=218)
    moments = [
        ("A starts", "allocate()", "A"),
        ("B joins", "share(0)", "AB"),
        ("A finishes", "release(0)", "B"),
        ("B finishes", "release(0)", ""),
    ]
    for index, (event, call, holders) in enumerate(moments):
        x = 73 + 131 * index
        canvas.text(x, 52, event)
        canvas.text(x, 70, call, "orange", code=True)
        block = canvas.box(x - 44, 146, 88, 30, "block 0", "blue" if holders else "faint")
        for name in holders:
            offset = -22 if name == "A" else 22
            canvas.arrow(canvas.circle((x + offset, 102), 13, name).bottom, (x + offset, block.y), style="blue")
        canvas.text(x, 194, f"count {len(holders)}" if holders else "count 0: free", "blue" if holders else "green")
        if index:
            canvas.line((x - 65.5, 44), (x - 65.5, 202), style="faint")
    return canvas


def shared_prefix() -> Canvas:
    """Two prompts agree on their first 10 tokens. With blocks of 4, both block tables list blocks 0 and 1, whose
    reference counts are 2. The third blocks start alike but end differently, so each request has its own."""
    canvas = Canvas("Two block tables can list the same full blocks", height=330)
    contents = ["Help desk . Be", "brief and polite .", "Do you sell bells", "Do you mend brakes"]
    tables = {"A": [0, 1, 2], "B": [0, 1, 3]}
    edges = []
    for block, words in enumerate(contents):
        y = 62 + 62 * block
        count = sum(block in table for table in tables.values())
        slots = canvas.tokens(159, y, words.split(), "orange" if block == 3 else "blue", width=53)
        canvas.text(159, y - 11, f"block {block}", align="left", size=11)
        canvas.text(380, y - 11, f"reference count {count}", align="right", size=11, bold=count > 1)
        edges.append({"A": slots[0].left, "B": slots[-1].right})
    for x, (name, table) in zip((60, 480), tables.items(), strict=True):
        canvas.text(x, 90, f"{name}'s table")
        for index, block in enumerate(table):
            style = "orange" if block == 3 else "blue"
            entry = canvas.box(x - 20, 104 + 32 * index, 40, 28, str(block), style, code=True)
            canvas.arrow(entry.right if name == "A" else entry.left, edges[block][name], style=style)
    canvas.legend(16, 308, blue="computed for A", orange="computed for B: 4 tokens, not 12")
    return canvas


def _small_run() -> list[tuple[list[Request], list[Request]]]:
    """The running and the waiting requests at each step of the run that the lesson works by hand."""
    waiting = [Request("A", [1, 2], 4), Request("B", [3, 4], 4), Request("C", [5], 2)]
    running: list[Request] = []
    steps: list[tuple[list[Request], list[Request]]] = []
    allocator = BlockAllocator(4)
    while True:
        schedule(waiting, running, allocator, batch_size=2, block_size=2)
        if not running:
            return steps
        steps.append(deepcopy((running, waiting)))
        for request in running:
            request.advance(0)


def scheduler_run() -> Canvas:
    """Six steps in a pool of four blocks. A and B fill the pool by step 3. In step 4, B is preempted so that A can
    grow. In step 5, A has retired, B is computed again from its first token, and C is admitted."""
    canvas = Canvas("Three requests, two places, and a pool of four blocks", height=342)
    decisions = ["admit A and B", "a new block each", "no change", "preempt B,\na new block for A"]
    decisions += ["retire A,\nadmit B and C", "retire B"]
    canvas.text(16, 50, "step", "faint", align="left", size=11)
    canvas.text(54, 50, "the scheduler's work", "faint", align="left", size=11)
    canvas.text(498, 50, "waiting", "faint", size=11)
    for block in range(4):
        canvas.text(219 + 71 * block, 50, f"block {block}", "faint", size=11)
    for index, (decision, (running, waiting)) in enumerate(zip(decisions, _small_run(), strict=True)):
        y = 68 + 40 * index
        cells = [_EMPTY] * 8
        for request in running:
            for position in range(len(request.tokens)):
                style = "blue" if position < request.cached else "orange"
                cells[slot_of(request.table, position, 2)] = (f"{request.name}{position}", style)
        canvas.line((16, y - 8), (524, y - 8), style="faint", weight=0.5)
        canvas.text(28, y + 12, str(index + 1), bold=True)
        canvas.text(54, y + 12, decision, "red" if "preempt" in decision else "plain", align="left")
        _blocks(canvas, 188, y, cells, 2, 31, 9)
        canvas.text(498, y + 12, ", ".join(request.name for request in waiting))
    canvas.legend(16, 322, orange="fed in this step", blue="cached earlier", faint="empty slot")
    return canvas


def preemption() -> Canvas:
    """B has five tokens, and four of them are cached. Preemption discards the keys and values, and keeps the ids.
    When B is admitted again, one prefill computes all five tokens, and the reply goes on where it stopped."""
    canvas = Canvas("Preemption discards the keys and values, and keeps the ids", height=280)
    words = ["Good", " morning", "!", " How", " can"]
    canvas.text(16, 82, "B's ids, always kept", align="left")
    ids = canvas.tokens(160, 70, words)
    canvas.bracket(ids[0], ids[1], "prompt", above=True)
    canvas.bracket(ids[2], ids[-1], "reply so far", above=True)
    canvas.line((16, 108), (524, 108), style="faint")
    moments = [
        ("cache after step 3", words[:4], "blue", "cached = 4"),
        ("step 4: preempted", words[:4], "red", "cached = 0"),
        ("step 5: admitted", words, "orange", ""),
    ]
    for index, (name, held, style, note) in enumerate(moments):
        y = 122 + 40 * index
        canvas.text(16, y + 12, name, align="left")
        boxes = canvas.tokens(160, y, held, style)
        canvas.text(400, y + 12, note, style, align="left", code=True)
    following = canvas.tokens(430, 202, [" I"], "green")[0]
    canvas.arrow(boxes[-1].right, following.left)
    canvas.legend(16, 258, blue="cached", red="discarded", orange="fed in one prefill", green="next token")
    return canvas
