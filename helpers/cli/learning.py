"""`decodelab start`, `update` and `fresh`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from helpers.cli.options import Browser, Port, lab_options
from helpers.course import workspace
from helpers.course.lab import open_lab
from helpers.course.lessons import START_PAGE, lesson_named, lesson_number
from helpers.errors import UsageError

if TYPE_CHECKING:
    from helpers.course.updating import Outcome

IF_OPEN = (
    "If a lesson is open in JupyterLab, choose File > Reload Notebook from Disk.\n"
    "If it has unsaved work, save it with Overwrite first, and then run `update` again."
)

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
    from helpers.course import updating

    folder = _resolved(folder)
    added = workspace.copy_lessons(folder)
    typer.echo(f"Your lessons are in {folder.resolve()} ({len(added)} added, none of your work overwritten).")
    _report(list(updating.refresh(folder)), folder, "Refreshed")
    if waiting := updating.waiting(folder):
        typer.echo(f"These lessons have a newer edition: {', '.join(map(lesson_number, waiting))}.")
        typer.echo(f"To get it with your work carried over, run: {_command('update', folder)}")
    _write_start_page(folder, scoring=lab)
    if lab:
        open_lab(folder, lab_options(browser, port))


@app.command()
def update(
    folder: Folder = workspace.DEFAULT_FOLDER,
    force: Annotated[bool, typer.Option("--force", help="Also change notebooks from a newer release.")] = False,
) -> None:
    """Bring your lessons up to this release. Your work is carried over, and the old files are kept."""
    from helpers.course import updating

    folder = _existing(folder)
    workspace.require_not_ours(folder)
    outcomes = list(updating.update(folder, force))
    _report(outcomes, folder, "Updated")
    added = workspace.copy_lessons(folder)
    for lesson in added:
        typer.echo(f"Added {lesson}")
    if not outcomes and not added:
        typer.echo(f"The lessons in {folder.resolve()} are up to date.")
    if (folder / START_PAGE).exists():
        _write_start_page(folder, scoring=False)
    if any(outcome.problem for outcome in outcomes):
        raise typer.Exit(1)


@app.command()
def fresh(
    lesson: Annotated[str, typer.Argument(help="Such as 4, 3b or 04_kv_cache.")],
    folder: Folder = workspace.DEFAULT_FOLDER,
) -> None:
    """Add a blank copy of a lesson beside your own, which stays as it is."""
    from helpers.course.copies import RULE

    folder = _existing(folder)
    typer.echo(f"Your blank copy is {workspace.add_blank(lesson_named(lesson), folder)}. Nothing was overwritten.")
    typer.echo(RULE)


def _report(outcomes: list["Outcome"], folder: Path, verb: str) -> None:
    from helpers.course.updating import OLD_FILES

    for outcome in outcomes:
        name = outcome.path.relative_to(folder)
        if outcome.problem:
            typer.echo(f"Left alone: {name}: {outcome.problem}", err=True)
        else:
            typer.echo(f"{verb} {name}")
    if any(outcome.old_file for outcome in outcomes):
        typer.echo(f"The old files are in the hidden folder {folder.resolve() / OLD_FILES}.")
    if not all(outcome.problem for outcome in outcomes):
        typer.echo(IF_OPEN)


def _write_start_page(folder: Path, scoring: bool) -> None:
    from helpers.course import start_page

    try:
        start_page.write(folder, scoring=scoring)
    except UsageError as error:  # The lessons work without the start page.
        typer.echo(f"The start page was not updated. {error}", err=True)


def _command(name: str, folder: Path) -> str:
    """The command as the learner would type it. `course.py` runs the package as a module."""
    program = "python course.py" if Path(sys.argv[0]).match("helpers/__main__.py") else "decodelab"
    return f"{program} {name}" if folder == workspace.DEFAULT_FOLDER else f'{program} {name} "{folder}"'


def _existing(folder: Path) -> Path:
    folder = _resolved(folder)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}; pass the one that holds your lessons, or run `start` first.")
    return folder


def _resolved(folder: Path) -> Path:
    """In JupyterLab's terminal, the default is the working folder that the terminal is already in."""
    is_default = folder == workspace.DEFAULT_FOLDER and not folder.exists()
    return (is_default and workspace.working_folder()) or folder
