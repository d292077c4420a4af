"""Lesson 17's figures."""

from helpers.course.figures.canvas import Canvas


def shift() -> Canvas:
    """The tokens The, cat, sat and down give four rows of logits. Rows 0, 1 and 2 score cat, sat and down, each one
    place to the right. No row scores The, and row 3 is not used. Four tokens get three logprobs."""
    canvas = Canvas("Each row of logits scores the next token", height=270)
    tokens, left, width = ["The", " cat", " sat", " down"], 130, 92
    fed = canvas.tokens(left, 46, tokens, "blue", width)
    scored = canvas.tokens(left, 190, tokens, ["faint"] + ["green"] * 3, width)
    for index, token in enumerate(fed):
        is_used = index + 1 < len(tokens)
        row = canvas.box(token.x, 104, width, 28, f"row {index}", "orange" if is_used else "faint")
        canvas.arrow(token.bottom, row.top)
        if is_used:
            canvas.arrow(row.bottom, scored[index + 1].top, style="orange")
    canvas.text(fed[-1].centre[0] + 10, 145, "not used", "faint")
    canvas.bracket(scored[0], scored[0], "no score", "faint")
    canvas.bracket(scored[1], scored[-1], "three logprobs", "green")
    for y, name in [(58, "tokens fed"), (118, "logits"), (202, "tokens scored")]:
        canvas.text(16, y, name, align="left")
    return canvas


def join() -> Canvas:
    """Alone, the prompt ends with the tokens France, is, and a space. In the whole text, the space and Paris are one
    token. The two lists agree up to is. Those tokens are the context, and the token that spans the join is scored."""
    canvas = Canvas("Scoring starts where the two lists first differ", height=280)
    start, left, width = ["...", " France", " is"], 150, 70
    apart = canvas.tokens(left, 48, [*start, " ", "Paris"], ["plain"] * 3 + ["red"] * 2, width)
    canvas.bracket(apart[3], apart[4], "rare in training", "red")
    canvas.line((16, 112), (524, 112), style="faint")
    alone = canvas.tokens(left, 130, [*start, " "], ["blue"] * 3 + ["faint"], width)
    whole = canvas.tokens(left, 200, [*start, " Paris"], ["blue"] * 3 + ["green"], width)
    for box, sign in zip(alone, "===≠", strict=True):
        canvas.text(box.centre[0], 177, sign, size=16)
    canvas.bracket(whole[0], whole[2], "the context", "blue")
    canvas.bracket(whole[3], whole[3], "scored", "green")
    for y, name in [(60, "encoded apart"), (142, "the prompt alone"), (212, "the whole text")]:
        canvas.text(16, y, name, align="left")
    return canvas


def windows() -> Canvas:
    """Nine tokens in windows of 4, with a stride of 2. The first window scores tokens 1 to 3. The second reads 2 and 3,
    and scores 4 and 5. The third scores 6 and 7. The last is short, and scores only 8."""
    canvas = Canvas("Windows overlap, but each token is scored only once", height=280)
    length, window, stride, left, width = 9, 4, 2, 120, 42
    canvas.text(16, 58, "the text", align="left")
    canvas.tokens(left, 46, range(length), "plain", width)
    scored_until = 1
    for number, start in enumerate(range(0, 8, stride)):
        y, positions = 96 + 36 * number, range(start, min(start + window, length))
        styles = ["blue" if position < scored_until else "green" for position in positions]
        canvas.text(16, y + 12, f"pass {number + 1}", align="left")
        canvas.tokens(left + start * (width + 3), y, positions, styles, width)
        scored_until = positions.stop
    canvas.arrow((left, 144), (left + stride * (width + 3) - 3, 144))
    canvas.text(left + width, 158, "stride")
    canvas.legend(left, 256, blue="only read, as context", green="scored")
    return canvas


def pairs() -> Canvas:
    """Two models' marks on ten questions. Both are right on six, and both are wrong on two, so eight differences are 0.
    The new model loses question 3 and question 8. The mean difference is -0.2, the change in accuracy."""
    canvas = Canvas("Subtracting removes what the two models share", height=250)
    old, new = [1, 0, 1, 1, 1, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 0, 1, 0, 1, 1]
    marks, changes = [old, new], [after - before for before, after in zip(old, new, strict=True)]
    left, cell, numbers = 104, (36, 30), [str(number) for number in range(1, 11)]
    canvas.text(left - 6, 55, "question", align="right", size=11)
    canvas.matrix(left, 66, marks, cell, ["old", "new"], numbers, lambda i, j: "green" if marks[i][j] else "red")
    canvas.matrix(left, 150, [changes], cell, ["new - old"], style=lambda _, j: "orange" if changes[j] else "faint")
    canvas.text(496, 55, "mean", size=11)
    for y, values in [(81, old), (111, new), (165, changes)]:
        canvas.text(496, y, f"{sum(values) / len(values):.1f}", bold=True)
    canvas.legend(left, 204, green="right", red="wrong")
    canvas.legend(left, 228, faint="the models agree", orange="the models differ")
    return canvas


def verdicts() -> Canvas:
    """Four intervals beside a line at a loss of 2 points. Two lie wholly to its right and pass, though one of them is
    below zero. A wide interval around zero crosses the line, so the gate can't tell. One lies to the left and fails."""
    canvas = Canvas("The verdict depends on which side of the line the interval lies", height=300)
    axes = canvas.plot(100, 62, 420, 185, "change in accuracy (points)", "")
    cases = [("A", -1, 1, "pass"), ("B", -1.5, -0.5, "pass"), ("C", -7, 7, "can't tell"), ("D", -8, -4, "fail")]
    colours = {"pass": "#059669", "can't tell": "#d97706", "fail": "#ef4444"}
    for row, (_, low, high, verdict) in enumerate(cases):
        axes.errorbar((low + high) / 2, row, xerr=(high - low) / 2, fmt="o", capsize=5, color=colours[verdict])
    axes.axvspan(-9, -2, color="#f3f4f6")
    axes.axvline(-2, color="#1f2937", linestyle="--", linewidth=1)
    axes.set(xlim=(-9, 8), ylim=(3.5, -0.5))
    axes.set_yticks(range(len(cases)), [f"{name}: {verdict}" for name, *_, verdict in cases])
    canvas.text(265, 50, "too large a loss", align="right")
    canvas.text(281, 50, "acceptable, with a margin of 2", align="left")
    return canvas
