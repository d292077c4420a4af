"""Lesson 08's figures."""

from itertools import pairwise, product

import numpy as np

from helpers.course.figures.canvas import STYLES, Box, Canvas

_CENTRED = {"ha": "center", "va": "center"}


def _signed(number: float, form: str = "g") -> str:
    return format(number, form).replace("-", "\N{MINUS SIGN}")


def overflow() -> Canvas:
    """A layer's outputs are 300, 90,000 and -20. In fp16, 90,000 becomes infinity. The RMS norm turns the infinity into
    NaN, and the next linear layer spreads the NaN to all its outputs."""
    canvas = Canvas("In fp16, one value that is too large turns everything into NaN", height=232)
    stages = [
        ("a layer's\ntrue output", ["300", "90,000", "-20"], ["blue", "orange", "blue"], ""),
        ("stored\nin fp16", ["300", "inf", "-20"], ["blue", "red", "blue"], "90,000 is\nabove 65,504"),
        ("after the\nRMS norm", ["0", "NaN", "0"], ["plain", "red", "plain"], "300 / inf = 0\ninf / inf = NaN"),
        ("after the next\nlinear layer", ["NaN"] * 3, ["red"] * 3, "every output\nuses the NaN"),
    ]
    columns = []
    for place, (name, values, styles, reason) in enumerate(stages):
        x = 28 + 134 * place
        canvas.text(x + 40, 58, name)
        boxes = [canvas.box(x, 84 + 30 * i, 80, 26, values[i], styles[i], code=True) for i in range(3)]
        canvas.text(x + 40, 198, reason, "red")
        columns.append(boxes)
    for before, after in pairwise(columns[:3]):
        for source, target in zip(before, after, strict=True):
            canvas.arrow(source.right, target.left)
    for target in columns[3]:
        canvas.arrow(columns[2][1].right, target.left, style="red")
    return canvas


def same_input() -> Canvas:
    """The suspect's first layer multiplies 1 by 50 where the reference multiplies by 2, so it is bad. Both second
    layers are given the suspect's value, 50, and both return 150, so the second layer is fine."""
    canvas = Canvas("Given the same input, only the faulty layer differs from the reference", height=262)
    canvas.text(16, 48, "suspect model", "purple", align="left")
    canvas.text(16, 196, "reference's layers", "purple", align="left")
    value, source = 1, canvas.box(16, 66, 44, 28, "1", "blue", code=True)
    for place, (weight, right_weight) in enumerate([(50, 2), (3, 3)]):
        x = 96 + 222 * place
        output, expected = value * weight, value * right_weight
        verdict, style = (
            ("equal: layer 2\nis fine", "green") if output == expected else ("differ: layer 1\nis bad", "red")
        )
        layer = canvas.box(x, 62, 104, 36, f"layer {place + 1}: × {weight}", "purple")
        trusted = canvas.box(x, 140, 104, 36, f"layer {place + 1}: × {right_weight}", "purple")
        result = canvas.box(x + 134, 66, 44, 28, str(output), "orange", code=True)
        right_result = canvas.box(x + 134, 144, 44, 28, str(expected), "orange", code=True)
        canvas.arrow(source.right, layer.left)
        canvas.arrow((x - 22, 80), (x - 22, 158), trusted.left, style="blue")
        canvas.arrow(layer.right, result.left)
        canvas.arrow(trusted.right, right_result.left)
        canvas.line(result.bottom, right_result.top, style=style, weight=2, dashed=True)
        canvas.text(result.centre[0], 200, verdict, style)
        value, source = output, result
    canvas.text(16, 242, "The blue arrows give the reference's layer the suspect's own input.", "blue", align="left")
    return canvas


def levels() -> Canvas:
    """The 16 codes of 4 bits stand for evenly spaced levels from -0.8 to 0.7. Code 8 is the zero point. The weight 0.48
    gets code 13, and the weight -0.32 gets code 5."""
    canvas = Canvas("A code counts steps of one scale from the zero point", height=216)
    scale, zero, weights = 0.1, 8, [-0.32, 0.48]
    styles = {zero: "blue"} | {round(weight / scale) + zero: "green" for weight in weights}
    boxes = canvas.tokens(58, 128, range(16), [styles.get(code, "plain") for code in range(16)], width=26)
    xs = [box.centre[0] for box in boxes]
    canvas.line((xs[0], 92), (xs[-1], 92))
    for code, x in enumerate(xs):
        canvas.line((x, 87), (x, 97))
        if code in (0, 15, *styles):
            canvas.text(x, 111, _signed(scale * (code - zero), ".1f"), styles.get(code, "plain"), size=11)
    for weight in weights:
        x = xs[zero] + weight / scale * (xs[1] - xs[0])
        canvas.text(x, 52, f"weight {_signed(weight)}", "orange")
        canvas.arrow((x, 62), (x, 88), style="orange")
        code = round(weight / scale) + zero
        canvas.text(xs[code], 194, f"{scale} × ({code} − {zero}) = {_signed(scale * (code - zero), '.1f')}", "green")
        canvas.arrow(boxes[code].bottom, (xs[code], 184), style="green")
    canvas.text(16, 111, "level", align="left", size=11)
    canvas.text(16, 140, "code", align="left", size=11)
    canvas.text(xs[zero], 166, "zero point", "blue")
    canvas.line((xs[0], 78), (xs[0], 73), (xs[1], 73), (xs[1], 78), style="blue")
    canvas.text((xs[0] + xs[1]) / 2, 61, f"scale {scale}", "blue")
    return canvas


def packed_word() -> Canvas:
    """The word 0x04030201 holds the codes 1, 2, 3 and 4, from right to left. A shift by 8 bits brings field 1 to the
    right end, and the mask 0xFF clears the other fields, which leaves the code 2."""
    canvas = Canvas("A shift and a mask take one field out of a word", height=246)
    word = 0x04030201
    steps = [
        ("word", word, ["blue", "blue", "orange", "blue"]),
        (">> 8", word >> 8, ["faint", "blue", "blue", "orange"]),
        ("& 0xFF", (word >> 8) & 0xFF, ["faint", "faint", "faint", "green"]),
    ]
    rows = []
    for place, (name, value, styles) in enumerate(steps):
        y = 64 + 58 * place
        rows.append(canvas.tokens(84, y, [f"{field:08b}" for field in value.to_bytes(4, "big")], styles, width=82))
        canvas.text(16, y + 12, name, align="left", code=True)
        canvas.text(524, y + 12, f"0x{value:08X}", align="right", code=True)
    for field, box in enumerate(reversed(rows[0])):
        canvas.text(box.centre[0], 50, f"field {field}")
    for before, after in zip(rows[0], rows[1][1:], strict=False):
        canvas.arrow(before.bottom, after.top)
    canvas.arrow(rows[1][-1].bottom, rows[2][-1].top)
    canvas.bracket(rows[2][0], rows[2][2], "cleared by the mask", "faint")
    canvas.bracket(rows[2][3], rows[2][3], "the code 2", "green")
    return canvas


def group_lookup() -> Canvas:
    """Four inputs have the codes 10, 7, 9 and 4, and belong to groups 1, 0, 0 and 1. Input 0 looks up group 1, whose
    zero point is 6 and whose scale is 2, so its weight is 2 times (10 - 6), which is 8."""
    canvas = Canvas("g_idx says which zero point and scale each input uses", height=276)
    codes, g_idx, zeros, scales = [10, 7, 9, 4], [1, 0, 0, 1], [8, 6], [0.5, 2.0]
    inputs = canvas.matrix(
        72,
        60,
        list(zip(codes, g_idx, strict=True)),
        (48, 26),
        rows=[f"input {k}" for k in range(4)],
        columns=["code", "g_idx"],
        style=lambda i, _: "orange" if i == 0 else "blue",
    )
    groups = canvas.matrix(
        380,
        86,
        list(zip(zeros, scales, strict=True)),
        (70, 26),
        rows=["group 0", "group 1"],
        columns=["zero point", "scale"],
        style=lambda i, _: "orange" if i == g_idx[0] else "blue",
    )
    for k, (code, g) in enumerate(zip(codes, g_idx, strict=True)):
        style = "orange" if k == 0 else "plain"
        canvas.arrow(
            inputs[k][1].right, (320, groups[g][0].centre[1] + 2 * k - 3), style=style, weight=2 if k == 0 else 1
        )
        weight = scales[g] * (code - zeros[g])
        sum_shown = f"weight of input {k} = {scales[g]} × ({code:2} - {zeros[g]}) = {weight:4}"
        canvas.text(72, 192 + 21 * k, sum_shown, style, align="left", code=True)
    return canvas


def _weight_square(canvas: Canvas, left: float, title: str, x1: list[int], x2: list[int]) -> None:
    """Plot the output's squared error over the pairs of weights, and the path that compensation takes."""
    start, limit = 0.4, 1.5

    def squared_error(w1: np.ndarray | float, w2: np.ndarray | float) -> np.ndarray | float:
        return sum(((w1 - start) * a + (w2 - start) * b) ** 2 for a, b in zip(x1, x2, strict=True))

    share = np.dot(x1, x2) / np.dot(x2, x2)
    corrected = start + share * start
    end = (0, round(corrected))
    canvas.text(left + 100, 48, f"{title}: share {share:g}")
    canvas.matrix(left + 32, 62, [x1, x2], (34, 22), rows=["x₁", "x₂"], style="blue")

    axes = canvas.plot(left, 120, 200, 200, "weight w₁", "weight w₂")
    axes.set(xlim=(-0.35, 1.3), ylim=(-0.35, 1.3), xticks=[0, 0.4, 1], yticks=[0, 0.4, 1])
    w1, w2 = np.meshgrid(*[np.linspace(-0.35, 1.3, 200)] * 2)
    axes.contourf(w1, w2, squared_error(w1, w2), levels=[-1, limit], colors=[STYLES["green"].fill])
    for corner in product([0, 1], repeat=2):
        look = STYLES["green" if corner == end else "plain"]
        axes.plot(*corner, "s", color=look.edge, markersize=8 if corner == end else 5)
        label_y = corner[1] + (0.18 if corner[1] else -0.2)
        weight = "bold" if corner == end else "normal"
        axes.text(
            corner[0], label_y, f"{squared_error(*corner):.2f}", color=look.ink, size=12, weight=weight, **_CENTRED
        )

    path = [(start, start), (0, start), (0, corrected), end]
    for number, (before, after) in enumerate(pairwise(path), start=1):
        if before != after:
            arrow = {"arrowstyle": "-|>", "color": STYLES["orange"].edge, "lw": 1.6, "shrinkA": 0, "shrinkB": 1}
            axes.annotate("", after, before, arrowprops=arrow)
            beside = np.mean([before, after], axis=0) + ((0.03, 0.1) if number == 1 else (-0.14, 0))
            axes.text(*beside, str(number), color=STYLES["orange"].ink, size=12, weight="bold", **_CENTRED)
    axes.plot(start, start, "o", color=STYLES["purple"].edge, markersize=7, zorder=5)


def two_weights() -> Canvas:
    """Both weights start at 0.4. With correlated inputs, rounding the first to 0 moves the second to 0.72, which rounds
    to 1, and the squared error is 1.36 in place of 5.76. With uncorrelated inputs there is no correction, and the
    nearest pair of levels, 0 and 0, is the best."""
    canvas = Canvas("With correlated inputs, the nearest levels are not the best", height=420)
    _weight_square(canvas, 62, "correlated", [2, 1, -1, -2], [1, 2, -2, -1])
    _weight_square(canvas, 324, "uncorrelated", [2, 1, -1, -2], [1, -2, 2, -1])
    canvas.text(16, 380, "1: round w₁      2: correct w₂      3: round w₂", "orange", align="left")
    canvas.text(16, 402, "● the original weights", "purple", align="left")
    canvas.legend(190, 402, green="squared error below 1.5")
    return canvas


def act_order() -> Canvas:
    """Inputs 0 to 3 have the diagonal entries 5, 1, 9 and 3, so they are rounded in the order 2, 0, 3, 1. Inputs 2 and
    0 form group 0, and inputs 3 and 1 form group 1. In the inputs' own order, g_idx is 0, 1, 0, 1."""
    canvas = Canvas("Groups follow the order of rounding, and g_idx records them", height=318)
    diagonal, group_size = [5, 1, 9, 3], 2
    order = sorted(range(4), key=lambda k: -diagonal[k])
    g_idx = [order.index(k) // group_size for k in range(4)]
    styles = [("orange", "blue")[group] for group in g_idx]

    def row(y: float, name: str, inputs: list[int], labels: list[str]) -> list[Box]:
        canvas.text(16, y + 20, name, align="left")
        return [canvas.box(164 + 92 * i, y, 84, 40, f"input {k}\n{labels[k]}", styles[k]) for i, k in enumerate(inputs)]

    own_order = list(range(4))
    top = row(42, "the layer's order, with\nthe Hessian's diagonal", own_order, [str(entry) for entry in diagonal])
    middle = row(140, "the order of rounding:\nlargest first", order, [f"turn {order.index(k)}" for k in own_order])
    bottom = row(238, "the layer's order\nagain, with g_idx", own_order, [f"group {group}" for group in g_idx])
    for turn, k in enumerate(order):
        canvas.arrow(top[k].bottom, middle[turn].top, style=styles[k])
        canvas.arrow(middle[turn].bottom, bottom[k].top, style=styles[k])
    canvas.legend(164, 298, orange="group 0: turns 0 and 1", blue="group 1: turns 2 and 3")
    return canvas
