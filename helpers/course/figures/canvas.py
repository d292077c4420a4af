"""The one style of the lessons' figures: boxes, arrows, tokens, matrices and plots on a white card.

Coordinates are pixels, from the top left corner of the card. The card is opaque, so it suits a dark page too.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

import numpy as np
from matplotlib import patches
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from PIL import Image

from helpers.course.widgets.page import visible

WIDTH = 540  # JupyterLab leaves 557 pixels of a 1,024-pixel window.
SHARPNESS = 2  # Pixels of the image for each pixel of the page, as a high-density screen needs.
COLOURS = 64  # In the PNG's palette. Fewer colours make a smaller file.
SMALLEST_TEXT = 11

Point = tuple[float, float]
Align = Literal["left", "center", "right"]


@dataclass(frozen=True)
class Style:
    fill: str
    edge: str
    ink: str
    dashes: Any = "solid"


# The explorers' colours. Borders differ too, so that colour is not the only signal.
STYLES = {
    "plain": Style("#ffffff", "#6b7280", "#1f2937"),
    "faint": Style("#f3f4f6", "#c4c9d1", "#6b7280"),
    "blue": Style("#dbeafe", "#3b82f6", "#1d4ed8"),
    "orange": Style("#fde9c4", "#d97706", "#b45309", (0, (4, 1.5))),
    "green": Style("#d1fae5", "#059669", "#047857", (0, (1, 1))),
    "red": Style("#fee2e2", "#ef4444", "#b91c1c", (0, (5, 1.5, 1, 1.5))),
    "purple": Style("#ede9fe", "#8b5cf6", "#6d28d9"),
}


@dataclass(frozen=True)
class Box:
    """Where something was drawn. Its sides are points for arrows to start and end at."""

    x: float
    y: float
    width: float
    height: float

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    @property
    def top(self) -> Point:
        return self.centre[0], self.y

    @property
    def bottom(self) -> Point:
        return self.centre[0], self.y + self.height

    @property
    def left(self) -> Point:
        return self.x, self.centre[1]

    @property
    def right(self) -> Point:
        return self.x + self.width, self.centre[1]


class Canvas:
    def __init__(self, title: str, height: int) -> None:
        """The title states the figure's point."""
        self.height = height
        self._figure = Figure(figsize=(WIDTH / 72, height / 72), dpi=72 * SHARPNESS)  # A point is a pixel of the page.
        self._agg = FigureCanvasAgg(self._figure)
        self._card: Any = self._figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        self._card.set_axis_off()
        self._plots: list[Any] = []
        self._boxed: list[tuple[Any, Box]] = []
        self.text(16, 18, title, align="left", bold=True)

    def text(
        self,
        x: float,
        y: float,
        words: str,
        style: str = "plain",
        align: Align = "center",
        size: float = 12,
        bold: bool = False,
        code: bool = False,
    ) -> None:
        """Write `words` with their middle at the height `y`. `code` chooses a font of fixed width."""
        font = {"size": size, "weight": "bold" if bold else "normal"}
        font["family"] = "DejaVu Sans Mono" if code else "DejaVu Sans"
        vertical = "center"
        if "\n" not in words:  # Neighbours then share a baseline, whatever their letters.
            vertical, y = "baseline", y + 0.35 * size
        self._card.text(x, y, words, color=STYLES[style].ink, ha=align, va=vertical, linespacing=1.35, **font)

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        label: str = "",
        style: str = "plain",
        size: float = 12,
        code: bool = False,
    ) -> Box:
        """Draw a box whose top left corner is at (x, y). What is drawn later lies on top."""
        look, box = STYLES[style], Box(x, y, width, height)
        outline = {"facecolor": look.fill, "edgecolor": look.edge, "linestyle": look.dashes}
        corners = f"round,pad=0,rounding_size={min(3, width / 2, height / 2)}"
        self._card.add_patch(patches.FancyBboxPatch((x, y), width, height, corners, **outline))
        self._label(box, label, "faint" if style == "faint" else "plain", size, code)
        return box

    def tokens(
        self, x: float, y: float, tokens: Sequence[object], styles: str | Sequence[str] = "plain", width: float = 0
    ) -> list[Box]:
        """Draw a row of boxes, 24 high. Without a `width`, each box is as wide as its text. A space shows as a dot."""
        boxes = []
        each_style = [styles] * len(tokens) if isinstance(styles, str) else styles
        for token, style in zip(tokens, each_style, strict=True):
            label = visible(token)
            boxes.append(self.box(x, y, width or 7.3 * len(label) + 10, 24, label, style, code=True))
            x += boxes[-1].width + 3
        return boxes

    def matrix(
        self,
        x: float,
        y: float,
        values: Sequence[Sequence[object]],
        cell: Point = (40, 24),
        rows: Sequence[str] = (),
        columns: Sequence[str] = (),
        style: str | Callable[[int, int], str] = "plain",
        shades: Sequence[Sequence[float]] | None = None,
    ) -> list[list[Box]]:
        """Draw a grid of `values`, with names to the left of the rows and above the columns.

        `style(row, column)` colours each cell. `shades`, from 0 to 1, make the grid a heat map in that colour.
        """
        width, height = cell
        boxes = [[Box(x + j * width, y + i * height, *cell) for j in range(len(row))] for i, row in enumerate(values)]
        for i, row in enumerate(boxes):
            for j, box in enumerate(row):
                name = style if isinstance(style, str) else style(i, j)
                fill = STYLES[name].fill if shades is None else to_rgba(STYLES[name].edge, 0.7 * shades[i][j])
                self._card.add_patch(patches.Rectangle((box.x, box.y), *cell, fc=fill, ec="#9ca3af", lw=0.7))
                if shades is None and STYLES[name].dashes != "solid":
                    self._outline(box, STYLES[name])
                self._label(box, str(values[i][j]), "faint" if name == "faint" else "plain", 12, code=True)
        for i, name in enumerate(rows):
            self.text(x - 6, y + (i + 0.5) * height, name, align="right")
        for j, name in enumerate(columns):
            self.text(x + (j + 0.5) * width, y - 11, name, size=SMALLEST_TEXT)
        return boxes

    def line(self, *points: Point, style: str = "plain", weight: float = 1, dashed: bool = False) -> None:
        xs, ys = zip(*points, strict=True)
        self._card.plot(xs, ys, color=STYLES[style].edge, lw=weight, ls="--" if dashed else "-", zorder=2)

    def arrow(self, *points: Point, style: str = "plain", weight: float = 1.2, bend: float = 0) -> None:
        """Draw an arrow through `points`. A `bend` of about 0.3, of either sign, curves its last stretch."""
        if len(points) > 2:
            self.line(*points[:-1], style=style, weight=weight)
        arrow = patches.FancyArrowPatch(points[-2], points[-1], arrowstyle="-|>", shrinkA=0, shrinkB=1, zorder=2)
        arrow.set(color=STYLES[style].edge, linewidth=weight, mutation_scale=11, connectionstyle=f"arc3,rad={bend}")
        self._card.add_patch(arrow)

    def circle(self, centre: Point, radius: float, label: str = "", style: str = "plain") -> Box:
        look = STYLES[style]
        self._card.add_patch(patches.Circle(centre, radius, fc=look.fill, ec=look.edge))
        box = Box(centre[0] - radius, centre[1] - radius, 2 * radius, 2 * radius)
        self._label(box, label, "plain", 12, code=False)
        return box

    def bracket(self, first: Box, last: Box, label: str, style: str = "plain", above: bool = False) -> None:
        """Name the run of boxes from `first` to `last`."""
        edge, outward = (first.y, -1) if above else (first.bottom[1], 1)
        near, far = edge + 4 * outward, edge + 9 * outward
        self.line((first.x, near), (first.x, far), (last.right[0], far), (last.right[0], near), style=style)
        self.text((first.x + last.right[0]) / 2, edge + 20 * outward, label, style)

    def legend(self, x: float, y: float, **meanings: str) -> None:
        """For example `legend(20, 180, blue="reused", orange="computed")`."""
        for style, meaning in meanings.items():
            self.box(x, y - 6, 14, 12, style=style)
            self.text(x + 19, y, meaning, align="left", size=SMALLEST_TEXT)
            x += 19 + self._extent(self._card.texts[-1]).width + 14

    def plot(self, x: float, y: float, width: float, height: float, xlabel: str, ylabel: str) -> Any:
        """Return matplotlib axes that fill this rectangle. Leave 55 pixels to its left and 45 below, for labels."""
        area = (x / WIDTH, 1 - (y + height) / self.height, width / WIDTH, height / self.height)
        axes = self._figure.add_axes(area)
        axes.set_xlabel(xlabel, size=12)
        axes.set_ylabel(ylabel, size=12)
        axes.tick_params(labelsize=SMALLEST_TEXT)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=[STYLES[name].edge for name in ("blue", "orange", "green", "purple", "red")])
        self._plots.append(axes)
        return axes

    def png(self) -> bytes:
        self._agg.draw()
        pixels = np.asarray(self._agg.buffer_rgba())[..., :3]
        reduced = _with_palette(pixels)
        file = io.BytesIO()
        reduced.save(file, format="png", optimize=True)
        return file.getvalue()

    def faults(self) -> list[str]:
        """Name the text that is too small, leaves the card or its box, or lies on other text."""
        self._agg.draw()
        texts = [text for axes in (self._card, *self._plots) for text in axes.texts if text.get_text()]
        extents = {text: self._extent(text) for text in texts}
        card = Box(0, 0, WIDTH, self.height)
        found = [f"{text.get_text()!r} is too small" for text in texts if text.get_size() < SMALLEST_TEXT]
        found += [f"{text.get_text()!r} leaves the card" for text in texts if not _holds(card, extents[text])]
        found += [f"{text.get_text()!r} leaves its box" for text, box in self._boxed if not _holds(box, extents[text])]
        found += ["a plot's labels leave the card" for axes in self._plots if not _holds(card, self._extent(axes))]
        overlaps = [pair for pair in combinations(texts, 2) if _overlap(extents[pair[0]], extents[pair[1]])]
        return found + [f"{first.get_text()!r} lies on {second.get_text()!r}" for first, second in overlaps]

    def _outline(self, cell: Box, look: Style) -> None:
        """Mark a cell of a matrix with its style's border, just inside the lines of the grid."""
        corner, width, height = (cell.x + 1.5, cell.y + 1.5), cell.width - 3, cell.height - 3
        self._card.add_patch(patches.Rectangle(corner, width, height, fill=False, ec=look.edge, ls=look.dashes, lw=0.7))

    def _label(self, box: Box, label: str, style: str, size: float, code: bool) -> None:
        if label:
            self.text(*box.centre, label, style, size=size, code=code)
            self._boxed.append((self._card.texts[-1], box))

    def _extent(self, artist: Any) -> Box:
        bounds = artist.get_tightbbox(self._agg.get_renderer())
        top = self.height - bounds.y1 / SHARPNESS
        return Box(bounds.x0 / SHARPNESS, top, bounds.width / SHARPNESS, bounds.height / SHARPNESS)


def _with_palette(pixels: np.ndarray) -> Image.Image:
    """Keep the commonest colours exactly, and give each other pixel the nearest of them.

    Pillow's own quantizers merge the pale fills, which differ little and carry the figure's meaning.
    """
    packed = pixels.astype(np.int32) @ [1 << 16, 1 << 8, 1]
    _, first, which, counts = np.unique(packed, return_index=True, return_inverse=True, return_counts=True)
    colours = pixels.reshape(-1, 3)[first].astype(np.int32)
    palette = colours[np.argsort(-counts)[:COLOURS]]
    nearest = ((colours[:, None] - palette) ** 2).sum(axis=-1).argmin(axis=-1)
    image = Image.fromarray(nearest[which].reshape(packed.shape).astype(np.uint8))
    image.putpalette(palette.flatten().tolist())
    return image


def _shared(first: Box, second: Box) -> Point:
    """The width and height of the rectangle that both boxes cover. One of them is negative if there is none."""
    width = min(first.right[0], second.right[0]) - max(first.x, second.x)
    height = min(first.bottom[1], second.bottom[1]) - max(first.y, second.y)
    return width, height


def _holds(outer: Box, inner: Box) -> bool:
    width, height = _shared(outer, inner)
    return width > inner.width - 1 and height > inner.height - 1


def _overlap(first: Box, second: Box) -> bool:
    return min(_shared(first, second)) > 1
