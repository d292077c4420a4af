"""`decodelab site`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Lessons, Url, writing

app = typer.Typer()


@app.command()
def site(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier site.")],
    lessons: Lessons = None,
    url: Url = None,
) -> None:
    """Run the solved lessons, and write them with their outputs as a static site. By default, every lesson."""
    from rich.console import Console

    from helpers.course import repository
    from helpers.course.grading.instructor import choose_lessons
    from helpers.course.site import export

    address = repository.address(url)
    with writing(out):
        export(out, choose_lessons(lessons or []), Console(stderr=True, highlight=False), address)
    typer.echo(f"Open {out / 'index.html'}. It shows every solution.")
