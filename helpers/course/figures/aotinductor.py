"""Lesson 10's figures."""

from helpers.course.figures.canvas import Canvas
from helpers.course.widgets.page import visible

_PROMPT = ["The", " capital", " of", " France", " is"]


def recorded() -> Canvas:
    """The toy module's Python beside its exported program. The line that adds 1 to the count is not in the program.
    The length and the count, which were Python numbers, are the constants 3 and 1 in the program."""
    canvas = Canvas("An export keeps the tensor operations, and freezes Python's numbers", height=250)
    canvas.text(121, 50, "the module, in Python", bold=True)
    canvas.text(424, 50, "the program", bold=True)
    lines = [
        ("self.calls += 1", "not recorded", "faint"),
        ("total = x.sum()", "sum_1 = sum(x)", "blue"),
        ("mean = total / x.shape[0]", "div = div(sum_1, 3)", "red"),
        ("return mean + self.calls", "add = add(div, 1)", "red"),
    ]
    for row, (python, operation, style) in enumerate(lines):
        source = canvas.box(16, 66 + 36 * row, 210, 28, python, code=True)
        result = canvas.box(324, source.y, 200, 28, operation, style, code=style != "faint")
        canvas.arrow(source.right, result.left, style=style)
    canvas.text(275, 68, "export", size=11)
    canvas.legend(16, 226, blue="recorded", red="recorded with a frozen number", faint="Python only")
    return canvas


def frozen_position() -> Canvas:
    """Five tokens are fed one at a time. In Python, each token goes to its own slot of the cache. In the exported
    program, every token goes to slot 0 and overwrites the one before, so the model sees only the last token."""
    canvas = Canvas("With the position frozen at 0, every token lands in slot 0", height=340)
    for y, frozen in [(48, False), (196, True)]:
        title = "Exported: the position is always 0" if frozen else "In Python: the position counts 0, 1, 2, 3, 4"
        canvas.text(16, y, title, align="left")
        canvas.text(52, y + 28, "fed", align="right")
        canvas.text(52, y + 94, "cache", align="right")
        fed = canvas.tokens(60, y + 16, _PROMPT, "orange", width=70)
        held = [_PROMPT[-1], "", "", "", ""] if frozen else _PROMPT
        slots = canvas.tokens(60, y + 82, held, ["blue" if word else "faint" for word in held], width=70)
        for index, (token, slot) in enumerate(zip(fed, slots, strict=True)):
            canvas.text(slot.centre[0], y + 118, f"slot {index}", "faint", size=11)
            if frozen:
                x, level = token.centre[0], y + 56
                canvas.arrow(token.bottom, (x, level), (slots[0].centre[0], level), slots[0].top, style="red")
            else:
                canvas.arrow(token.bottom, slot.top)
        canvas.text(490, y + 70, "next token", size=11)
        (answer,) = canvas.tokens(458, y + 82, [" the" if frozen else " Paris"], "red" if frozen else "green", width=64)
        canvas.arrow(slots[-1].right, answer.left)
    return canvas


def one_step() -> Canvas:
    """Python keeps the loop, the position and the cache. It passes the token Paris, the start position 5 and the cache
    to the exported step. The step writes slot 5 of the cache and returns logits, from which Python chooses a token."""
    canvas = Canvas("The step remembers nothing: whatever changes is an argument", height=290)
    canvas.box(16, 40, 330, 234)
    canvas.text(28, 58, "in Python: the loop", align="left", bold=True)
    step = canvas.box(424, 40, 100, 234, "exported:\none step\n\nthe weights\nand the\noperations", "purple")
    for y, name in [(92, "ids"), (132, "start"), (172, "cache"), (240, "logits")]:
        canvas.text(385, y - 11, name, code=True)
    canvas.text(28, 92, "the new token", align="left")
    (ids,) = canvas.tokens(274, 80, [" Paris"], "orange", width=60)
    canvas.text(28, 132, "its position", align="left")
    (start,) = canvas.tokens(274, 120, [5], "orange", width=60)
    cached = canvas.tokens(30, 160, _PROMPT, "blue")
    canvas.bracket(cached[0], cached[-1], "slots 0 to 4", "blue")
    (free,) = canvas.tokens(274, 160, [""], "faint", width=60)
    canvas.text(304, 204, "slot 5: to\nbe written", "faint", size=11)
    for argument in (ids, start, free):
        canvas.arrow(argument.right, (step.x, argument.centre[1]))
    canvas.text(28, 240, "choose a token, then stop or go on", align="left")
    (chosen,) = canvas.tokens(274, 228, ["."], "green", width=60)
    canvas.arrow((step.x, 240), chosen.right, style="green")
    return canvas


def mirrored() -> Canvas:
    """The example is a tuple of a tensor and a pair of tensors. Under it, dynamic_shapes has the same brackets, with a
    dict under the tensor whose axis 0 is dynamic, and None under each of the two frozen tensors."""
    canvas = Canvas("dynamic_shapes has the same brackets as the example", height=220)
    columns = [
        (44, 264, "images", '{0: Dim("batch", min=1, max=64)}', "orange"),
        (346, 64, "mean", "None", "blue"),
        (428, 64, "std", "None", "blue"),
    ]
    for x, width, tensor, entry, style in columns:
        above = canvas.box(x, 64, width, 28, tensor, code=True)
        below = canvas.box(x, 140, width, 28, entry, style, code=True)
        canvas.arrow(above.bottom, below.top, style=style)
    for y, name in [(78, "example"), (154, "dynamic_shapes")]:
        canvas.text(16, y - 28, name, align="left", code=True)
        for x, mark in [(30, "("), (316, ","), (336, "("), (418, ","), (502, ")"), (516, ")")]:
            canvas.text(x, y, mark, size=18, code=True)
    canvas.legend(16, 196, orange="axis 0 may have any size from 1 to 64", blue="every axis is frozen")
    return canvas


def gaps_in_memory() -> Canvas:
    """A column of a table lies in every second place of memory. Torch skips the gaps, and reads The capital of France
    is. The package reads the first five places, and gets The The capital The of."""
    canvas = Canvas("The package reads five neighbouring places, gaps included", height=290)
    memory = [word for pair in zip(_PROMPT, [_PROMPT[0]] * 5, strict=True) for word in pair]
    readers = [
        (52, "torch reads every second place", range(0, 10, 2), "green"),
        (160, "the package reads the first five places", range(5), "red"),
    ]
    for y, name, places, style in readers:
        canvas.text(16, y, name, align="left")
        boxes = canvas.tokens(16, y + 14, memory, ["blue", "faint"] * 5)
        for place in places:
            (read,) = canvas.tokens(boxes[place].x, y + 58, [memory[place]], style)
            canvas.arrow(boxes[place].bottom, read.top, style=style)
    canvas.legend(16, 268, blue="the column, in memory", faint="the gaps: the other column")
    return canvas


def cpu_features() -> Canvas:
    """A package uses the CPU features avx2 and fma. It runs on a CPU with exactly those, and on a CPU that also has
    avx512_f. It can't run on a CPU that has avx2 and sse4a but lacks fma."""
    canvas = Canvas("A CPU must have every feature that the package may use", height=230)
    features, needed = ["avx2", "fma", "avx512_f", "sse4a"], {"avx2", "fma"}
    machines = {"CPU A has": needed, "CPU B has": needed | {"avx512_f"}, "CPU C has": {"avx2", "sse4a"}}
    canvas.text(136, 60, "the manifest lists", align="right")
    canvas.tokens(144, 48, features[: len(needed)], "purple", width=70)
    for row, (name, present) in enumerate(machines.items()):
        y = 96 + 34 * row
        canvas.text(136, y + 12, name, align="right")
        for column, feature in enumerate(features):
            if feature in present:
                canvas.tokens(144 + 73 * column, y, [feature], "blue" if feature in needed else "faint", width=70)
            elif feature in needed:
                canvas.box(144 + 73 * column, y, 70, 24, "missing", "red")
        runs = needed <= present
        canvas.text(450, y + 12, "runs" if runs else "can't run", "green" if runs else "red", align="left", bold=True)
    canvas.legend(144, 210, blue="needed and present", faint="extra, and harmless")
    return canvas


def three_calls() -> Canvas:
    """Three calls of the package share one cache. The first feeds five tokens at start 0, and Paris is chosen. The
    second feeds Paris at start 5, and a full stop is chosen. The third feeds the full stop at start 6."""
    canvas = Canvas("Each call starts at the first slot that is not yet filled", height=222)
    text = [*_PROMPT, " Paris", ".", " Paris"]
    canvas.text(82, 52, "start", code=True)
    canvas.text(496, 52, "chosen")
    for row, (name, start, end) in enumerate([("prefill", 0, 5), ("decode", 5, 6), ("decode", 6, 7)]):
        y = 68 + 38 * row
        canvas.text(16, y + 12, name, align="left")
        canvas.text(82, y + 12, str(start), bold=True)
        styles = ["blue"] * start + ["orange"] * (end - start) + ["faint"] * (7 - end)
        x = 122.0
        for slot, style in enumerate(styles):
            label = "" if style == "faint" else visible(text[slot])
            box = canvas.box(x, y, 7.3 * len(text[slot]) + 10, 24, label, style, code=True)
            x += box.width + 3
            if row == 0:
                canvas.text(box.centre[0], 52, "slot 0" if slot == 0 else str(slot), "faint", size=11)
        (chosen,) = canvas.tokens(468, y, [text[end]], "green", width=56)
        canvas.arrow(box.right, chosen.left)
    canvas.legend(16, 204, blue="already in the cache", orange="fed in this call", faint="not in use")
    return canvas
