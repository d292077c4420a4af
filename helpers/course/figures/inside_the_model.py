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


def _titled(height: int, title: str) -> Canvas:
    c = Canvas(height)
    c.text(16, 18, title, align="left", bold=True)
    return c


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
    c = _titled(478, "From ids to logits: only attention connects the tokens")
    tokens = c.tokens(122, 38, ["The", " capital", " of", " France", " is"], "blue", width=76)
    columns = [token.centre[0] for token in tokens]
    c.box(16, 188, 508, 148, style="faint")
    names = {50: "tokens", 84: "ids", 121: "embedding", 164: "hidden states", 362: "output head", 407: "logits"}
    for y, name in (names | {452: "best next token"}).items():
        c.text(16, y, name, align="left")
    c.text(24, 203, "30 layers of", align="left", size=11, bold=True)
    c.text(24, 244, "attention", align="left")
    c.text(24, 310, "MLP", align="left")
    c.box(122, 212, 392, 66, style="purple")
    for index, (x, token_id) in enumerate(zip(columns, [504, 3575, 282, 4649, 314], strict=True)):
        is_last = index == len(columns) - 1
        token = c.box(x - 26, 73, 52, 22, str(token_id), "blue", code=True)
        row = c.box(x - 38, 110, 76, 22, "look up", "purple", size=11)
        state = c.box(x - 38, 148, 76, 33, "576\nnumbers", "orange", size=11)
        mlp = c.box(x - 38, 298, 76, 24, "MLP", "purple", size=11)
        head = c.box(x - 38, 350, 76, 24, "score", "purple", size=11)
        logits = c.box(x - 38, 391, 76, 33, "49,152\nlogits", "green" if is_last else "faint", size=11)
        for above, below in [(token, row), (row, state), (state, mlp), (mlp, head), (head, logits)]:
            c.arrow(above.bottom, below.top)
        for later in columns[index + 1 :]:
            c.line((x, 218), (later, 272), style="orange", weight=1.2)
    c.arrow(logits.bottom, c.tokens(columns[-1] - 38, 440, [" Paris"], "green", width=76)[0].top)
    return c


def lookup() -> Canvas:
    """The ids 0, 3, 1 and 4 of "the river bank flooded" each choose one row of a five-row embedding table. The chosen
    rows, in the order of the text, are the hidden states."""
    c = _titled(232, "Each id chooses one row of the embedding table")
    features = ["water", "money", "unclear"]
    c.text(178, 48, "embedding table", "purple")
    c.text(452, 48, "hidden states", "orange")
    table = c.matrix(106, 82, _written(_TABLE), (48, 26), columns=features, style="purple")
    for token, word in enumerate(_VOCABULARY):
        c.text(16, table[token][0].centre[1], f"{token}  {word}", align="left")
    states = c.matrix(380, 95, _written(_TABLE[_IDS]), (48, 26), columns=features, style="orange")
    for position, token in enumerate(_IDS):
        y = states[position][0].centre[1]
        c.text(308, y, f"{token}  {_WORDS[position]}", align="left")
        c.arrow(table[token][-1].right, (304, y), style="blue")
    return c


def linear_layer() -> Canvas:
    """A linear layer with a matrix of two rows turns the input 2, 1, 3 into the output 5, -1. Each number of the output
    is the dot product of the input with one row of the matrix."""
    c = _titled(216, "A linear layer takes one dot product for each row of its matrix")
    x, weight = torch.tensor([[2.0, 1, 3]]), torch.tensor([[1.0, 0, 1], [0, 2, -1]])
    c.matrix(100, 44, _written(x), (36, 28), rows=["input x"], style="blue")
    rows = c.matrix(100, 100, _written(weight), (36, 36), rows=["row 0", "row 1"], style="purple")
    outputs = c.matrix(474, 100, _written(weight @ x.T), (44, 36), style="green")
    for row, output, factors in zip(rows, outputs, _written(weight), strict=True):
        signed = [f"({factor})" if factor.startswith("-") else factor for factor in factors]
        products = " + ".join(f"{a}×{b}" for a, b in zip(_written(x)[0], signed, strict=True))
        y = row[0].centre[1]
        c.arrow(row[-1].right, (244, y))
        c.text(252, y, products, align="left", size=14, code=True)
        c.arrow((436, y), output[0].left)
    c.text(154, 190, "weight, of shape [2, 3]", "purple")
    c.text(496, 190, "output", "green")
    return c


def scores_to_weights() -> Canvas:
    """Four tables, with a row for each query and a column for each key of "the river bank flooded". The row of "bank"
    starts as the scores -4, 4, 0, 2, is divided by 1.41, has its score for the later word "flooded" set to minus
    infinity, and ends after softmax as the attention weights 0.00, 0.94, 0.06, 0."""
    c = _titled(392, "From scores to attention weights, in four steps")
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
        c.text(left, top, name, align="left", bold=True)
        c.matrix(left + 54, top + 34, numbers, (48, 24), rows=_WORDS, columns=_WORDS, style=style)
    c.text(16, 368, "Rows are queries. Columns are keys.", align="left", size=11)
    c.legend(276, 368, orange="the row of “bank”", faint="hidden")
    return c


def weighted_sum() -> Canvas:
    """The attention weights of "bank" multiply the four words' values, and the products are added. The value of
    "river" has weight 0.94, so the result for "bank" is 1.94 for water and 0.06 for money. A last table gives the
    result for all four words."""
    c = _titled(270, "The result for “bank” is mostly the value of “river”")
    weights = attention_weights(_QUERIES, _KEYS)
    shares, results = weights[_BANK, :, None], weights @ _VALUES
    features = ["water", "money"]

    def seen(row: int, _: int) -> str:
        return "faint" if row > _BANK else "plain"

    def on_result(row: int, _: int) -> str:
        return "green" if row == _BANK else "plain"

    for x, name in [(94, "weight"), (180, "value"), (288, "product"), (480, "every result")]:
        c.text(x, 52, name, bold=True)
    c.matrix(72, 86, _written(shares, ".2f"), (44, 26), _WORDS, ["from “bank”"], "orange", shades=shares.tolist())
    c.matrix(136, 86, _written(_VALUES), (44, 26), columns=features, style=seen)
    products = c.matrix(244, 86, _written(shares * _VALUES, ".2f"), (44, 26), columns=features, style=seen)
    for row in products:
        c.text(126, row[0].centre[1], "×")
        c.text(234, row[0].centre[1], "=")
    total = c.matrix(244, 226, _written(results[_BANK, None], ".2f"), (44, 26), ["result for “bank”"], style="green")
    c.arrow(_spanning(products[-1]).bottom, _spanning(total[0]).top)
    c.text(296, 207, "add", align="left")
    c.matrix(436, 86, _written(results, ".2f"), (44, 26), _WORDS, features, on_result)
    return c


def several_heads() -> Canvas:
    """The queries, keys and values of three tokens have four columns each. Head 0 takes columns 0 and 1 of all three,
    and head 1 takes columns 2 and 3. The two heads' results are joined side by side, and o_proj mixes them."""
    c = _titled(438, "Each head takes its own columns, for every token")
    blank = [[""] * 4] * 3

    def by_head(_: int, column: int) -> str:
        return "blue" if column < 2 else "orange"

    x = c.box(170, 38, 200, 24, "x: 3 tokens, 4 numbers each")
    heads = [c.box(70, 246, 160, 40, "head 0\ncolumns 0 and 1", "blue", size=11)]
    heads.append(c.box(310, 246, 160, 40, "head 1\ncolumns 2 and 3", "orange", size=11))
    for index, name in enumerate(["queries", "keys", "values"]):
        middle = 110 + 160 * index
        linear = c.box(middle - 40, 86, 80, 24, f"{name[0]}_proj", "purple", code=True)
        c.arrow(x.bottom, linear.top)
        c.arrow(linear.bottom, (middle, 128))
        c.text(middle, 137, name)
        rows = [f"token {token}" for token in range(3)] if index == 0 else []
        grid = c.matrix(middle - 40, 148, blank, (20, 16), rows=rows, style=by_head)
        for head, style, columns in [(heads[0], "blue", grid[-1][:2]), (heads[1], "orange", grid[-1][2:])]:
            c.arrow(_spanning(columns).bottom, (head.x + 30 + 50 * index, head.y), style=style)
    joined = c.matrix(230, 316, blank, (20, 16), style=by_head)
    c.arrow(heads[0].bottom, (heads[0].centre[0], 340), joined[1][0].left, style="blue")
    c.arrow(heads[1].bottom, (heads[1].centre[0], 340), joined[1][-1].right, style="orange")
    c.text(270, 304, "results, joined")
    mix = c.box(230, 394, 80, 28, "o_proj", "purple", code=True)
    c.arrow(_spanning(joined[-1]).bottom, mix.top)
    c.arrow(mix.right, c.box(340, 394, 184, 28, "result: the same shape as x", "green").left)
    return c


def gate() -> Canvas:
    """The input 1, 2 is widened to the gate 4, -6, 0 and to the numbers -2, 1, 5. SiLU turns the gate into 3.93, -0.01,
    0, so in the product only the first number gets through, and down_proj narrows the product to -7.87, 7.86. A plot
    shows that SiLU is near 0 for negative inputs, and near its input for large positive ones."""
    c = _titled(400, "The gate decides how much of each number gets through")
    x = torch.tensor([[1.0, 2]])
    raw = x @ torch.tensor([[2.0, 1], [-2, -2], [0, 0]]).T
    up = x @ torch.tensor([[0.0, -1], [1, 0], [1, 2]]).T
    product = F.silu(raw) * up
    result = product @ torch.tensor([[1.0, 1, 0], [-1, 0, 1]]).T

    def vector(middle: float, y: float, numbers: Tensor, style: str, form: str = "g") -> Box:
        left = middle - 23 * numbers.shape[1]
        return _spanning(c.matrix(left, y, _written(numbers, form), (46, 24), style=style)[0])

    def step(above: Box, name: str, below: Box, style: str = "purple") -> None:
        middle = below.centre[0]
        box = c.box(middle - 42, below.y - 38, 84, 22, name, style, code=True)
        c.arrow(above.bottom, box.top)
        c.arrow(box.bottom, below.top)

    given = vector(162, 38, x, "blue")
    c.text(given.x - 8, given.centre[1], "x", align="right", code=True)
    gates, ups = vector(85, 120, raw, "orange"), vector(239, 120, up, "orange")
    opened = vector(85, 196, F.silu(raw), "orange", ".2f")
    step(given, "gate_proj", gates)
    step(given, "up_proj", ups)
    step(gates, "SiLU", opened, "plain")
    times = c.circle((162, 250), 12, "×")
    c.arrow(opened.bottom, (85, 250), times.left)
    c.arrow(ups.bottom, (239, 250), times.right)
    gated = vector(162, 280, product, "orange", ".2f")
    c.arrow(times.bottom, gated.top)
    step(gated, "down_proj", vector(162, 358, result, "green", ".2f"))

    axes = c.plot(372, 130, 150, 170, "z (no unit)", "SiLU(z)")
    z = torch.linspace(-7, 5, 100)
    axes.plot(z, F.silu(z))
    axes.plot(raw[0], F.silu(raw[0]), "o")
    axes.set_xticks([-6, 0, 4])
    axes.text(-7, 0.5, "closed", size=12)
    axes.text(-0.6, 3.8, "open", size=12)
    return c


def one_layer() -> Canvas:
    """The hidden states run straight down through a layer. Twice, a branch takes a copy, normalises it, passes it
    through a block, and adds the block's result back. The first block is attention, and the second is the MLP."""
    c = _titled(392, "A layer adds two results to the hidden states")
    lane, branch = 110, 340
    above = c.box(lane - 80, 40, 160, 26, "hidden states in", "blue")
    blocks = [("input_layernorm", "attention", "self_attn"), ("post_attention_layernorm", "MLP", "mlp")]
    for index, (norm_name, block_name, field) in enumerate(blocks):
        top = 82 + 130 * index
        norm = c.box(branch - 130, top, 260, 28, f"RMS norm ({norm_name})", "purple")
        block = c.box(branch - 130, top + 48, 260, 28, f"{block_name} ({field})", "purple")
        plus = c.circle((lane, top + 100), 13, "+", "orange")
        c.arrow(above.bottom, plus.top, style="blue", weight=3)
        c.arrow((lane, norm.centre[1]), norm.left, style="blue")
        c.text(160, top + 3, "a copy", "blue", size=11)
        c.arrow(norm.bottom, block.top)
        c.arrow(block.bottom, (branch, plus.centre[1]), plus.right, style="orange")
        c.text(220, top + 89, "the block's result", "orange", size=11)
        c.text(lane - 10, top + 50, "residual\nconnection", "blue", align="right")
        above = plus
    c.arrow(above.bottom, c.box(lane - 80, 350, 160, 26, "hidden states out", "green").top, style="blue", weight=3)
    return c
