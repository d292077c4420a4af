"""`decodelab site`: the solved lessons with their outputs, as pages that need no install and no network."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from helpers.course.contents import Entry
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import lesson_names, solutions_folder
from helpers.course.site.index import glossary, index
from helpers.course.site.links import linked
from helpers.course.site.pages import page
from helpers.course.site.running import run
from helpers.errors import UsageError

MARKER = ".decodelab-site"


def export(out: Path, names: Sequence[str], console: Console, address: str | None = None) -> None:
    """Run each lesson and write its page. Pages that `out` has of other lessons stay, and are linked to.

    `address` is the repository's. Without one, the site has no install lines and no links to the source.
    """
    if out.exists() and not (out / MARKER).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} holds other files, which could be overwritten; choose a new folder.")
    solutions = solutions_folder()
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text("Made by `decodelab site`, which replaces the pages here.\n")

    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(solutions, Path(scratch, "solutions"))  # Lesson 14 reads its neighbours.
            for name in names:
                with console.status(f"Running {name}"):
                    (out / f"{name}.html").write_text(page(run(name, folder)), encoding="utf-8")
                console.print(f"Wrote {name}.html")
    finally:  # The pages written before a lesson stopped are a site too.
        _connect(out, solutions, address)


def _connect(out: Path, solutions: Path, address: str | None) -> None:
    """Write the index and the glossary, and bring the links of every page up to date, whichever run wrote the page."""
    lessons = [name for name in lesson_names(solutions) if (out / f"{name}.html").exists()]
    entries = [Entry.of(Lesson.read(name, solutions)) for name in lessons]
    (out / "index.html").write_text(page(index(entries, address), is_index=True), encoding="utf-8")
    (out / "glossary.html").write_text(page(glossary()), encoding="utf-8")
    for name in ["index", *lessons]:
        path = out / f"{name}.html"
        path.write_text(linked(path.read_text(encoding="utf-8"), lessons, address), encoding="utf-8")
