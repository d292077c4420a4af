"""`decodelab release`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Lessons, writing

app = typer.Typer()


@app.command()
def release(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier bundle.")],
    lessons: Lessons = None,
) -> None:
    """Make what an instructor hands out: the course without solutions or hidden tests. By default, every lesson."""
    from helpers.course.grading import bundle, instructor

    names = instructor.choose_lessons(lessons or [])
    with writing(out):
        bundle.release(out, names)
    typer.echo(f"{out} holds {', '.join(names)}. Students run `python course.py` in it.")
    if instructor.SEED_FILE.exists():
        typer.echo(f"The private seed is in {instructor.SEED_FILE}. Back it up, and don't hand it out.")
