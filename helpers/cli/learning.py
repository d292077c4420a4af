"""`decodelab start` and `site`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Browser, Lessons, Port, lab_options, writing
from helpers.course import workspace
from helpers.errors import UsageError

app = typer.Typer()


@app.command()
def start(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where your work is kept.")
    ] = workspace.DEFAULT_FOLDER,
    lab: Annotated[bool, typer.Option(help="Open JupyterLab once the lessons are copied.")] = True,
    browser: Browser = True,
    port: Port = None,
) -> None:
    """Copy the lessons into a working folder, never over your work, and open JupyterLab there."""
    from helpers.course import start_page

    added = workspace.copy_lessons(folder)
    typer.echo(f"Your lessons are in {folder.resolve()} ({len(added)} added, none overwritten).")
    try:
        start_page.write(folder, scoring=lab)
    except UsageError as error:  # The lessons don't need it.
        typer.echo(f"The start page was not updated. {error}", err=True)
    if lab:
        workspace.open_lab(folder, lab_options(browser, port))


@app.command()
def site(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier site.")],
    lessons: Lessons = None,
) -> None:
    """Run the solved lessons, and write them with their outputs as a static site. By default, every lesson."""
    from rich.console import Console

    from helpers.course.grading.instructor import choose_lessons
    from helpers.course.site import export

    with writing(out):
        export(out, choose_lessons(lessons or []), Console(stderr=True, highlight=False))
    typer.echo(f"Open {out / 'index.html'}. It shows every solution.")
