"""Lesson 01's figures."""

import numpy as np

from helpers.course.figures.canvas import STYLES, Box, Canvas
from helpers.course.widgets.page import visible

_PROMPT = ["The", " capital", " of", " France", " is"]
_PROMPT_IDS = [504, 3575, 282, 4649, 314]  # In SmolLM2's vocabulary.
_TOY_TOKENS = ["·rock", "·bowl", "·cup"]
_TOY_LOGITS = np.array([1.0, 3.0, 2.0])


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits) / np.exp(logits).sum()


def _rounded(numbers: np.ndarray) -> list[str]:
    return [f"{number:.2f}" for number in numbers]


def forward_pass() -> Canvas:
    """The five tokens of "The capital of France is" become five ids, and go through the model. Five rows of logits come
    out, each with 49,152 scores. Each row scores the token after its own, so only the last row looks past the prompt.
    """
    canvas = Canvas("Five tokens go in, and five rows of logits come out", height=250)
    for x, heading in [(52, "token"), (131, "id"), (316, "logits"), (462, "the row has seen")]:
        canvas.text(x, 48, heading)
    canvas.box(176, 62, 52, 144, "model", "purple")
    for row, (token, token_id) in enumerate(zip(_PROMPT, _PROMPT_IDS, strict=True)):
        y = 62 + 30 * row
        style = "orange" if row == len(_PROMPT) - 1 else "faint"
        (word,) = canvas.tokens(16, y, [token], "blue", width=72)
        (number,) = canvas.tokens(108, y, [token_id], "blue", width=46)
        logits = canvas.box(250, y, 132, 24, f"row {row}", style)
        canvas.arrow(word.right, number.left)
        canvas.arrow(number.right, (176, y + 12))
        canvas.arrow((228, y + 12), logits.left)
        canvas.text(390, y + 12, "".join(_PROMPT[: row + 1]), style, align="left", size=11)
    canvas.bracket(logits, logits, "49,152 scores in each row")
    return canvas


def loop() -> Canvas:
    """Three forward passes. The first reads "The capital of France is" and gives " Paris". The second reads the prompt
    and " Paris", and gives a full stop. The third reads the prompt and both new tokens, and starts a new sentence."""
    canvas = Canvas("Each chosen token joins the input of the next pass", height=268)
    reply = [" Paris", ".", " Paris"]
    for step, token in enumerate(reply):
        y = 58 + 68 * step
        canvas.text(16, y - 12, f"pass {step + 1}", align="left", size=11)
        given = canvas.tokens(16, y, _PROMPT + reply[:step], "blue")
        model = canvas.box(380, y - 2, 56, 28, "model", "purple")
        (chosen,) = canvas.tokens(464, y, [token], "orange", width=60)
        canvas.arrow(given[-1].right, model.left)
        canvas.arrow(model.right, chosen.left)
        if step:
            x, turn = given[-1].top[0], y - 24
            canvas.arrow((chosen.top[0], y - 44), (chosen.top[0], turn), (x, turn), (x, y), style="orange")
    canvas.legend(16, 246, blue="given to the model", orange="the token with the highest logit")
    return canvas


def softmax() -> Canvas:
    """Softmax on the logits 1, 3 and 2. Raising e to each gives 2.72, 20.09 and 7.39, whose sum is 30.19. Dividing by
    that sum gives the probabilities 0.09, 0.67 and 0.24."""
    canvas = Canvas("Softmax turns three logits into three probabilities", height=250)
    powers = np.exp(_TOY_LOGITS)
    total = f"{powers.sum():.2f}"
    stages = [
        ("logits", [f"{logit:.0f}" for logit in _TOY_LOGITS], "blue", ""),
        ("positive numbers", _rounded(powers), "orange", f"sum: {total}"),
        ("probabilities", _rounded(_softmax(_TOY_LOGITS)), "green", "sum: 1"),
    ]
    for index, (name, values, style, note) in enumerate(stages):
        y = 62 + 72 * index
        canvas.matrix(150, y, [values], (80, 26), [name], [] if index else _TOY_TOKENS, style)
        canvas.text(402, y + 13, note, align="left")
    for y, action in [(88, "raise e to the power of each logit"), (160, f"divide each number by {total}")]:
        canvas.arrow((270, y + 4), (270, y + 42))
        canvas.text(282, y + 23, action, align="left")
    return canvas


def temperature() -> Canvas:
    """Three bar charts of the same three tokens. The best token has the probability 0.87 at temperature 0.5, 0.67 at
    temperature 1, and 0.51 at temperature 2. The order of the tokens never changes."""
    canvas = Canvas("A low temperature favours the best token", height=280)
    for index, value in enumerate([0.5, 1, 2]):
        x, scaled = 66 + 156 * index, _TOY_LOGITS / value
        canvas.text(x + 72, 48, f"T = {value}", bold=True)
        canvas.text(x + 72, 66, "logits / T: " + ", ".join(f"{logit:g}" for logit in scaled), size=11)
        axes = canvas.plot(x, 84, 144, 144, "token", "" if index else "probability")
        bars = axes.bar(_TOY_TOKENS, _softmax(scaled), color=STYLES["green"].fill, edgecolor=STYLES["green"].edge)
        axes.bar_label(bars, fmt="%.2f", size=11, padding=2)
        axes.set(ylim=(0, 1), yticks=[0, 0.5, 1])
        axes.tick_params(labelleft=not index)
    return canvas


def top_p() -> Canvas:
    """Top-p with p = 0.85. Sorted by probability, the tokens are bowl, cup and rock, and the totals before them are 0,
    0.67 and 0.91. Only rock's total has reached 0.85, so the logits in their original order become -inf, 3 and 2."""
    canvas = Canvas("Top-p keeps tokens until their total reaches p = 0.85", height=356)
    p, probabilities = 0.85, _softmax(_TOY_LOGITS)
    order = np.argsort(-probabilities)
    ranked = probabilities[order]
    before = ranked.cumsum() - ranked
    kept = before < p
    names = [f"{token} (id {token_id})" for token_id, token in enumerate(_TOY_TOKENS)]
    styles = ["green" if keep else "red" for keep in kept]
    places = np.argsort(order)

    cell = (96, 24)
    (source,) = canvas.matrix(130, 58, [_rounded(probabilities)], cell, ["probability"], names, "blue")
    rows = [[_TOY_TOKENS[token_id] for token_id in order], _rounded(ranked), _rounded(before)]
    rows.append(["yes: keep" if keep else "no" for keep in kept])
    labels = ["token", "probability", "total before it", f"below {p}?"]
    table = canvas.matrix(130, 136, rows, cell, labels, style=lambda row, place: styles[place] if row == 3 else "plain")
    logits = [f"{logit:.0f}" if keep else "-inf" for logit, keep in zip(_TOY_LOGITS, kept[places], strict=True)]
    (result,) = canvas.matrix(130, 290, [logits], cell, ["logits returned"], style=lambda _, i: styles[places[i]])
    for place, token_id in enumerate(order):
        canvas.arrow(source[token_id].bottom, table[0][place].top)
        canvas.arrow(table[-1][place].bottom, result[token_id].top, style=styles[place])
        canvas.text(result[token_id].centre[0], 328, names[token_id], size=11)
    canvas.text(428, 109, "sort, best first", align="left")
    canvas.text(428, 261, "undo the sort", align="left")
    return canvas


def _letters(canvas: Canvas, y: float, start: int, pieces: list[str], style: str) -> None:
    """Draw a box round each piece, with every character in a column of its own. `start` is the first column."""
    for piece in pieces:
        x = 150 + 22 * start
        canvas.box(x + 1, y, 22 * len(piece) - 2, 26, style=style)
        for column, letter in enumerate(visible(piece)):
            canvas.text(x + 22 * column + 11, y + 13, letter, size=14, code=True)
        start += len(piece)


def stop_string() -> Canvas:
    """The reply's tokens " Thursday", "," and " Friday" lie above the stop string's tokens "day", "," and " Fri". The
    characters match, but the stop string starts inside the first token and ends inside the last."""
    canvas = Canvas("The characters match, and the tokens don't", height=170)
    reply, stop = [" Thursday", ",", " Friday"], ["day", ",", " Fri"]
    start = "".join(reply).index("".join(stop))
    for y, name, column, pieces, style in [(48, "reply", 0, reply, "blue"), (96, "stop string", start, stop, "orange")]:
        canvas.text(16, y + 13, f"{name}'s tokens", align="left")
        _letters(canvas, y, column, pieces, style)
    for column, note in [(start, "starts inside a token"), (start + len("".join(stop)), "ends inside a token")]:
        x = 150 + 22 * column
        canvas.line((x, 40), (x, 136), style="red", dashed=True)
        canvas.text(x, 148, note, "red", size=11)
    return canvas


def holding_back() -> Canvas:
    """The reply so far is " Thursday,". " Thurs" is shown and "day," is held back. If the next token is " Friday", the
    stop string is complete and the held text is discarded. If the next token is " then", the held text is shown."""
    canvas = Canvas('With the stop string "day, Fri", the ending "day," has to wait', height=280)
    reply, shown = [" Thursday", ","], (" Thurs", "on the screen", "green")
    cases = [
        ("the reply so far", [], [shown, ("day,", "held back", "orange")]),
        ("if the next token\nis ·Friday", [" Friday"], [shown, ("day, Friday", "never shown", "red")]),
        ("if the next token\nis ·then", [" then"], [(" Thursday, then", "on the screen", "green")]),
    ]
    for index, (name, following, parts) in enumerate(cases):
        y, x = 48 + 78 * index, 150
        canvas.text(16, y + 13, name, align="left")
        _letters(canvas, y, 0, reply + following, "blue")
        for text, fate, style in parts:
            span = Box(x + 2, y, 22 * len(text) - 4, 26)
            canvas.bracket(span, span, fate, style)
            x += 22 * len(text)
    return canvas
