"""Lesson 02's figures."""

from helpers.course.figures.canvas import Canvas
from helpers.course.widgets.page import visible

_PAD = "pad"
_SHORT = ["Once", " upon", " a"]
_LONG = ["The", " cat", " sat", " on", " the"]
_PADDING = [_PAD] * (len(_LONG) - len(_SHORT))


def _styles(row: list[str]) -> list[str]:
    return ["faint" if token == _PAD else "blue" for token in row]


def sides() -> Canvas:
    """Two prompts in one batch. With padding on the right, the last column of "Once upon a" is padding, and the model
    continues the padding. With padding on the left, both prompts end in the last column, and are continued rightly."""
    canvas = Canvas("The next token is read from the last column", height=272)
    cases = [
        ("padding on the right", _SHORT + _PADDING, "what follows the padding", "red"),
        ("padding on the left", _PADDING + _SHORT, 'what follows "Once upon a"', "green"),
    ]
    for index, (name, short, outcome, style) in enumerate(cases):
        top = 66 + 104 * index
        canvas.text(16, top - 16, name, align="left")
        canvas.box(244, top - 5, 60, 64, style="orange")
        canvas.text(274, top - 16, "last column", "orange", size=11)
        rows = [(short, outcome, style), (_LONG, 'what follows "The cat sat on the"', "green")]
        for place, (row, predicted, colour) in enumerate(rows):
            y = top + 30 * place
            canvas.tokens(16, y, row[:-1], _styles(row[:-1]), width=53)
            canvas.tokens(248, y, row[-1:], _styles(row[-1:]), width=52)
            canvas.arrow((304, y + 12), (328, y + 12), style=colour)
            canvas.text(334, y + 12, predicted, colour, align="left", size=11)
    canvas.legend(16, 252, blue="real token", faint="padding")
    return canvas


def three_grids() -> Canvas:
    """The three grids for "Once upon a" and "The cat sat on the". The short row has two pad tokens on the left. Its
    mask is 0 0 1 1 1, and its three real tokens have the positions 0, 1 and 2."""
    canvas = Canvas("A batch is three grids of the same shape", height=290)
    rows = [_PADDING + _SHORT, _LONG]
    words = [[visible(token) for token in row] for row in rows]
    mask = [[int(token != _PAD) for token in row] for row in rows]
    places = [[max(0, sum(row[: column + 1]) - 1) for column in range(len(row))] for row in mask]
    grids: list[tuple[str, str, list]] = [
        ("ids", "Which token?\n(shown as text)", words),
        ("mask", "Is it real?", mask),
        ("positions", "Where is it in\nits own text?", places),
    ]
    for index, (name, question, values) in enumerate(grids):
        y = 60 + 68 * index
        columns = [] if index else [f"column {column}" for column in range(len(_LONG))]
        canvas.text(16, y + 24, name, align="left", bold=True)
        canvas.matrix(92, y, values, (64, 24), columns=columns, style=lambda i, j: "blue" if mask[i][j] else "faint")
        canvas.text(424, y + 24, question, align="left")
    canvas.legend(16, 270, blue="real token", faint="padding")
    return canvas


def pad_lookup() -> Canvas:
    """GPT-2's embedding has rows 0 to 50256. The end token's id, 50256, finds the last row. A new pad token's id,
    50257, points past the end of the table, and the lookup fails."""
    canvas = Canvas("Every id needs a row in the embedding, even the pad id", height=232)
    canvas.text(404, 48, "GPT-2's embedding", "purple")
    names = ["row 0", "row 1", "", "row 50255", "row 50256"]
    cells = [["768 numbers" if name else "..."] for name in names]
    canvas.matrix(344, 62, cells, (120, 24), names, style="purple")
    canvas.box(344, 188, 120, 24, "no such row", "red")
    canvas.text(338, 200, "row 50257", "red", align="right")
    choices = [(158, "the end token", 50256, "green", "works"), (188, "a new [PAD] token", 50257, "red", "crashes")]
    canvas.text(16, 138, "Pad with:", align="left", bold=True)
    for y, name, token_id, style, outcome in choices:
        canvas.text(16, y + 12, name, align="left")
        box = canvas.box(140, y, 76, 24, f"id {token_id}", style, code=True)
        canvas.arrow(box.right, (266, y + 12), style=style)
        canvas.text(472, y + 12, outcome, style, align="left")
    return canvas


def positions() -> Canvas:
    """Alone, "Once upon a" has the positions 0, 1 and 2. After two pad tokens, its column numbers are 2, 3 and 4. The
    positions have changed, which affects GPT-2. The distance from "Once" to "a" is still 2, so Llama is unaffected."""
    canvas = Canvas("Left padding shifts the columns, and keeps the distances", height=274)
    canvas.text(394, 62, 'position of\n"Once"\n(GPT-2 uses it)', size=11)
    canvas.text(484, 62, 'distance from\n"Once" to "a"\n(Llama uses it)', size=11)
    cases = [
        ("alone", _SHORT, [0, 1, 2]),
        ("padded, with\ncolumn numbers", _PADDING + _SHORT, [0, 1, 2, 3, 4]),
        ("padded, with\ncorrect positions", _PADDING + _SHORT, [0, 0, 0, 1, 2]),
    ]
    for index, (name, row, numbers) in enumerate(cases):
        y = 96 + 58 * index
        canvas.text(16, y + 20, name, align="left", size=11)
        boxes = canvas.tokens(128 + 46 * (len(_LONG) - len(row)), y, row, _styles(row), width=43)
        for box, number, style in zip(boxes, numbers, _styles(row), strict=True):
            canvas.text(box.centre[0], y + 36, str(number), style, code=True)
        first = numbers[-len(_SHORT)]
        canvas.box(376, y + 6, 36, 24, str(first), "red" if first else "green")
        canvas.box(466, y + 6, 36, 24, str(numbers[-1] - first), "green")
    return canvas


def finishing() -> Canvas:
    """Two rows grow for four steps. Row 0 generates 27 and the end token 2, and then gets the pad id 0 twice. Row 1
    generates 14, 9, 30 and the end token. The loop stops when both rows have finished."""
    canvas = Canvas("A finished row gets padding until every row has finished", height=230)
    ids = [[0, 5, 27, 2, 0, 0], [6, 7, 14, 9, 30, 2]]
    width, end, pad = 2, 2, 0
    steps = range(1, len(ids[0]) - width + 1)

    def style(row: int, column: int) -> str:
        return {pad: "faint", end: "green"}.get(ids[row][column], "blue" if column < width else "orange")

    columns = [""] * width + [f"step {step}" for step in steps]
    grid = canvas.matrix(100, 62, ids, (68, 26), ["row 0", "row 1"], columns, style)
    canvas.text(grid[0][1].x, 51, "padded prompts", size=11)
    finished = [["yes" if end in row[width : width + step] else "no" for step in steps] for row in ids]
    names = ["Has row 0 finished?", "Has row 1 finished?"]
    canvas.matrix(236, 130, finished, (68, 24), names)
    canvas.legend(16, 208, blue="prompt", orange="generated", green="end token (id 2)", faint="padding (id 0)")
    return canvas


def bucketing() -> Canvas:
    """Four prompts of 2, 8, 3 and 7 tokens, in batches of two. In their original order they need 10 pad tokens. Sorted
    by length, with 8 beside 7 and 3 beside 2, they need only 2."""
    canvas = Canvas("Batches of two prompts need less padding when the lengths are similar", height=250)
    lengths = [2, 8, 3, 7]
    for x, name, groups in [(16, "original order", [[0, 1], [2, 3]]), (284, "longest first", [[1, 3], [2, 0]])]:
        padding = 0
        for number, group in enumerate(groups):
            width = max(lengths[index] for index in group)
            for place, index in enumerate(group):
                y, missing = 70 + 72 * number + 27 * place, width - lengths[index]
                canvas.text(x, y + 12, f"prompt {index}", align="left", size=11)
                canvas.tokens(x + 58, y, [""] * width, ["faint"] * missing + ["blue"] * lengths[index], width=19)
                padding += missing
        canvas.text(x, 50, f"{name}: {padding} pad tokens", align="left")
    canvas.legend(16, 228, blue="real token", faint="padding")
    return canvas


def shared_reading() -> Canvas:
    """Two timelines for four prompts. One at a time, each prompt pays for a long reading of the weights and a little
    arithmetic. In a batch, one reading is followed by the arithmetic for all four prompts, which ends much sooner."""
    canvas = Canvas("A batch reads the weights once for all of its rows", height=232)
    reading, arithmetic, prompts = 102, 24, range(4)
    canvas.text(16, 48, "four prompts, one at a time", align="left")
    canvas.text(16, 110, "four prompts in a batch", align="left")
    canvas.box(16, 122, reading, 28, "read weights", "purple")
    for prompt in prompts:
        x = 16 + prompt * (reading + arithmetic)
        canvas.box(x, 60, reading, 28, "read weights", "purple")
        canvas.box(x + reading, 60, arithmetic, 28, str(prompt), "orange")
        canvas.box(16 + reading + prompt * arithmetic, 122, arithmetic, 28, str(prompt), "orange")
    canvas.arrow((16, 168), (524, 168))
    canvas.text(524, 182, "time (a sketch, not a measurement)", align="right", size=11)
    canvas.legend(16, 210, purple="reading from memory", orange="arithmetic for prompt 0, 1, 2 or 3")
    return canvas
