"""Lesson 03b's figures."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.figures.canvas import Box, Canvas
from helpers.course.plain_llama import attention_weights

# The lesson's worked example.
_VOCABULARY = ["the", "bank", "savings", "river", "flooded"]
_TABLE = torch.tensor([[0.0, 0, 1], [1, 1, 1], [0, 2, 0], [2, 0, 0], [1, 0, 0]])
_IDS = [0, 3, 1, 4]
_WORDS = [_VOCABULARY[token] for token in _IDS]
_BANK = _WORDS.index("bank")
_QUERIES = _TABLE[_IDS] @ torch.tensor([[1.0, 0, 1], [0, 1, 1]]).T
_KEYS = _TABLE[_IDS] @ torch.tensor([[1.0, 0, -1], [0, 1, -1]]).T
_VALUES = _TABLE[_IDS] @ torch.tensor([[1.0, 0, 0], [0, 1, 0]]).T


def _written(matrix: Tensor, form: str = "g") -> list[list[str]]:
    """Adding 0.0 turns -0.0 into 0.0."""
    return [[format(number + 0.0, form).replace("inf", "∞") for number in row] for row in matrix.tolist()]


def _on_bank(row: int, _: int) -> str:
    return "orange" if row == _BANK else "plain"


def _spanning(boxes: Sequence[Box]) -> Box:
    first, last = boxes[0], boxes[-1]
    return Box(first.x, first.y, last.right[0] - first.x, last.bottom[1] - first.y)


def whole_model() -> Canvas:
    """A map of the model, read downwards, with a column for each token of "The capital of France is". Each id becomes a
    vector, passes through 30 layers of attention and an MLP, and ends as a row of logits. Only attention carries
    information between columns, from earlier tokens to later ones, and the last column's best logit is " Paris"."""
    canvas = Canvas("From ids to logits: only attention connects the tokens", height=478)
    tokens = canvas.tokens(122, 38, ["The", " capital", " of", " France", " is"], "blue", width=76)
    columns = [token.centre[0] for token in tokens]
    canvas.box(16, 188, 508, 148, style="faint")
    names = {50: "tokens", 84: "ids", 121: "embedding", 164: "hidden states", 362: "output head", 407: "logits"}
    for y, name in (names | {452: "best next token"}).items():
        canvas.text(16, y, name, align="left")
    canvas.text(24, 203, "30 layers of", align="left", size=11, bold=True)
    canvas.text(24, 244, "attention", align="left")
    canvas.text(24, 310, "MLP", align="left")
    canvas.box(122, 212, 392, 66, style="purple")
    for index, (x, token_id) in enumerate(zip(columns, [504, 3575, 282, 4649, 314], strict=True)):
        is_last = index == len(columns) - 1
        token = canvas.box(x - 26, 73, 52, 22, str(token_id), "blue", code=True)
        row = canvas.box(x - 38, 110, 76, 22, "look up", "purple", size=11)
        state = canvas.box(x - 38, 148, 76, 33, "576\nnumbers", "orange", size=11)
        mlp = canvas.box(x - 38, 298, 76, 24, "MLP", "purple", size=11)
        head = canvas.box(x - 38, 350, 76, 24, "score", "purple", size=11)
        logits = canvas.box(x - 38, 391, 76, 33, "49,152\nlogits", "green" if is_last else "faint", size=11)
        for above, below in [(token, row), (row, state), (state, mlp), (mlp, head), (head, logits)]:
            canvas.arrow(above.bottom, below.top)
        for later in columns[index + 1 :]:
            canvas.line((x, 218), (later, 272), style="orange", weight=1.2)
    canvas.arrow(logits.bottom, canvas.tokens(columns[-1] - 38, 440, [" Paris"], "green", width=76)[0].top)
    return canvas


def lookup() -> Canvas:
    """The ids 0, 3, 1 and 4 of "the river bank flooded" each choose one row of a five-row embedding table. The chosen
    rows, in the order of the text, are the hidden states."""
    canvas = Canvas("Each id chooses one row of the embedding table", height=232)
    features = ["water", "money", "unclear"]
    canvas.text(178, 48, "embedding table", "purple")
    canvas.text(452, 48, "hidden states", "orange")
    table = canvas.matrix(106, 82, _written(_TABLE), (48, 26), columns=features, style="purple")
    for token, word in enumerate(_VOCABULARY):
        canvas.text(16, table[token][0].centre[1], f"{token}  {word}", align="left")
    states = canvas.matrix(380, 95, _written(_TABLE[_IDS]), (48, 26), columns=features, style="orange")
    for position, token in enumerate(_IDS):
        y = states[position][0].centre[1]
        canvas.text(308, y, f"{token}  {_WORDS[position]}", align="left")
        canvas.arrow(table[token][-1].right, (304, y), style="blue")
    return canvas


def linear_layer() -> Canvas:
    """A linear layer with a matrix of two rows turns the input 2, 1, 3 into the output 5, -1. Each number of the output
    is the dot product of the input with one row of the matrix."""
    canvas = Canvas("A linear layer takes one dot product for each row of its matrix", height=216)
    x, weight = torch.tensor([[2.0, 1, 3]]), torch.tensor([[1.0, 0, 1], [0, 2, -1]])
    canvas.matrix(100, 44, _written(x), (36, 28), rows=["input x"], style="blue")
    rows = canvas.matrix(100, 100, _written(weight), (36, 36), rows=["row 0", "row 1"], style="purple")
    outputs = canvas.matrix(474, 100, _written(weight @ x.T), (44, 36), style="green")
    for row, output, factors in zip(rows, outputs, _written(weight), strict=True):
        signed = [f"({factor})" if factor.startswith("-") else factor for factor in factors]
        products = " + ".join(f"{a}×{b}" for a, b in zip(_written(x)[0], signed, strict=True))
        y = row[0].centre[1]
        canvas.arrow(row[-1].right, (244, y))
        canvas.text(252, y, products, align="left", size=14, code=True)
        canvas.arrow((436, y), output[0].left)
    canvas.text(154, 190, "weight, of shape [2, 3]", "purple")
    canvas.text(496, 190, "output", "green")
    return canvas


def scores_to_weights() -> Canvas:
    """Four tables, with a row for each query and a column for each key of "the river bank flooded". The row of "bank"
    starts as the scores -4, 4, 0, 2, is divided by 1.41, has its score for the later word "flooded" set to minus
    infinity, and ends after softmax as the attention weights 0.00, 0.94, 0.06, 0."""
    canvas = Canvas("From scores to attention weights, in four steps", height=392)
    scores = _QUERIES @ _KEYS.T
    scaled = scores / math.sqrt(2)
    hidden = scaled.masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(diagonal=1), -math.inf)
    rounded = _written(hidden.softmax(dim=-1), ".2f")
    weights = [row[:seen] + ["0"] * (len(row) - seen) for seen, row in enumerate(rounded, start=1)]

    def triangle(row: int, column: int) -> str:
        return "faint" if column > row else _on_bank(row, column)

    steps = [
        ("1. Score: take dot products", _written(scores), _on_bank),
        ("2. Scale: divide by √2 = 1.41", _written(scaled, ".2f"), _on_bank),
        ("3. Hide the later words", _written(hidden, ".2f"), triangle),
        ("4. Softmax along each row", weights, triangle),
    ]
    for index, (name, numbers, style) in enumerate(steps):
        left, top = 16 + 260 * (index % 2), 50 + 158 * (index // 2)
        canvas.text(left, top, name, align="left", bold=True)
        canvas.matrix(left + 54, top + 34, numbers, (48, 24), rows=_WORDS, columns=_WORDS, style=style)
    canvas.text(16, 368, "Rows are queries. Columns are keys.", align="left", size=11)
    canvas.legend(276, 368, orange="the row of “bank”", faint="hidden")
    return canvas


def weighted_sum() -> Canvas:
    """The attention weights of "bank" multiply the four words' values, and the products are added. The value of
    "river" has weight 0.94, so the result for "bank" is 1.94 for water and 0.06 for money. A last table gives the
    result for all four words."""
    canvas = Canvas("The result for “bank” is mostly the value of “river”", height=270)
    weights = attention_weights(_QUERIES, _KEYS)
    shares, results = weights[_BANK, :, None], weights @ _VALUES
    features = ["water", "money"]

    def seen(row: int, _: int) -> str:
        return "faint" if row > _BANK else "plain"

    def on_result(row: int, _: int) -> str:
        return "green" if row == _BANK else "plain"

    for x, name in [(94, "weight"), (180, "value"), (288, "product"), (480, "every result")]:
        canvas.text(x, 52, name, bold=True)
    canvas.matrix(72, 86, _written(shares, ".2f"), (44, 26), _WORDS, ["from “bank”"], "orange", shades=shares.tolist())
    canvas.matrix(136, 86, _written(_VALUES), (44, 26), columns=features, style=seen)
    products = canvas.matrix(244, 86, _written(shares * _VALUES, ".2f"), (44, 26), columns=features, style=seen)
    for row in products:
        canvas.text(126, row[0].centre[1], "×")
        canvas.text(234, row[0].centre[1], "=")
    total = canvas.matrix(
        244, 226, _written(results[_BANK, None], ".2f"), (44, 26), ["result for “bank”"], style="green"
    )
    canvas.arrow(_spanning(products[-1]).bottom, _spanning(total[0]).top)
    canvas.text(296, 207, "add", align="left")
    canvas.matrix(436, 86, _written(results, ".2f"), (44, 26), _WORDS, features, on_result)
    return canvas


def several_heads() -> Canvas:
    """The queries, keys and values of three tokens have four columns each. Head 0 takes columns 0 and 1 of all three,
    and head 1 takes columns 2 and 3. The two heads' results are joined side by side, and o_proj mixes them."""
    canvas = Canvas("Each head takes its own columns, for every token", height=438)
    blank = [[""] * 4] * 3

    def by_head(_: int, column: int) -> str:
        return "blue" if column < 2 else "orange"

    x = canvas.box(170, 38, 200, 24, "x: 3 tokens, 4 numbers each")
    heads = [canvas.box(70, 246, 160, 40, "head 0\ncolumns 0 and 1", "blue", size=11)]
    heads.append(canvas.box(310, 246, 160, 40, "head 1\ncolumns 2 and 3", "orange", size=11))
    for index, name in enumerate(["queries", "keys", "values"]):
        middle = 110 + 160 * index
        linear = canvas.box(middle - 40, 86, 80, 24, f"{name[0]}_proj", "purple", code=True)
        canvas.arrow(x.bottom, linear.top)
        canvas.arrow(linear.bottom, (middle, 128))
        canvas.text(middle, 137, name)
        rows = [f"token {token}" for token in range(3)] if index == 0 else []
        grid = canvas.matrix(middle - 40, 148, blank, (20, 16), rows=rows, style=by_head)
        for head, style, columns in [(heads[0], "blue", grid[-1][:2]), (heads[1], "orange", grid[-1][2:])]:
            canvas.arrow(_spanning(columns).bottom, (head.x + 30 + 50 * index, head.y), style=style)
    joined = canvas.matrix(230, 316, blank, (20, 16), style=by_head)
    canvas.arrow(heads[0].bottom, (heads[0].centre[0], 340), joined[1][0].left, style="blue")
    canvas.arrow(heads[1].bottom, (heads[1].centre[0], 340), joined[1][-1].right, style="orange")
    canvas.text(270, 304, "results, joined")
    mix = canvas.box(230, 394, 80, 28, "o_proj", "purple", code=True)
    canvas.arrow(_spanning(joined[-1]).bottom, mix.top)
    canvas.arrow(mix.right, canvas.box(340, 394, 184, 28, "result: the same shape as x", "green").left)
    return canvas


def gate() -> Canvas:
    """The input 1, 2 is widened to the gate 4, -6, 0 and to the numbers -2, 1, 5. SiLU turns the gate into 3.93, -0.01,
    0, so in the product only the first number gets through, and down_proj narrows the product to -7.87, 7.86. A plot
    shows that SiLU is near 0 for negative inputs, and near its input for large positive ones."""
    canvas = Canvas("The gate decides how much of each number gets through", height=400)
    x = torch.tensor([[1.0, 2]])
    raw = x @ torch.tensor([[2.0, 1], [-2, -2], [0, 0]]).T
    up = x @ torch.tensor([[0.0, -1], [1, 0], [1, 2]]).T
    product = F.silu(raw) * up
    result = product @ torch.tensor([[1.0, 1, 0], [-1, 0, 1]]).T

    def vector(middle: float, y: float, numbers: Tensor, style: str, form: str = "g") -> Box:
        left = middle - 23 * numbers.shape[1]
        return _spanning(canvas.matrix(left, y, _written(numbers, form), (46, 24), style=style)[0])

    def step(above: Box, name: str, below: Box, style: str = "purple") -> None:
        middle = below.centre[0]
        box = canvas.box(middle - 42, below.y - 38, 84, 22, name, style, code=True)
        canvas.arrow(above.bottom, box.top)
        canvas.arrow(box.bottom, below.top)

    given = vector(162, 38, x, "blue")
    canvas.text(given.x - 8, given.centre[1], "x", align="right", code=True)
    gates, ups = vector(85, 120, raw, "orange"), vector(239, 120, up, "orange")
    opened = vector(85, 196, F.silu(raw), "orange", ".2f")
    step(given, "gate_proj", gates)
    step(given, "up_proj", ups)
    step(gates, "SiLU", opened, "plain")
    times = canvas.circle((162, 250), 12, "×")
    canvas.arrow(opened.bottom, (85, 250), times.left)
    canvas.arrow(ups.bottom, (239, 250), times.right)
    gated = vector(162, 280, product, "orange", ".2f")
    canvas.arrow(times.bottom, gated.top)
    step(gated, "down_proj", vector(162, 358, result, "green", ".2f"))

    axes = canvas.plot(372, 130, 150, 170, "z (no unit)", "SiLU(z)")
    z = torch.linspace(-7, 5, 100)
    axes.plot(z, F.silu(z))
    axes.plot(raw[0], F.silu(raw[0]), "o")
    axes.set_xticks([-6, 0, 4])
    axes.text(-7, 0.5, "closed", size=12)
    axes.text(-0.6, 3.8, "open", size=12)
    return canvas


def one_layer() -> Canvas:
    """The hidden states run straight down through a layer. Twice, a branch takes a copy, normalises it, passes it
    through a block, and adds the block's result back. The first block is attention, and the second is the MLP."""
    canvas = Canvas("A layer adds two results to the hidden states", height=392)
    lane, branch = 110, 340
    above = canvas.box(lane - 80, 40, 160, 26, "hidden states in", "blue")
    blocks = [("input_layernorm", "attention", "self_attn"), ("post_attention_layernorm", "MLP", "mlp")]
    for index, (norm_name, block_name, field) in enumerate(blocks):
        top = 82 + 130 * index
        norm = canvas.box(branch - 130, top, 260, 28, f"RMS norm ({norm_name})", "purple")
        block = canvas.box(branch - 130, top + 48, 260, 28, f"{block_name} ({field})", "purple")
        plus = canvas.circle((lane, top + 100), 13, "+", "orange")
        canvas.arrow(above.bottom, plus.top, style="blue", weight=3)
        canvas.arrow((lane, norm.centre[1]), norm.left, style="blue")
        canvas.text(160, top + 3, "a copy", "blue", size=11)
        canvas.arrow(norm.bottom, block.top)
        canvas.arrow(block.bottom, (branch, plus.centre[1]), plus.right, style="orange")
        canvas.text(220, top + 89, "the block's result", "orange", size=11)
        canvas.text(lane - 10, top + 50, "residual\nconnection", "blue", align="right")
        above = plus
    canvas.arrow(
        above.bottom, canvas.box(lane - 80, 350, 160, 26, "hidden states out", "green").top, style="blue", weight=3
    )
    return canvas
