"""Lesson 09's figures."""

from typing import Any

import numpy as np

from helpers.course.figures.canvas import STYLES, Canvas

# The lesson's worked example: SmolLM2-135M in fp32, on an imaginary machine whose numbers divide evenly.
_WEIGHTS = 135e6
_STEP_BYTES = 4 * _WEIGHTS
_BANDWIDTH = 54e9
_FLOPS = 270e9

_COMPUTE_LIMIT = _FLOPS / (2 * _WEIGHTS)
_TOKENS_PER_GB = np.array([1, 500])  # The ends of the roofline's horizontal axis.


def memory_and_caches() -> Canvas:
    """The weights lie in memory, and reach the processor's cores through its caches. Drawn to scale, 30 MB of caches
    hold a small part of 540 MB of weights, so every call of the model reads the weights from memory again."""
    canvas = Canvas("The weights don't fit in the processor, so every call fetches them", height=288)
    memory = canvas.box(16, 44, 140, 120)
    canvas.text(memory.centre[0], 60, "memory", bold=True)
    canvas.box(28, 78, 116, 72, "the weights\n540 MB", "purple")
    processor = canvas.box(290, 44, 234, 120)
    canvas.text(processor.centre[0], 60, "processor", bold=True)
    caches = canvas.box(302, 90, 80, 48, "caches\n30 MB", "blue")
    cores = canvas.box(420, 90, 92, 48, "cores: they\nmultiply, add", "orange")
    canvas.arrow((144, 114), caches.left, style="purple", weight=2)
    canvas.arrow(caches.right, cores.left, style="purple", weight=2)
    canvas.text(223, 98, "bandwidth", "purple", bold=True)
    canvas.text(223, 131, "bytes a second", "purple")

    canvas.text(16, 192, "The two sizes, to scale:", align="left")
    scale = 440 / 540
    for y, name, megabytes, style in [(210, "weights", 540, "purple"), (246, "caches", 30, "blue")]:
        canvas.text(76, y + 13, name, align="right")
        canvas.box(84, y, megabytes * scale, 26, style=style)
    canvas.text(304, 223, "540 MB")
    canvas.text(116, 259, "30 MB: later weights push the earlier ones out", align="left")
    return canvas


def one_product() -> Canvas:
    """A matrix of six weights times the vector 2, 1, 3 gives 4 and 13. Each weight is read once, multiplied once and
    added once, which makes 24 bytes and 12 operations."""
    weights, vector = np.array([[1, 2, 0], [3, 1, 2]]), np.array([2, 1, 3])
    canvas = Canvas("Each weight is read once, multiplied once and added once", height=250)
    canvas.text(16, 60, "one token", "blue", align="left")
    canvas.matrix(90, 46, [vector.tolist()], cell=(34, 28), style="blue")
    canvas.text(16, 122, "weights", "purple", align="left")
    rows = canvas.matrix(90, 94, weights.tolist(), cell=(34, 28), style="purple")
    results = canvas.matrix(474, 94, (weights @ vector)[:, None].tolist(), cell=(44, 28), style="green")
    canvas.text(496, 80, "result", "green")
    canvas.text(336, 80, "a running total, from 0", "orange")
    for row, boxes, (result,) in zip(weights, rows, results, strict=True):
        terms = " + ".join(f"{weight}×{value}" for weight, value in zip(row, vector, strict=True))
        total = canvas.box(240, boxes[0].y + 2, 192, 24, f"0 + {terms}", "orange", code=True)
        canvas.arrow(boxes[-1].right, total.left)
        canvas.arrow(total.right, result.left)
    canvas.bracket(rows[1][0], rows[1][-1], f"{weights.size} weights of 4 bytes", "purple")
    canvas.text(141, 192, f"{4 * weights.size} bytes", "purple", bold=True)
    canvas.bracket(total, total, f"{weights.size} multiplications, {weights.size} additions", "orange")
    canvas.text(336, 192, f"{2 * weights.size} operations", "orange", bold=True)
    canvas.text(16, 226, "For a matrix of any size in fp32: 4 bytes and 2 operations for each weight.", align="left")
    return canvas


def step_times() -> Canvas:
    """Reading the weights takes 10 ms whether a step feeds 1, 4, 10 or 20 tokens. The arithmetic takes 1 ms for each
    token, so it is the slower job only above 10 tokens. The limits are 100, 400, 1,000 and 1,000 tokens a second."""
    canvas = Canvas("More tokens in a step: the reading stays, and the arithmetic grows", height=330)
    counts = [1, 4, 10, 20]
    axes = canvas.plot(72, 66, 320, 210, "time on the imaginary machine (ms)", "tokens in the step")
    canvas.text(466, 54, "limit\n(tokens a second)", "green")
    for row, tokens in enumerate(counts):
        reading, arithmetic = _STEP_BYTES / _BANDWIDTH, tokens / _COMPUTE_LIMIT
        for offset, seconds, name in [(-0.18, reading, "purple"), (0.18, arithmetic, "orange")]:
            look = STYLES[name]
            axes.barh(row + offset, 1000 * seconds, 0.32, fc=look.fill, ec=look.edge, ls=look.dashes)
            axes.text(1000 * seconds + 0.4, row + offset, f"{1000 * seconds:.0f}", size=11, va="center")
        limit = tokens / max(reading, arithmetic)
        canvas.text(466, 66 + (row + 0.5) * 210 / len(counts), f"{limit:,.0f}", "green", bold=True)
    axes.set(yticks=range(len(counts)), yticklabels=counts, ylim=(3.5, -0.5), xlim=(0, 22), xticks=range(0, 21, 5))
    canvas.legend(72, 48, purple="reading the weights", orange="arithmetic")
    return canvas


def _roofline_axes(canvas: Canvas, x: float, y: float, width: float, height: float) -> Any:
    axes = canvas.plot(x, y, width, height, "tokens for each GB read", "speed (tokens a second)")
    axes.set(xscale="log", yscale="log", xlim=_TOKENS_PER_GB, ylim=(30, 5000))
    axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    axes.set_yticks([100, 1000], ["100", "1,000"])
    axes.minorticks_off()
    return axes


def _memory_limit(tokens_per_gb: Any) -> Any:
    return tokens_per_gb * _BANDWIDTH / 1e9


def _step_point(tokens: int) -> tuple[float, float]:
    """Where a step that feeds `tokens` lies, if the step runs at its limit."""
    tokens_per_gb = tokens / _STEP_BYTES * 1e9
    return tokens_per_gb, min(_memory_limit(tokens_per_gb), _COMPUTE_LIMIT)


def two_lines() -> Canvas:
    """Two plots of speed against tokens for each GB read. The memory line rises: it allows 100 tokens a second for a
    step of 1 token, and 400 for a step of 4. The compute line is flat, at 1,000 tokens a second."""
    canvas = Canvas("Each job sets a limit of its own", height=310)
    canvas.text(168, 48, "1. The memory line", "purple", bold=True)
    memory = _roofline_axes(canvas, 78, 66, 180, 190)
    memory.plot(_TOKENS_PER_GB, _memory_limit(_TOKENS_PER_GB), color=STYLES["purple"].edge, lw=2)
    for tokens, label in [(1, "1 token: 100"), (4, "4 tokens: 400")]:
        across, up = _step_point(tokens)
        memory.plot(across, up, "o", color=STYLES["purple"].ink)
        memory.text(across * 1.4, up * 0.92, label, size=11, va="center")
    canvas.text(434, 48, "2. The compute line", "orange", bold=True)
    compute = _roofline_axes(canvas, 344, 66, 180, 190)
    compute.axhline(_COMPUTE_LIMIT, color=STYLES["orange"].edge, lw=2, ls="--")
    compute.text(22, _COMPUTE_LIMIT * 1.25, "1,000 for any step", size=11, ha="center")
    return canvas


def roofline() -> Canvas:
    """The lower of the two lines makes a roof, which rises and then is flat from 10 tokens a step. Decode, with one
    token, lies on the slope at 100 tokens a second. A prefill of 128 tokens lies on the flat part, at 1,000."""
    canvas = Canvas("3. Both lines: the lower one is the limit", height=350)
    axes = _roofline_axes(canvas, 78, 44, 440, 254)
    ridge = _COMPUTE_LIMIT / _memory_limit(1)
    slope, flat = np.array([_TOKENS_PER_GB[0], ridge]), np.array([ridge, _TOKENS_PER_GB[1]])
    for span, limits, name in [(slope, _memory_limit(slope), "purple"), (flat, [_COMPUTE_LIMIT] * 2, "orange")]:
        axes.fill_between(span, limits, 30, color=STYLES[name].fill, lw=0)
        axes.plot(span, limits, color=STYLES[name].edge, lw=2.5)
    unused = {"color": STYLES["faint"].edge, "ls": ":"}
    axes.plot(flat, _memory_limit(flat), **unused)
    axes.plot(slope, [_COMPUTE_LIMIT] * 2, **unused)
    for tokens in (1, 10, 128):
        axes.plot(*_step_point(tokens), "o", color=STYLES["plain"].ink)
    axes.text(2.1, 90, "decode: 1 token", size=12, va="center")
    axes.text(ridge * 0.95, 1200, "10 tokens", size=12, ha="right")
    axes.text(480, 1200, "prefill: 128 tokens", size=12, ha="right")
    axes.text(1.15, 3000, "No step can be above the roof.", size=12, color=STYLES["faint"].ink)
    axes.text(5, 40, "memory-bound", size=12, ha="center", weight="bold", color=STYLES["purple"].ink)
    axes.text(96, 40, "compute-bound", size=12, ha="center", weight="bold", color=STYLES["orange"].ink)
    return canvas


def graph_break() -> Canvas:
    """Three ways to run tensor operations. Without compiling, Python starts each operation. With one graph, Python
    starts them all in one call. With a graph break, Python must wait for a value and then start a second graph."""
    canvas = Canvas("A graph takes Python out from between the operations", height=330)
    styles = {"Python": "blue", "Python: if": "red"}
    runs = {
        "double_and_add, not compiled": ["Python", "mul", "Python", "add", "Python", "relu"],
        "double_and_add, compiled: a call runs one graph": ["Python", "mul add relu"],
        "with_a_branch, compiled: a call runs two graphs": ["Python", "mul sum gt", "Python: if", "add"],
    }
    for row, (name, labels) in enumerate(runs.items()):
        x, y = 16.0, 66 + 72 * row
        canvas.text(16, y - 14, name, align="left")
        for label in labels:
            style = styles.get(label, "orange")
            box = canvas.box(x, y, 8 * len(label) + 32, 28, label, style, code=True)
            x += box.width + 3
            if style == "red":
                canvas.bracket(box, box, "the graph break", "red")
    canvas.arrow((16, 284), (524, 284))
    canvas.text(524, 271, "time (not to scale)", align="right", size=11)
    canvas.legend(16, 308, blue="overhead", orange="tensor operations", red="Python waits for a tensor's value")
    return canvas


def static_cache() -> Canvas:
    """A cache of six slots holds two old tokens, takes two new tokens at positions 2 and 3, and has two unused slots.
    The mask has a row for each new token and a column for each slot. The query at position 2 may see slots 0 to 2,
    and the query at position 3 may see slots 0 to 3."""
    canvas = Canvas("The cache keeps its shape, and the mask hides the unused slots", height=280)
    slots, positions, words = 6, [2, 3], ["Once", "·upon", "·a", "·time"]
    left, cell = 152, (62, 28)
    held = [words + ["junk"] * (slots - len(words))]
    styles = ["blue", "blue", "orange", "orange", "faint", "faint"]
    names = [f"slot {slot}" for slot in range(slots)]
    (cache,) = canvas.matrix(left, 62, held, cell, ["keys and values of"], names, lambda _, slot: styles[slot])
    for first, label in [(0, "already cached"), (2, "written now"), (4, "not in use")]:
        canvas.bracket(cache[first], cache[first + 1], label, styles[first])
    mask = [[slot <= position for slot in range(slots)] for position in positions]
    queries = [f"query at position {position}" for position in positions]
    canvas.text(16, 157, "The mask", align="left", bold=True)
    canvas.matrix(left, 168, mask, cell, queries, names, lambda row, slot: "green" if mask[row][slot] else "faint")
    canvas.legend(left, 252, green="may see", faint="hidden")
    return canvas
