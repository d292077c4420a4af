"""`decodelab site`: the solved lessons with their outputs, as pages that need no install and no network."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nbformat.v4 import new_markdown_cell, new_notebook
from rich.console import Console

from helpers.course.contents import Entry, problems
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import lesson_names, solutions_folder
from helpers.course.site.pages import page
from helpers.course.site.running import run
from helpers.errors import UsageError

MARKER = ".decodelab-site"
INTRODUCTION = """\
# decodelab

A hands-on course on LLM inference: you write what is behind `model.generate()`, one small function at a time.

These pages are the lessons **with their solutions**, as they ran on one machine. In JupyterLab the answers are \
blank, a check names your mistakes, and the pictures have controls that move."""


def export(out: Path, names: Sequence[str], console: Console) -> None:
    """Run each lesson and write its page. Pages that `out` has of other lessons stay, and are linked to."""
    if out.exists() and not (out / MARKER).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} holds other files, which could be overwritten; choose a new folder.")
    solutions = solutions_folder()
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text("Made by `decodelab site`, which replaces the pages here.\n")

    linked = [name for name in lesson_names(solutions) if name in names or (out / f"{name}.html").exists()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(solutions, Path(scratch, "solutions"))  # Lesson 14 reads its neighbours.
        for name in names:
            with console.status(f"Running {name}"):
                (out / f"{name}.html").write_text(page(run(name, folder), linked), encoding="utf-8")
            console.print(f"Wrote {name}.html")

    entries = [Entry.of(Lesson.read(name, solutions)) for name in linked]
    lessons = "\n".join(["| Lesson | Time |", "|:--|--:|", *(entry.row for entry in entries)])
    index = new_notebook(cells=[new_markdown_cell(f"{INTRODUCTION}\n\n{lessons}\n\n{problems(entries)}")])
    (out / "index.html").write_text(page(index, linked, is_index=True), encoding="utf-8")
