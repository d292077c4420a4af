"""`decodelab start` and `fresh`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Browser, Port, lab_options
from helpers.course import workspace
from helpers.course.lab import open_lab
from helpers.course.lessons import lesson_named
from helpers.errors import UsageError

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="[DIR]", help="Where your work is kept.")]


@app.command()
def start(
    folder: Folder = workspace.DEFAULT_FOLDER,
    lab: Annotated[bool, typer.Option(help="Open JupyterLab once the lessons are copied.")] = True,
    browser: Browser = True,
    port: Port = None,
) -> None:
    """Copy the lessons into a working folder, never over your work, and open JupyterLab there."""
    from helpers.course import start_page

    folder = _resolved(folder)
    added = workspace.copy_lessons(folder)
    typer.echo(f"Your lessons are in {folder.resolve()} ({len(added)} added, none overwritten).")
    try:
        start_page.write(folder, scoring=lab)
    except UsageError as error:  # The lessons don't need it.
        typer.echo(f"The start page was not updated. {error}", err=True)
    if lab:
        open_lab(folder, lab_options(browser, port))


@app.command()
def fresh(
    lesson: Annotated[str, typer.Argument(help="Such as 4, or 04_kv_cache.")],
    folder: Folder = workspace.DEFAULT_FOLDER,
) -> None:
    """Add a blank copy of a lesson beside your own, which stays as it is."""
    from helpers.course.copies import RULE

    folder = _resolved(folder)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}; pass the one that holds your lessons, or run `start` first.")
    typer.echo(f"Your blank copy is {workspace.add_blank(lesson_named(lesson), folder)}. Nothing was overwritten.")
    typer.echo(RULE)


def _resolved(folder: Path) -> Path:
    """In JupyterLab's terminal, the default is the working folder that the terminal is already in."""
    is_default = folder == workspace.DEFAULT_FOLDER and not folder.exists()
    return (is_default and workspace.working_folder()) or folder
