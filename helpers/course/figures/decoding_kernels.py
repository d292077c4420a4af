"""Lesson 16's figures."""

import math

import torch

from helpers.course.checking.checker import exercises_of
from helpers.course.figures.canvas import Box, Canvas
from helpers.quant.gptq.packing import pack

# The figures show what the reference answers do.
_EXERCISES = exercises_of("16_decoding_kernels")
_SCORES, _VALUES = torch.tensor([1.0, 2, 4, 3]), torch.tensor([10.0, 20, 30, 40])


def _summary(table: list[int]) -> list[float]:
    """The maximum, the total and the weighted sum for some tiles of the lesson's example."""
    pools = _SCORES[:, None], _VALUES[:, None]
    parts = _EXERCISES["paged_attention"].reference(torch.ones(1, 1), *pools, table, 2 * len(table), 2)
    return [part.item() for part in parts]


def _zone(canvas: Canvas, y: float, height: float, name: str) -> None:
    canvas.box(12, y, 516, height)
    canvas.text(20, y + 13, name, "faint", "left", size=11)


def _slots(canvas: Canvas, x: float, y: float, labels: str, style: str, width: float = 22) -> list[Box]:
    """A row of slots. A space is a slot with no token."""
    return [
        canvas.box(x + width * index, y, width, 22, label.strip(), style if label.strip() else "faint", code=True)
        for index, label in enumerate(labels)
    ]


def gather() -> Canvas:
    """Requests A, B and C have 8, 2 and 1 keys in the pool. The gather reads 24 slots and writes them as a padded
    rectangle of 3 rows by 8. Attention then reads those 24 slots again. That makes 72 moves for 11 keys."""
    canvas = Canvas("A gather moves a padded rectangle three times", height=268)
    canvas.text(16, 59, "the pool", align="left")
    for index, block in enumerate(["AAAA", "C   ", "AAAA", "BB  "]):
        _slots(canvas, 100 + 100 * index, 48, block, "blue")
    canvas.text(16, 157, "the copy", align="left")
    for row, labels in enumerate(["AAAAAAAA", "BB      ", "C       "]):
        _slots(canvas, 100, 124 + 22 * row, labels, "orange")
    canvas.arrow((188, 74), (188, 122))
    canvas.text(198, 88, "1. read 24 slots", align="left")
    canvas.text(198, 106, "2. write 24 slots", align="left")
    attention = canvas.box(420, 139, 100, 36, "attention")
    canvas.arrow((280, 157), attention.left)
    canvas.text(346, 144, "3. read 24 slots")
    canvas.text(16, 218, "72 slots are moved, and the requests have only 11 keys.", align="left")
    canvas.legend(16, 248, blue="a cached key", orange="its copy", faint="an unused slot, or padding")
    return canvas


def tiles() -> Canvas:
    """A long input lies in memory as five tiles. The third tile is loaded onto the chip, where it updates a small
    summary of the first two. Only the final result is stored back to memory."""
    canvas = Canvas("A kernel loads each tile once, and stores only the result", height=246)
    _zone(canvas, 38, 72, "memory: gigabytes, slow to reach")
    styles = ["blue", "blue", "orange", "plain", "plain"]
    inputs = [canvas.box(24 + 72 * n, 68, 68, 30, f"tile {n}", style) for n, style in enumerate(styles)]
    result = canvas.box(436, 68, 80, 30, "result", "green")
    _zone(canvas, 150, 82, "the chip: kilobytes, fast")
    tile = canvas.box(168, 182, 68, 36, "tile 2", "orange")
    summary = canvas.box(330, 182, 186, 36, "summary of the tiles so far", "blue")
    canvas.arrow(inputs[2].bottom, tile.top, style="orange")
    canvas.text(194, 130, "load", "orange", "right")
    canvas.arrow(tile.right, summary.left)
    canvas.text(283, 189, "update")
    canvas.arrow((476, 182), result.bottom, style="green")
    canvas.text(468, 130, "store, after the last tile", "green", "right")
    return canvas


def correction() -> Canvas:
    """After the scores 1 and 2, the maximum is 2 and the total is 1.37. The next tile holds 4 and 3, so the maximum
    rises to 4. The old total is multiplied by 0.135, the new powers 1 and 0.37 are added, and the total is 1.55."""
    canvas = Canvas("When the maximum rises, one product corrects the old total", height=292)
    floor, tall = 196, 100
    for left, count in ((30, 2), (250, 4)):
        maximum, total, _ = _summary([0, 1][: count // 2])
        canvas.text(left + 32 * count, 52, f"after tile {count // 2 - 1}: maximum {maximum:g}", bold=True)
        for index, score in enumerate(_SCORES[:count].tolist()):
            power, x = math.exp(score - maximum), left + 64 * index + 8
            canvas.box(x, floor - tall * power, 48, tall * power, style="blue" if index < count - 2 else "orange")
            canvas.text(x + 24, floor - tall * power - 10, f"{power:.2f}", code=True)
            canvas.text(x + 24, floor + 13, f"score {score:g}", size=11)
        canvas.line((left, floor), (left + 64 * count, floor))
        sums = "0.37 + 1.00" if count == 2 else "1.37 × 0.135 + 1.00 + 0.37"
        canvas.text(left + 32 * count, 236, f"total: {sums} = {total:.2f}")
    canvas.arrow((156, 128), (290, 160), style="blue", bend=-0.25)
    canvas.text(244, 108, "× $e^{2-4}$ = 0.135", "blue")
    canvas.legend(16, 272, orange="a power from the new tile", blue="a power inside the old total")
    return canvas


def attention_tile() -> Canvas:
    """Three queries are multiplied by a tile of four keys, which gives a table of scores with three rows and four
    columns. Its powers are multiplied by the tile's four values, which gives a row for each head to add to that head's
    weighted sum."""
    canvas = Canvas("One tile of keys and values serves all the heads that share it", height=310)

    def shape(x: float, y: float, rows: int, columns: int, name: str, axes: str, style: str) -> None:
        left, top = x - 7 * columns, y - 7 * rows
        canvas.matrix(left, top, [[""] * columns] * rows, cell=(14, 14), style=style)
        canvas.text(x, y + 47, name, bold=True)
        canvas.text(x, y + 65, axes, "faint", size=11, code=True)

    shape(90, 80, 3, 5, "queries", "[head, head_dim]", "blue")
    shape(270, 80, 5, 4, "tile of keys, transposed", "[head_dim, tile]", "orange")
    shape(450, 80, 3, 4, "scores", "[head, tile]", "plain")
    shape(90, 226, 3, 4, "powers", "[head, tile]", "plain")
    shape(270, 226, 4, 5, "tile of values", "[tile, head_dim]", "orange")
    shape(450, 226, 3, 5, "added to weighted", "[head, head_dim]", "green")
    for y in (80, 226):
        canvas.text(180, y, "@", size=16)
        canvas.text(360, y, "=", size=16)
    canvas.arrow((450, 156), (450, 178), (90, 178), (90, 203))
    canvas.text(270, 168, "scale, subtract each head's maximum so far, exp", size=11)
    return canvas


def offsets() -> Canvas:
    """Keys of four numbers lie one after another in memory. For positions 2 and 3, a column holding 8 and 12 is added
    to a row holding 0 to 3. The sum is a tile of the offsets 8 to 15."""
    canvas = Canvas("A column plus a row gives the offsets of a whole tile", height=236)
    styles = ["plain"] * 8 + ["orange"] * 8
    memory = [canvas.box(22 + 31 * n, 70, 31, 24, str(n), style, code=True) for n, style in enumerate(styles)]
    for key in range(4):
        canvas.bracket(memory[4 * key], memory[4 * key + 3], f"key {key}", styles[4 * key], above=True)
    cell = (31, 24)
    canvas.matrix(80, 128, [[8], [12]], cell)
    canvas.text(96, 202, "positions[:, None]\n* HEAD_DIM", size=11, code=True)
    canvas.text(160, 152, "+", size=16)
    canvas.matrix(200, 140, [[0, 1, 2, 3]], cell)
    canvas.text(262, 195, "dims[None, :]", size=11, code=True)
    canvas.text(358, 152, "=", size=16)
    canvas.matrix(394, 128, [[8, 9, 10, 11], [12, 13, 14, 15]], cell, style="orange")
    canvas.text(456, 195, "keys 2 and 3", "orange")
    return canvas


def in_place() -> Canvas:
    """A request has 6 tokens and the block table [2, 0], with blocks of 4. Its first tile is slots 8 to 11, in block 2.
    Its second tile is slots 0 and 1, in block 0. Slots 2 and 3 are unused, and are not read."""
    canvas = Canvas("Each tile is a block, read where it lies", height=226)
    canvas.text(16, 60, "block table", align="left")
    entries = canvas.tokens(200, 48, [2, 0], "plain", width=48)
    canvas.text(320, 60, "length 6", align="left")
    canvas.text(16, 141, "pool", align="left")
    canvas.text(16, 164, "slot", "faint", "left", size=11)
    owners = [("AA  ", "orange"), ("BBB ", "plain"), ("AAAA", "orange")]
    blocks = [_slots(canvas, 70 + 152 * n, 130, labels, style, width=35) for n, (labels, style) in enumerate(owners)]
    for number, box in enumerate(box for block in blocks for box in block):
        canvas.text(box.centre[0], 164, str(number), "faint", size=11)
    for number, block in enumerate(blocks):
        canvas.text(block[2].x, 182, f"block {number}")
    canvas.arrow(entries[0].bottom, (blocks[2][2].x, 128), style="orange")
    canvas.arrow(entries[1].bottom, (blocks[0][1].x, 128), style="orange")
    canvas.text(444, 206, "first tile: slots 8 to 11", "orange")
    canvas.text(146, 206, "second tile: slots 0 and 1", "orange")
    return canvas


def merge() -> Canvas:
    """Two programs each summarize two keys. Their maxima are 2 and 4, so the first summary is multiplied by 0.135 and
    the second by 1. The corrected totals add up to 1.55, and the corrected weighted sums to 47.92.
    The result is 30.9."""
    canvas = Canvas("Splits are corrected to one maximum, and then added", height=300)
    highest, whole_total, whole_weighted = _summary([0, 1])
    merged = f"total    {whole_total:6.2f}\nweighted {whole_weighted:6.2f}"
    both = canvas.box(130, 232, 150, 48, merged, code=True)
    for split, x in enumerate((30, 230)):
        maximum, total, weighted = _summary([split])
        first, second = _SCORES[2 * split : 2 * split + 2].tolist()
        canvas.text(x + 75, 50, f"program {split}", bold=True)
        keys = canvas.box(x, 62, 150, 24, f"scores {first:g} and {second:g}", "orange")
        lines = f"maximum  {maximum:6g}\ntotal    {total:6.2f}\nweighted {weighted:6.2f}"
        summary = canvas.box(x, 108, 150, 64, lines, "blue", code=True)
        canvas.arrow(keys.bottom, summary.top)
        canvas.arrow(summary.bottom, (both.x + 45 + 60 * split, both.y), style="blue")
        factor = f"× $e^{{{maximum:g}-{highest:g}}}$ = {math.exp(maximum - highest):.3g}"
        canvas.text(126 + 160 * split, 206, factor, "blue", "left" if split else "right")
    result = canvas.box(356, 241, 150, 30, f"result {whole_weighted / whole_total:.1f}", "green")
    canvas.arrow(both.right, result.left)
    canvas.text(318, 245, "divide")
    canvas.text(392, 140, "one kernel,\nmany programs", "faint", "left")
    return canvas


def packed_tile() -> Canvas:
    """One word is loaded from memory. On the chip it becomes eight codes, and then eight weights, with a zero point
    of 8 and a scale of 0.5. The weights are multiplied by eight inputs, and the sum, 5, is added to the output."""
    canvas = Canvas("The weights exist only on the chip", height=300)
    codes, inputs = [9, 6, 8, 12, 8, 8, 7, 10], [2, 1, 0, 1, 0, 0, 0, 3]
    weights = [0.5 * (code - 8) for code in codes]
    _zone(canvas, 38, 62, "memory")
    word = pack(torch.tensor(codes)[:, None], 4).item()
    packed = canvas.box(170, 60, 110, 26, f"0x{word % 2**32:08X}", "purple", code=True)
    canvas.box(296, 60, 110, 26, "zero point 8", "purple")
    canvas.box(416, 60, 100, 26, "scale 0.5", "purple")
    _zone(canvas, 126, 162, "the chip")
    canvas.matrix(164, 152, [codes], (44, 24), ["codes, lowest first"])
    canvas.matrix(164, 186, [[f"{weight:g}" for weight in weights]], (44, 24), ["0.5 × (code − 8)"], style="orange")
    canvas.matrix(164, 220, [inputs], (44, 24), ["x"], style="blue")
    canvas.arrow(packed.bottom, (packed.bottom[0], 150), style="purple")
    canvas.text(233, 113, "load 4 bytes for 8 weights", "purple", "left")
    product = sum(weight * x for weight, x in zip(weights, inputs, strict=True))
    canvas.text(340, 267, f"1 − 1 + 2 + 3 = {product:g} is added to the output", "green")
    return canvas
