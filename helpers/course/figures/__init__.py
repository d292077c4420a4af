"""The lessons' figures. Each lesson has a module here, named as the lesson without its number.

A figure is a public function that returns a `Canvas`, and its docstring is the alt text. The Markdown cell with the
id `04-figure-cache_step` shows `kv_cache.cache_step`. The PNG is written into the cell itself, because a lesson
travels as one file, and Colab shows no attachments.
"""

import base64
import hashlib
import inspect
from collections.abc import Callable
from html import escape
from importlib import import_module

from nbformat import NotebookNode

from helpers.course.figures import canvas
from helpers.course.figures.canvas import Canvas
from helpers.course.lessons import lesson_slug

Drawing = Callable[[], Canvas]

IN_ID = "-figure-"
CELL = """\
<!-- This cell is a figure. Press Shift+Enter to see it again. -->

<img alt="{alt}" width="{width}" src="data:image/png;base64,{png}">"""


def drawings_in(notebook: NotebookNode, lesson: str) -> list[tuple[NotebookNode, Drawing]]:
    """Each figure's cell, with the function that draws it."""
    module = f"{__name__}.{lesson_slug(lesson)}"
    cells = [cell for cell in notebook.cells if IN_ID in cell.id]
    return [(cell, getattr(import_module(module), cell.id.partition(IN_ID)[2])) for cell in cells]


def redraw(notebook: NotebookNode, lesson: str) -> bool:
    """Draw again each figure whose code has changed, and return whether any had."""
    stale = [(cell, draw) for cell, draw in drawings_in(notebook, lesson) if cell.metadata.get("drawn") != _code(draw)]
    for cell, draw in stale:
        alt = escape(" ".join(str(draw.__doc__).split()))
        cell.source = CELL.format(alt=alt, width=canvas.WIDTH, png=base64.b64encode(draw().png()).decode())
        cell.metadata["drawn"] = _code(draw)
    return bool(stale)


def png_in(cell: NotebookNode) -> bytes:
    return base64.b64decode(cell.source.partition("base64,")[2].removesuffix('">'))


def _code(draw: Drawing) -> str:
    """A digest of the code that draws a figure. The pixels can't serve, since they vary with matplotlib's version."""
    source = inspect.getsource(import_module(draw.__module__)) + inspect.getsource(canvas)
    return hashlib.sha256(source.encode()).hexdigest()[:12]
