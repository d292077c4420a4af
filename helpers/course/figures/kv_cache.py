"""Lesson 04's figures."""

import math
from collections.abc import Sequence

import numpy as np

from helpers.course.figures.canvas import Canvas, Point

WORDS = ["The", "cat", "ate", "its"]
LAST_QUERY = np.array([2, 0])
KEYS = np.array([[0, 0], [2, 0], [0, 2], [0, 1]])
VALUES = np.array([[1, 1], [8, 0], [0, 8], [2, 2]])

DOT_PRODUCTS = KEYS @ LAST_QUERY
SCORES = DOT_PRODUCTS / math.sqrt(len(LAST_QUERY))
WEIGHTS = np.exp(SCORES) / np.exp(SCORES).sum()
RESULT = WEIGHTS @ VALUES


def _vector(numbers: np.ndarray, form: str = "d") -> str:
    return "[" + ", ".join(format(number, form) for number in numbers) + "]"


def _is_new(row: int, column: int) -> str:
    return "orange" if row == len(WORDS) - 1 else "blue"


def one_query() -> Canvas:
    """The query of "its" is scored against the keys of "The", "cat", "ate" and "its". The key of "cat" gets a weight
    of 0.85, so the result, [6.95, 0.55], is close to the value of "cat", which is [8, 0]."""
    canvas = Canvas("One new token needs its own query, and every key and value", height=306)
    canvas.text(194, 56, 'query of "its"', align="right")
    query = canvas.box(202, 44, 64, 24, _vector(LAST_QUERY), "orange", code=True)
    canvas.arrow(query.bottom, (query.centre[0], 88))

    canvas.matrix(76, 112, [[_vector(key)] for key in KEYS], (64, 24), rows=WORDS, columns=["key"], style=_is_new)
    steps = [[str(dot), f"{score:.2f}"] for dot, score in zip(DOT_PRODUCTS, SCORES, strict=True)]
    canvas.matrix(196, 112, steps, (76, 24), columns=["query · key", "÷ √2"])
    shades = [[weight] for weight in WEIGHTS]
    weights = canvas.matrix(348, 112, [[f"{w:.2f}"] for w in WEIGHTS], (76, 24), (), ["softmax"], "green", shades)
    values = canvas.matrix(456, 112, [[_vector(value)] for value in VALUES], (64, 24), columns=["value"], style=_is_new)
    for row in weights:
        height = row[0].centre[1]
        canvas.arrow((146, height), (190, height))
        canvas.text(440, height, "×")

    canvas.bracket(weights[-1][0], values[-1][0], "add the four products")
    canvas.box(374, 244, 120, 26, _vector(RESULT, ".2f"), "green", code=True)
    canvas.text(366, 257, 'result for "its"', align="right")
    canvas.legend(16, 286, blue="from earlier tokens", orange="from the new token")
    return canvas


def _draw_mask(canvas: Canvas, x: float, cached: int, call: str) -> None:
    """The mask's rows from `cached` on, each at the height that it has in the whole triangle."""
    visible = [[key <= query for key in range(len(WORDS))] for query in range(cached, len(WORDS))]

    def style(row: int, column: int) -> str:
        if not visible[row][column]:
            return "faint"
        return "blue" if column < cached else "orange"

    canvas.text(x + 96, 50, call, code=True)
    for column, word in enumerate(WORDS):
        canvas.text(x + 48 * column + 24, 93, word, size=11)
    canvas.text(x + 96, 75, "keys", "faint", size=11)
    canvas.text(x - 6, 93, "queries", "faint", align="right", size=11)
    canvas.matrix(x, 104 + 26 * cached, visible, (48, 26), rows=WORDS[cached:], style=style)


def mask_rows() -> Canvas:
    """With no cache, the mask of four tokens is a triangle of four rows. With "The" and "cat" cached, only "ate" and
    "its" have queries, so the mask is the last two rows of the same triangle, and still has four columns."""
    canvas = Canvas("With a cache, the mask is the last rows of the triangle", height=250)
    _draw_mask(canvas, 66, cached=0, call="cached=0, new=4")
    _draw_mask(canvas, 330, cached=2, call="cached=2, new=2")
    canvas.text(426, 129, "cached tokens have\nno queries, so no rows", "faint", size=11)
    canvas.arrow((264, 182), (298, 182))
    canvas.legend(16, 232, blue="sees a cached key", orange="sees a new key", faint="hidden")
    return canvas


def _draw_stack(canvas: Canvas, x: float, y: float, heads: int) -> None:
    """One grid of queries for each head, with the first head in front."""
    for depth in reversed(range(heads)):
        canvas.matrix(x + 8 * depth, y - 8 * depth, [["", ""]] * len(WORDS), (20, 18), style="orange")


def four_axes() -> Canvas:
    """One query has shape [2]. The queries of four tokens have shape [4, 2], those of three heads [3, 4, 2], and those
    of two texts [2, 3, 4, 2]. The axes are batch, head, new and head_dim."""
    canvas = Canvas("Each new axis goes in front, and holds more of the same", height=246)
    canvas.matrix(42, 150, [["", ""]], (20, 18), style="orange")
    canvas.matrix(156, 96, [["", ""]] * len(WORDS), (20, 18), rows=WORDS, style="orange")
    _draw_stack(canvas, 268, 96, heads=3)
    _draw_stack(canvas, 388, 96, heads=3)
    _draw_stack(canvas, 456, 96, heads=3)
    stages = [
        (62, "one query", "[2]", "head_dim"),
        (172, "4 tokens", "[4, 2]", "new"),
        (296, "3 heads", "[3, 4, 2]", "head"),
        (450, "2 texts", "[2, 3, 4, 2]", "batch"),
    ]
    for x, caption, shape, axis in stages:
        canvas.text(x, 56, caption)
        canvas.text(x, 190, shape, code=True)
        canvas.text(x, 210, "first axis:", "faint", size=11)
        canvas.text(x, 226, axis, "orange", code=True)
    return canvas


def shared_heads() -> Canvas:
    """Nine heads each have their own queries. Heads 0 to 2 read kv head 0, heads 3 to 5 read kv head 1, and heads 6 to
    8 read kv head 2, so the cache holds three sets of keys and values in place of nine."""
    canvas = Canvas("Three neighbouring heads share one kv head", height=190)
    canvas.text(16, 70, "queries of\neach head", align="left")
    canvas.text(16, 152, "keys and\nvalues", align="left")
    for kv_head in range(3):
        left = 100 + 146 * kv_head
        heads = canvas.tokens(left, 58, range(3 * kv_head, 3 * kv_head + 3), "orange", width=42)
        shared = canvas.box(left, 134, 132, 36, f"kv head {kv_head}", "blue")
        for place, head in enumerate(heads):
            canvas.arrow(head.bottom, (shared.top[0] + 24 * (place - 1), shared.y))
    return canvas


def cache_step() -> Canvas:
    """The cache holds the keys and values of "The", "cat" and "ate". The new token, "its", appends its key and its
    value. Its query then reads all four rows, and gives the same result as before, [6.95, 0.55]."""
    canvas = Canvas("One step with a cache: append, and then attend", height=300)
    rows = [[_vector(key), _vector(value)] for key, value in zip(KEYS, VALUES, strict=True)]
    canvas.text(114, 52, "the cache before the step")
    before = canvas.matrix(50, 88, rows[:-1], (64, 24), rows=WORDS[:-1], columns=["keys", "values"], style="blue")
    canvas.text(334, 52, "the cache after the step")
    after = canvas.matrix(270, 88, rows, (64, 24), rows=WORDS, columns=["keys", "values"], style=_is_new)
    canvas.arrow((before[1][1].right[0] + 6, 124), (234, 124), style="blue")
    canvas.text(208, 110, "kept", "blue")

    canvas.text(262, 226, 'computed for the new token, "its":', align="right")
    own = canvas.matrix(270, 214, rows[-1:], (64, 24), style="orange")
    for cell, place in zip(own[0], after[-1], strict=True):
        canvas.arrow(cell.top, place.bottom, style="orange")
    query = canvas.box(444, 214, 64, 24, _vector(LAST_QUERY), "orange", code=True)
    for box, name in zip([*own[0], query], ["key", "value", "query"], strict=True):
        canvas.text(box.centre[0], 250, name, size=11)

    attend = canvas.box(436, 120, 80, 32, "attend")
    canvas.arrow((404, 136), attend.left)
    canvas.arrow(query.top, attend.bottom, style="orange")
    result = canvas.box(428, 66, 96, 26, _vector(RESULT, ".2f"), "green", code=True)
    canvas.arrow(attend.top, result.bottom)
    canvas.legend(16, 280, blue="computed at earlier steps", orange="computed now", green="result")
    return canvas


def _on_circle(centre: Point, radius: float, degrees: float) -> Point:
    angle = math.radians(degrees)
    return centre[0] + radius * math.cos(angle), centre[1] - radius * math.sin(angle)


def rotating_pair() -> Canvas:
    """A query and a key both start as [1, 0], and rotate by 30 degrees for each position. At positions 3 and 1 they are
    60 degrees apart, and their dot product is 0.5. At positions 5 and 3 it is 0.5 again. At positions 4 and 1 they are
    90 degrees apart, and it is 0."""
    canvas = Canvas("Two arrows start at 0°: the same distance gives the same angle", height=310)
    step, radius = 30, 54
    for x, query_at, key_at in [(98, 3, 1), (270, 5, 3), (442, 4, 1)]:
        centre = (x, 178)
        canvas.text(x, 52, f"query at position {query_at}", "orange")
        canvas.text(x, 70, f"key at position {key_at}", "blue")
        canvas.circle(centre, radius, style="faint")
        canvas.line(centre, _on_circle(centre, radius, 0), dashed=True)
        canvas.text(x + radius + 11, centre[1], "0°", "faint", size=11)
        for position, style in [(query_at, "orange"), (key_at, "blue")]:
            canvas.arrow(centre, _on_circle(centre, radius, step * position), style=style, weight=2)
            canvas.text(*_on_circle(centre, radius + 17, step * position), f"{step * position}°", style)
        arc = [_on_circle(centre, 22, degrees) for degrees in range(step * key_at, step * query_at + 1)]
        canvas.line(*arc, style="green", weight=2)
        between = step * (query_at - key_at)
        canvas.text(x, 252, f"{query_at - key_at} positions apart")
        canvas.text(x, 270, f"angle between: {between}°", "green")
        canvas.text(x, 288, f"dot product: {math.cos(math.radians(between)):.1f}", bold=True)
    return canvas


def _draw_call(canvas: Canvas, y: float, phase: str, tokens: Sequence[str], cached: int) -> None:
    """One call to the decoder. The last of `tokens` is the one that is chosen."""
    *text, chosen = tokens
    canvas.text(16, y + 12, phase, align="left")
    row = canvas.tokens(72, y, text, ["blue"] * cached + ["orange"] * (len(text) - cached))
    start = row[-1].right[0]
    canvas.arrow((start + 4, y + 12), (start + 32, y + 12))
    canvas.tokens(start + 36, y, [chosen], "green")


def prefill_and_decode() -> Canvas:
    """Prefill feeds the five tokens of "The capital of France is", and " Paris" is chosen. The first decode step feeds
    only " Paris", and "." is chosen. The second feeds only ".". All the earlier tokens are in the cache."""
    canvas = Canvas("Three calls write three tokens, and no token is fed twice", height=200)
    tokens = ["The", " capital", " of", " France", " is", " Paris", ".", " Paris"]
    _draw_call(canvas, 46, "prefill", tokens[:6], cached=0)
    _draw_call(canvas, 86, "decode", tokens[:7], cached=5)
    _draw_call(canvas, 126, "decode", tokens, cached=6)
    canvas.legend(16, 178, blue="in the cache", orange="fed in this call", green="chosen from the logits")
    return canvas
