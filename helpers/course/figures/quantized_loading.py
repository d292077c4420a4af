"""Lesson 06's figures."""

import math
from itertools import pairwise
from statistics import NormalDist

import numpy as np
import torch

from helpers.course.figures.canvas import STYLES, Box, Canvas
from helpers.course.nf4 import NF4_LEVELS

_ORDINARY = [0.12, -0.27, 0.43]
_NF4_BELL = NormalDist(0, 1 / NormalDist().inv_cdf(0.9677083))  # The curve from which NF4's levels were made.


def _read_back(weights: list[float]) -> list[float]:
    """Round to 15 even levels that reach the absmax."""
    scale = max(map(abs, weights)) / 7
    return [round(weight / scale) * scale for weight in weights]


def _bits(canvas: Canvas, x: float, y: float, bits: str, style: str, width: float = 15) -> list[Box]:
    return canvas.matrix(x, y, [list(bits)], cell=(width, 24), style=style)[0]


def number_formats() -> Canvas:
    """The bits that store the weight 0.3 in four formats. fp32 has 32 bits and gives 0.30000001, and bf16 has 16 and
    gives 0.30078. With 8 or 4 bits we store an integer, which counts steps whose size is stored separately."""
    canvas = Canvas("The weight 0.3 in four formats: fewer bits, fewer possible values", height=330)
    for y, name, dtype, size in [(62, "fp32", torch.float32, 32), (128, "bf16", torch.bfloat16, 16)]:
        value = torch.tensor(0.3, dtype=dtype).float()
        bits = f"{int(value.view(torch.int32)):032b}"[:size]
        canvas.text(16, y - 13, f"{name}: {size // 8} bytes, read as {float(value):.8f}", align="left")
        _bits(canvas, 16, y, bits[:1], "plain")
        _bits(canvas, 31, y, bits[1:9], "purple")
        _bits(canvas, 151, y, bits[9:], "blue")
    for y, size, memory in [(194, 8, "1 byte"), (260, 4, "half a byte")]:
        largest = 2 ** (size - 1) - 1
        code = round(0.3 * largest)
        canvas.text(16, y - 13, f"{size}-bit integer: {memory}, {2**size} patterns", align="left")
        _bits(canvas, 16, y, f"{code:0{size}b}", "orange")
        canvas.text(151, y + 12, f"{code} steps of 1/{largest} = {code / largest:.3f}", "orange", align="left")
    canvas.legend(16, 310, plain="sign", purple="exponent", blue="fraction", orange="integer")
    return canvas


def _number_line(canvas: Canvas, y: float, weights: list[float]) -> None:
    """Draw 15 levels along a line, and an arrow from each weight to its level."""
    scale = max(weights) / 7
    centre, spacing = 270.0, 34.0
    canvas.line((centre - 7 * spacing, y), (centre + 7 * spacing, y))
    for code in range(-7, 8):
        x = centre + code * spacing
        canvas.line((x, y - 4), (x, y + 4))
        canvas.text(x, y + 16, f"{code * scale:.1f}", size=11)
    for weight, level in zip(weights, _read_back(weights), strict=True):
        style = "green" if level else "red"
        x = centre + weight / scale * spacing
        canvas.arrow((x, y - 34), (centre + level / scale * spacing, y - 5), style=style)
        canvas.circle((x, y - 38), 4, style="blue")
        if level:
            canvas.text(x, y - 54, f"{weight:.2f}", "blue")


def one_scale() -> Canvas:
    """Two number lines with 15 levels each. When the absmax is 0.7, the weights 0.12, -0.27 and 0.43 round to nearby
    levels. When an outlier makes the absmax 7, the levels are 1 apart, and all three weights round to 0."""
    canvas = Canvas("One outlier spreads the levels, and the other weights become 0", height=315)
    canvas.text(16, 48, "No outlier: the absmax is 0.7, so the levels are 0.1 apart", align="left")
    _number_line(canvas, 128, [*_ORDINARY, 0.7])
    canvas.text(16, 180, "With an outlier: the absmax is 7.0, so the levels are 1.0 apart", align="left")
    _number_line(canvas, 260, [*_ORDINARY, 7.0])
    canvas.text(272, 206, "-0.27, 0.12, 0.43", "blue")
    canvas.text(306, 238, "all three round to 0", "red", align="left")
    canvas.text(270, 297, "the 15 levels", "faint")
    return canvas


def small_and_large_kl() -> Canvas:
    """Three bar charts compare the original probabilities 0.7, 0.2 and 0.1 with a quantized model's. At a KL of 0.006
    the bars almost match. At 0.085 they differ, but the best token is the same. At 1.168 the best token is wrong."""
    canvas = Canvas("What a small and a large KL divergence look like", height=290)
    original = [0.7, 0.2, 0.1]
    panels = {"almost the same": [0.65, 0.24, 0.11], "same best token": [0.5, 0.3, 0.2], "wrong token": [0.1, 0.2, 0.7]}
    places = np.arange(3)
    for index, (verdict, quantized) in enumerate(panels.items()):
        x = 68 + 156 * index
        kl = sum(p * math.log(p / q) for p, q in zip(original, quantized, strict=True))
        canvas.text(x + 70, 48, f"KL = {kl:.3f} nats", bold=True)
        canvas.text(x + 70, 66, verdict)
        axes = canvas.plot(x, 82, 140, 130, "next token", "" if index else "probability")
        axes.bar(places - 0.19, original, 0.36, color=STYLES["blue"].fill, edgecolor=STYLES["blue"].edge)
        axes.bar(places + 0.19, quantized, 0.36, color=STYLES["orange"].fill, edgecolor=STYLES["orange"].edge, ls="--")
        axes.set(xticks=places, xticklabels=["Paris", "Lyon", "Rome"], ylim=(0, 0.8))
        axes.tick_params(labelleft=index == 0)
    canvas.legend(68, 270, blue="original model, p (left)", orange="quantized model, q (right)")
    return canvas


def smaller_blocks() -> Canvas:
    """Eight weights, the last of them an outlier, are rounded to 15 levels in three ways. With one absmax for the
    layer, seven weights become 0. With one for each row, three do. With one for each block of two, only one does."""
    canvas = Canvas("An outlier harms only the weights that share its absmax", height=350)
    weights = [*_ORDINARY, 0.35, 0.31, -0.18, 0.22, 7.0]
    left, width = 112, 51
    canvas.text(16, 80, "the weights", align="left")
    given = canvas.tokens(left, 68, [f"{weight:.2f}" for weight in weights], "blue", width - 3)
    canvas.bracket(given[0], given[3], "row 0", above=True)
    canvas.bracket(given[4], given[7], "row 1", above=True)
    for y, name, size in [(116, "layer", 8), (186, "row", 4), (256, "block of 2", 2)]:
        canvas.text(16, y + 12, f"one absmax\na {name}", align="left")
        for start in range(0, len(weights), size):
            block = weights[start : start + size]
            levels = _read_back(block)
            styles = ["green" if level else "red" for level in levels]
            boxes = canvas.tokens(left + start * width, y, [f"{level:.2f}" for level in levels], styles, width - 3)
            canvas.bracket(boxes[0], boxes[-1], f"absmax {max(map(abs, block)):.2f}")
    canvas.legend(left, 330, green="read back close to the weight", red="read back as 0")
    return canvas


def _strips(canvas: Canvas, y: float, levels: list[float], style: str) -> None:
    """Draw the bell curve, cut at the levels, with each strip's share of the area."""
    axes = canvas.plot(48, y, 472, 112, "weight ÷ its block's absmax", "how common")
    for low, high in pairwise(levels):
        values = np.linspace(low, high, 12)
        heights = [_NF4_BELL.pdf(value) for value in values]
        axes.fill_between(values, heights, facecolor=STYLES[style].fill, edgecolor=STYLES[style].edge)
        share = (_NF4_BELL.cdf(high) - _NF4_BELL.cdf(low)) / (_NF4_BELL.cdf(1) - _NF4_BELL.cdf(-1))
        axes.text((low + high) / 2, 0.035, f"{100 * share:.0f}", ha="center", size=11)
    axes.set(xlim=(-1.02, 1.02), ylim=(0, 0.76), xticks=[-1, -0.5, 0, 0.5, 1], yticks=[])


def equal_areas() -> Canvas:
    """A bell curve is cut into strips at the levels. With evenly spaced levels, a strip holds from 3% to 11% of the
    weights. With NF4's levels, the strips are narrow in the middle and wide at the ends, and each holds 6% or 7%."""
    canvas = Canvas("NF4's levels cut the bell curve into almost equal areas", height=440)
    canvas.text(16, 48, "Evenly spaced levels: equal widths, unequal shares", "blue", align="left")
    _strips(canvas, 62, [code / 7 for code in range(-7, 8)], "blue")
    canvas.text(16, 236, "NF4's levels: unequal widths, almost equal shares", "green", align="left")
    _strips(canvas, 250, NF4_LEVELS.tolist(), "green")
    canvas.text(16, 420, "Each upright line is a level. Each number is a strip's share of the area (%).", align="left")
    return canvas


def packing() -> Canvas:
    """Codes 10 and 13 each fill a byte whose high four bits are unused zeros. Packing puts 1010 in the high half of
    one byte and 1101 in its low half, which makes the byte 173."""
    canvas = Canvas("Packing stores two 4-bit codes in one byte", height=280)
    first, second, width = 10, 13, 28
    for x, name, code, style, target in [(30, "first", first, "blue", 214), (286, "second", second, "orange", 326)]:
        canvas.text(x + 4 * width, 50, f"{name} code: {code}", style)
        _bits(canvas, x, 64, "0000", "faint", width)
        _bits(canvas, x + 4 * width, 64, f"{code:04b}", style, width)
        canvas.text(x + 2 * width, 101, "unused", "faint")
        canvas.arrow((x + 6 * width, 92), (target, 142), style=style)
    byte = f"{first:04b}{second:04b}"
    worths = [2**place for place in reversed(range(8))]
    canvas.text(150, 157, "a place is worth", align="right", size=11)
    canvas.text(150, 180, "one byte", align="right")
    names = [str(worth) for worth in worths]
    halves = ["blue"] * 4 + ["orange"] * 4
    (boxes,) = canvas.matrix(158, 168, [list(byte)], cell=(width, 24), columns=names, style=lambda _, j: halves[j])
    canvas.bracket(boxes[0], boxes[3], "high four bits", "blue")
    canvas.bracket(boxes[4], boxes[7], "low four bits", "orange")
    terms = " + ".join(name for name, bit in zip(names, byte, strict=True) if bit == "1")
    canvas.text(270, 252, f"{terms} = {int(byte, 2)}", "green", bold=True)
    return canvas


def packed_kernel() -> Canvas:
    """Three ways to multiply by a block of 64 weights. An fp32 layer reads 256 bytes. A layer that dequantizes first
    reads 36 bytes, writes 256 and reads those 256 again. A kernel that unpacks as it multiplies reads only the 36."""
    canvas = Canvas("The bytes that travel for one block of 64 weights", height=420)
    canvas.text(111, 48, "in memory", "faint")
    canvas.text(429, 48, "in the processor", "faint")

    def trip(y: float, stored: str, style: str, work: str, num_bytes: int) -> tuple[Box, Box]:
        source, target = canvas.box(16, y, 190, 30, stored, style), canvas.box(334, y, 190, 30, work)
        canvas.arrow(source.right, target.left, style=style)
        canvas.text(270, y + 4, f"read {num_bytes}", style)
        return source, target

    canvas.text(16, 76, "An fp32 layer: 256 bytes", align="left", bold=True)
    trip(92, "fp32 weights", "purple", "multiply", 256)

    canvas.text(16, 160, "NF4, dequantized first: 36 + 256 + 256 = 548 bytes", "red", align="left", bold=True)
    _, dequantize = trip(176, "packed codes and absmax", "purple", "dequantize", 36)
    matrix, _ = trip(262, "a temporary fp32 matrix", "red", "multiply", 256)
    canvas.arrow(dequantize.bottom, (429, 238), (111, 238), matrix.top, style="red")
    canvas.text(270, 227, "write 256", "red")

    canvas.text(16, 330, "NF4, read packed by a kernel: 36 bytes", "green", align="left", bold=True)
    trip(346, "packed codes and absmax", "purple", "dequantize and multiply", 36)
    canvas.text(524, 396, "The fp32 weights never leave the processor.", "green", align="right")
    return canvas


def _batch(canvas: Canvas, y: float, neighbour: list[float], name: str, verdict: str) -> None:
    rows = [[0.4, 2.3, -0.9, 1.2], neighbour]
    styles = ["blue" if max(map(abs, column)) >= 6 else "orange" for column in zip(*rows, strict=True)]
    canvas.matrix(110, y, rows, cell=(48, 26), rows=["your token", name], style=lambda _, j: styles[j])
    canvas.text(320, y + 26, verdict, align="left")


def outlier_columns() -> Canvas:
    """The same token's input in two batches. Beside a neighbour with small values, all four columns are rounded to
    int8. Beside a neighbour that holds 8.0 in the third column, that column stays in floating point for both rows."""
    canvas = Canvas("A neighbour's outlier changes how your input is rounded", height=235)
    canvas.text(206, 46, "the layer's input")
    _batch(canvas, 60, [1.1, -0.5, 0.8, 0.3], "neighbour 1", "No value reaches 6.\nYour -0.9 is rounded.")
    _batch(canvas, 136, [0.7, 1.6, 8.0, -0.2], "neighbour 2", "8.0 makes an outlier column.\nYour -0.9 stays exact.")
    canvas.legend(110, 214, orange="rounded to int8", blue="kept in floating point")
    return canvas
