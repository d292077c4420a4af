"""Lesson 07's figures."""

import math
from itertools import pairwise

import numpy as np

from helpers.course.figures.canvas import STYLES, Box, Canvas
from helpers.course.nf4 import NF4_LEVELS


def gradient_steps() -> Canvas:
    """The loss is a bowl-shaped curve whose lowest point is at the weight 3. Steps against the gradient take the weight
    from 0 to 1.5, 2.25 and 2.625, and the loss falls at each step."""
    canvas = Canvas("Each step against the gradient lowers the loss", height=290)
    target, learning_rate, weights = 3, 0.25, [0.0]
    for _ in range(3):
        weights.append(weights[-1] - learning_rate * 2 * (weights[-1] - target))
    points = [(w, (w - target) ** 2) for w in weights]

    axes = canvas.plot(66, 42, 450, 196, "weight w", "loss, (w − 3)²")
    curve = np.linspace(-0.15, 4.5, 100)
    axes.plot(curve, (curve - target) ** 2)
    axes.set(xlim=(-0.3, 4.5), ylim=(-1.6, 10.5))
    arrow = {"arrowstyle": "-|>", "color": STYLES["orange"].edge, "lw": 1.5, "connectionstyle": "arc3,rad=-0.35"}
    for (w, loss), after in pairwise(points):
        axes.annotate("", after, (w, loss), arrowprops=arrow)
        gradient = f"{2 * (w - target):g}".replace("-", "−")
        axes.text(w + 0.14, loss + 0.75, f"w = {w:g}, gradient {gradient}", color=STYLES["orange"].ink, size=12)
    axes.plot(*zip(*points, strict=True), "o", color=STYLES["orange"].edge)
    axes.plot(target, 0, "s", color=STYLES["green"].edge)
    axes.text(target, -1.1, "the lowest loss", color=STYLES["green"].ink, size=12, ha="center")
    return canvas


def backward_pass() -> Canvas:
    """Forward, the input 4 is multiplied by a trainable weight of 0.5 and a frozen weight of 3, giving 6 and a loss
    of 1. Backward, the output's gradient, 2, passes through the frozen layer and becomes 6, and the trainable weight
    gets the gradient 24."""
    canvas = Canvas("The gradient travels backwards, through frozen layers too", height=240)
    x, weight, frozen, target = 4, 0.5, 3, 5
    hidden = round(x * weight)
    y = hidden * frozen
    y_gradient = 2 * (y - target)
    hidden_gradient = y_gradient * frozen

    canvas.text(16, 46, "forward pass: values", "blue", align="left")
    forward = [
        canvas.box(16, 68, 44, 28, f"{x}", "blue"),
        canvas.box(84, 62, 84, 40, f"trainable\nweight {weight}", "purple"),
        canvas.box(192, 68, 44, 28, f"{hidden}", "blue"),
        canvas.box(260, 62, 84, 40, f"frozen\nweight {frozen}", "purple"),
        canvas.box(368, 68, 48, 28, f"y = {y}", "blue"),
        canvas.box(440, 62, 84, 40, f"loss\n(y − {target})² = {(y - target) ** 2}", "blue"),
    ]
    for before, after in pairwise(forward):
        canvas.arrow(before.right, after.left, style="blue")

    at_output = canvas.box(368, 146, 48, 28, f"{y_gradient}", "orange")
    at_hidden = canvas.box(192, 146, 44, 28, f"{hidden_gradient}", "orange")
    at_weight = canvas.box(64, 146, 44, 28, f"{hidden_gradient * x}", "green")
    canvas.arrow(forward[-1].bottom, (482, 160), at_output.right, style="orange")
    canvas.arrow(at_output.left, at_hidden.right, style="orange")
    canvas.arrow(at_hidden.left, at_weight.right, style="orange")
    for value, gradient in [(forward[4], at_output), (forward[2], at_hidden), (forward[1], at_weight)]:
        canvas.line(value.bottom, gradient.top, style="faint", dashed=True)
    canvas.text(302, 148, f"× weight {frozen}", "orange")
    canvas.text(150, 148, f"× input {x}", "orange")
    canvas.text(86, 198, "gradient of the\ntrainable weight", "green")
    canvas.text(220, 198, "gradient of the\nfrozen layer's input", "orange")
    canvas.text(392, 198, "gradient\nof y", "orange")
    canvas.text(524, 226, "backward pass: gradients", "orange", align="right")
    return canvas


def two_paths() -> Canvas:
    """The frozen layer turns the input 1, 2 into 10, 20. Beside it, A reduces the input to 3, B turns that into 3, -3,
    and alpha over rank doubles it. The two paths add up to 16, 14."""
    canvas = Canvas("The adapter adds a correction to the frozen layer's output", height=270)
    x, base, alpha = np.array([1, 2]), np.array([10, 20]), 2
    A, B = np.array([[1, 1]]), np.array([[1], [-1]])
    narrow = A @ x
    correction = alpha // len(A) * (B @ narrow)

    def vector(left: float, middle: float, values: np.ndarray, style: str) -> Box:
        top = middle - 12 * len(values)
        canvas.matrix(left, top, values[:, None].tolist(), (30, 24), style=style)
        return Box(left, top, 30, 24 * len(values))

    source = vector(16, 126, x, "blue")
    upper = [canvas.box(130, 50, 200, 48, "base layer: frozen, in 4 bits", "purple"), vector(420, 74, base, "blue")]
    lower = [
        canvas.box(66, 158, 60, 48, f"A\n{A.tolist()}", "purple", size=11),
        vector(146, 182, narrow, "orange"),
        canvas.box(196, 158, 74, 48, f"B\n{B.tolist()}", "purple", size=11),
        vector(290, 182, B @ narrow, "orange"),
        canvas.box(340, 158, 60, 48, f"× {alpha} / {len(A)}"),
        vector(420, 182, correction, "orange"),
    ]
    plus = canvas.circle((466, 126), 11, "+")
    result = vector(494, 126, base + correction, "green")
    canvas.arrow(source.top, (source.top[0], 74), upper[0].left)
    canvas.arrow(source.bottom, (source.top[0], 182), lower[0].left)
    for before, after in [*pairwise(upper), *pairwise(lower), (plus, result)]:
        canvas.arrow(before.right, after.left)
    canvas.arrow(upper[-1].right, (466, 74), plus.top)
    canvas.arrow(lower[-1].right, (466, 182), plus.bottom)
    canvas.text(54, 126, "input x", "blue", align="left")
    canvas.text(509, 90, "y", "green")
    canvas.text(161, 220, "rank 1", "orange")
    canvas.text(370, 220, "alpha / rank")
    canvas.bracket(Box(66, 226, 0, 0), Box(450, 226, 0, 0), "the adapter: only A and B are trained", "orange")
    return canvas


def rank_one() -> Canvas:
    """A column B of 4 numbers times a row A of 6 numbers fills a matrix of 24 numbers. Each row of that matrix is A
    times one number of B."""
    canvas = Canvas("At rank 1, every row of the change is a multiple of one pattern", height=240)
    a, b = [2, 0, 1, -1, 3, 1], [1, 2, 0, -1]
    canvas.text(274, 46, f"A: the pattern to detect, {len(a)} numbers", "purple")
    canvas.matrix(154, 58, [a], (40, 26), style="purple")
    canvas.matrix(102, 96, [[value] for value in b], (40, 26), style="purple")
    canvas.text(16, 148, f"B: response,\n{len(b)} numbers", "purple", align="left")
    rows = canvas.matrix(154, 96, np.outer(b, a).tolist(), (40, 26), style="orange")
    for value, row in zip(b, rows, strict=True):
        canvas.text(406, row[0].centre[1], f"= {value:2} × A", align="left", code=True)
    canvas.text(274, 218, f"B A: a change to {len(a) * len(b)} weights", "orange")
    return canvas


def loss_mask() -> Canvas:
    """Two rows of ids, each with its labels underneath. The label is -100 under the prompt and under the padding. Under
    the reply and its end token, the label repeats the id."""
    canvas = Canvas("Only the reply and its end token have labels that count", height=268)
    examples, end_id, pad_id, width = [([5, 6], [7, 8]), ([5], [9])], 2, 0, 5
    for row, (prompt, reply) in enumerate(examples):
        y = 72 + 104 * row
        padding = [pad_id] * (width - len(prompt) - len(reply) - 1)
        parts = [("prompt", prompt, "blue"), ("reply", reply, "green"), ("end token", [end_id], "green")]
        x = 84.0
        for name, ids, style in [*parts, ("padding", padding, "faint")]:
            if ids:
                counts = style == "green"
                boxes = canvas.tokens(x, y, ids, style, width=84)
                canvas.tokens(x, y + 30, ids if counts else [-100] * len(ids), "green" if counts else "faint", width=84)
                canvas.bracket(boxes[0], boxes[-1], name, style, above=True)
                x = boxes[-1].right[0] + 3
        canvas.text(16, y + 12, "ids", align="left")
        canvas.text(16, y + 42, "labels", align="left")
    canvas.legend(84, 250, green="counts in the loss", blue="read, but not learned", faint="ignored")
    return canvas


def next_token_loss() -> Canvas:
    """Position 0 gave the probability 0.25 to the label at position 1, so its loss is 1.39. Position 1 gave 0.5 to the
    label at position 2, so its loss is 0.69. Position 2 is not used, and the mean is 1.04."""
    canvas = Canvas("The right token for a position is the next position's label", height=276)
    probabilities, labels = [[0.75, 0.25], [0.5, 0.5], [0.1, 0.9]], [-100, 1, 0]
    canvas.text(16, 96, "probabilities", align="left")
    canvas.text(16, 174, "label", align="left")
    canvas.text(16, 216, "loss", align="left")
    lefts = [116 + 140 * position for position in range(3)]
    label_boxes = [
        canvas.box(left + 28, 160, 60, 28, str(label), "faint" if label < 0 else "green", code=True)
        for left, label in zip(lefts, labels, strict=True)
    ]
    losses = []
    for position, (left, row) in enumerate(zip(lefts, probabilities, strict=True)):
        wanted = labels[position + 1] if position + 1 < len(labels) else None
        canvas.text(left + 58, 48, f"position {position}", bold=True)
        for token, probability in enumerate(row):
            canvas.text(left + 29 + 58 * token, 71, f"token {token}", size=11)
            style = "faint" if wanted is None else "orange" if token == wanted else "plain"
            box = canvas.box(left + 58 * token, 82, 56, 28, str(probability), style, code=True)
            if token == wanted:
                losses.append(-math.log(probability))
                canvas.arrow(box.bottom, label_boxes[position + 1].top, style="orange")
                canvas.text(left + 58, 216, f"−log {probability} = {losses[-1]:.2f}", "orange")
    canvas.text(lefts[-1] + 58, 124, "not used", "faint")
    canvas.text(lefts[-1] + 58, 216, "no next label", "faint")
    canvas.text(244, 252, f"mean: ({losses[0]:.2f} + {losses[1]:.2f}) / 2 = {np.mean(losses):.2f}", "green")
    return canvas


def rounded_away() -> Canvas:
    """A weight sits on the NF4 level 0.161, and the update moves it to 0.171. That is far short of halfway to the next
    level, 0.246, so rounding puts the weight back on 0.161."""
    canvas = Canvas("An update of less than half the gap between levels is rounded away", height=216)
    level, next_level = NF4_LEVELS[9:11].tolist()
    update = 0.01

    def x_of(value: float) -> float:
        return 70 + 400 * (value - level) / (next_level - level)

    canvas.line((30, 112), (510, 112))
    start = canvas.circle((x_of(level), 112), 6, style="blue")
    moved = canvas.circle((x_of(level + update), 112), 6, style="orange")
    end = canvas.circle((x_of(next_level), 112), 6, style="blue")
    halfway = (level + next_level) / 2
    canvas.line((x_of(halfway), 98), (x_of(halfway), 192), dashed=True)
    canvas.text(x_of(halfway), 86, f"halfway: {halfway:.3f}")
    canvas.text(60, 86, f"level\n{level:.3f}", "blue", align="right")
    canvas.text(end.centre[0], 86, f"next level\n{next_level:.3f}", "blue")
    canvas.arrow(start.top, moved.top, style="orange", bend=-0.8, weight=1.6)
    canvas.text(72, 58, f"1. The update adds {update}, which gives {level + update:.3f}.", "orange", align="left")
    canvas.arrow(moved.bottom, start.bottom, style="red", bend=-0.8, weight=1.6)
    canvas.text(72, 156, f"2. Rounding returns {level:.3f}.", "red", align="left")
    canvas.text(x_of(halfway) - 10, 186, "keeps its old code", "faint", align="right")
    canvas.text(x_of(halfway) + 10, 186, "gets the next code", "faint", align="left")
    return canvas
