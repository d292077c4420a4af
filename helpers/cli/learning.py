"""`decodelab start`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Browser, Port, lab_options
from helpers.course import workspace
from helpers.course.lab import open_lab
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
        open_lab(folder, lab_options(browser, port))
