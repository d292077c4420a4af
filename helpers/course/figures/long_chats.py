"""Lesson 05's figures."""

from collections.abc import Callable

from helpers.course.figures.canvas import Canvas
from helpers.text.window import first_kept_turn

TURN_LENGTH = 3
BUDGET = 18


def repeated_prefill() -> Canvas:
    """With a new cache for each turn, four turns compute 1, 2, 3 and 4 turns of text, which is 10 in all. With a kept
    cache, each turn computes only its own text, which is 4 in all."""
    canvas = Canvas("A new cache makes every turn compute the earlier turns again", height=240)
    turns = range(1, 5)
    for x, heading, earlier in [(72, "a new cache for each turn", "orange"), (312, "one cache, kept", "blue")]:
        canvas.text(x, 50, heading, align="left")
        computed = 0
        for turn in turns:
            styles = [earlier] * (turn - 1) + ["orange"]
            canvas.tokens(x, 38 + 28 * turn, [f"day{day}" for day in turns[:turn]], styles, width=48)
            computed += styles.count("orange")
        canvas.text(x, 192, f"{computed} days of text computed", "orange", align="left")
    for turn in turns:
        canvas.text(16, 50 + 28 * turn, f"turn {turn}", align="left")
    canvas.legend(16, 220, orange="computed in this turn", blue="read from the cache")
    return canvas


def common_prefix() -> Canvas:
    """The cached text and the new prompt differ only in "France" and "Italy". The tokens before that word can be
    reused. The tokens after it have the same ids, but their cached keys and values were computed from "France"."""
    canvas = Canvas("One changed token makes all the later keys and values stale", height=250)
    start, end = [" the", " capital", " of"], ["?", "\n", "<", " bot", ">", ":"]
    rows = []
    for y, name, country, style in [(92, "cache", " France", "red"), (138, "prompt", " Italy", "orange")]:
        canvas.text(16, y + 12, name, align="left")
        canvas.text(76, y + 12, "…")
        shared = canvas.tokens(88, y, start, "blue")
        changed = canvas.tokens(shared[-1].right[0] + 3, y, [country], style, width=62)
        later = canvas.tokens(changed[0].right[0] + 3, y, end, style, width=34)
        rows.append((shared, changed[0], later))
    (_, france, stale), (shared, italy, later) = rows
    for token in stale:
        canvas.line(france.top, (france.top[0], 70), (token.top[0], 70), style="red")
        canvas.arrow((token.top[0], 70), token.top, style="red")
    canvas.text(380, 54, 'these tokens attended to "France"', "red")
    canvas.bracket(shared[0], shared[-1], "common prefix", "blue")
    canvas.bracket(italy, later[-1], "must be computed", "orange")
    canvas.legend(16, 228, blue="reusable", red="stale", orange="new work")
    return canvas


def crop_and_feed() -> Canvas:
    """The cache holds ids 1, 2, 3 and 4, and the new prompt is 1, 2, 9, 4, 5. Cropping leaves 1 and 2. Feeding 9, 4 and
    5 then makes the cache hold the whole prompt."""
    canvas = Canvas("To reach the prompt [1, 2, 9, 4, 5], crop first and then feed", height=196)
    stages = [
        ("the cache at first", [1, 2, 3, 4], "red"),
        ("after cropping to 2 tokens", [1, 2], "red"),
        ("after feeding [9, 4, 5]", [1, 2, 9, 4, 5], "orange"),
    ]
    for index, (caption, ids, rest) in enumerate(stages):
        y = 46 + 38 * index
        canvas.text(16, y + 12, caption, align="left")
        canvas.tokens(210, y, ids, ["blue"] * 2 + [rest] * (len(ids) - 2), width=48)
    canvas.legend(16, 174, blue="common prefix", red="stale", orange="computed")
    return canvas


def interrupted_call() -> Canvas:
    """A cache held tokens 1 and 2, and a call that fed tokens 3 and 4 was interrupted. Layers 0 and 1 hold four tokens,
    and layers 2 and 3 hold two. The list [1, 2] is true of every layer, and the list [1, 2, 3, 4] is not."""
    canvas = Canvas("An interrupted call leaves layers of different lengths", height=290)
    for layer in range(4):
        y = 46 + 30 * layer + 18 * (layer >= 2)
        canvas.text(16, y + 12, f"layer {layer}", align="left")
        if layer < 2:
            canvas.tokens(130, y, [1, 2, 3, 4], ["blue", "blue", "orange", "orange"], width=40)
        else:
            canvas.tokens(130, y, [1, 2], "blue", width=40)
    canvas.line((16, 112), (304, 112), style="red", dashed=True)
    canvas.text(312, 112, "Ctrl-C stops the decoder here", "red", align="left")
    lists = [(198, [1, 2], "green", "true of every layer"), (228, [1, 2, 3, 4], "red", "false for layers 2 and 3")]
    for y, ids, style, verdict in lists:
        canvas.text(16, y + 12, "cached_ids", align="left", code=True)
        canvas.tokens(130, y, ids, style, width=40)
        canvas.text(312, y + 12, verdict, style, align="left")
    canvas.legend(16, 272, blue="there before the call", orange="added by the call")
    return canvas


def stop_in_text() -> Canvas:
    """The model chooses " Rome", a full stop, a newline and "<". No single token is the stop string, which is a newline
    and "<". The decoded reply contains it after the fourth token, and the text before it is returned."""
    canvas = Canvas("The stop string appears in the text, across two tokens", height=236)
    tokens, stop = [" Rome", ".", "\n", "<"], "\n<"
    for x, heading in [(16, "call"), (64, "the reply's tokens"), (230, "decoded together"), (380, 'contains "\\n<"?')]:
        canvas.text(x, 50, heading, "faint", align="left")
    for count in range(1, len(tokens) + 1):
        y, text = 38 + 30 * count, "".join(tokens[:count])
        canvas.text(26, y + 12, str(count))
        canvas.tokens(64, y, tokens[:count], ["plain"] * (count - 1) + ["green"])
        canvas.text(230, y + 12, '"' + text.replace("\n", "\\n") + '"', align="left", code=True)
        if stop in text:
            canvas.text(380, y + 12, f'yes: return "{text.partition(stop)[0]}"', "green", align="left")
        else:
            canvas.text(380, y + 12, "no: go on", align="left")
    canvas.legend(16, 214, plain="chosen earlier", green="chosen from this call's logits")
    return canvas


def _fewest_dropped(lengths: list[int], budget: int) -> int:
    return next(start for start in range(len(lengths)) if sum(lengths[start:]) <= budget)


def _draw_windows(canvas: Canvas, x: float, heading: str, rule: Callable[[list[int], int], int]) -> None:
    """A row for each of turns 5 to 10, which shows the window that `rule` gives."""
    canvas.text(x, 50, heading, align="left")
    last_start, computed = 0, 0
    for row, newest in enumerate(range(5, 11)):
        start = rule([TURN_LENGTH] * (newest + 1), BUDGET)
        for turn in range(newest + 1):
            style = "blue" if start == last_start and turn < newest else "orange"
            style = "faint" if turn < start else style
            canvas.box(x + 20 * turn, 66 + 26 * row, 18, 22, str(turn), style, size=11)
            computed += TURN_LENGTH * (style == "orange")
        last_start = start
    canvas.text(x, 236, f"{computed} tokens computed", "orange", align="left")


def two_rules() -> Canvas:
    """Turns 5 to 10 of a chat whose window holds six turns. Dropping the fewest turns moves the window's start at every
    turn, and computes 93 tokens. Cutting to half moves the start only at turns 6 and 9, and computes 36."""
    canvas = Canvas("The whole window is computed again whenever its start moves", height=284)
    for row, turn in enumerate(range(5, 11)):
        canvas.text(16, 77 + 26 * row, f"turn {turn}", align="left")
    _draw_windows(canvas, 72, "drop the fewest turns", _fewest_dropped)
    _draw_windows(canvas, 306, "cut to half", first_kept_turn)
    canvas.legend(16, 264, faint="dropped", blue="reused", orange="computed")
    return canvas
