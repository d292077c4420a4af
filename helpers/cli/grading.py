"""`decodelab check`, `grade` and `formgrader`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Browser, Lessons, Port, lab_options, writing
from helpers.errors import UsageError

app = typer.Typer()

Timeout = Annotated[float, typer.Option(help="Seconds of processor time for each exercise.", min=1, max=3600)]
Memory = Annotated[int, typer.Option(help="Megabytes that a notebook may use, beyond its imports.", min=64)]


@app.command()
def check(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Notebooks, or folders of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with an entry an exercise.")] = False,
    timeout: Timeout = 20,
    memory: Memory = 2048,
) -> None:
    """Score your notebooks with the visible and the hidden checks. Exits 0 only at full marks."""
    from rich.console import Console

    from helpers.course.grading import homework
    from helpers.course.grading.process import Limits

    console, results = Console(highlight=False), []
    for result in homework.check(paths, Limits(timeout, memory), remarks=Console(stderr=True)):
        results.append(result)
        if not as_json:
            homework.show(result, console)
    rows = [row for result in results for row in result.rows()]
    if as_json:
        typer.echo(json.dumps(rows, indent=1))
    else:
        homework.conclude(results, console)
    raise typer.Exit(any(row["points"] < row["max_points"] for row in rows))


@app.command()
def grade(
    submissions: Annotated[
        Path, typer.Argument(help="A folder of STUDENT/*.ipynb, or a zip from Canvas, Moodle or Blackboard.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The nbgrader course to make or update.")],
    lessons: Lessons = None,
    roster: Annotated[Path | None, typer.Option(help="A CSV class list, so that missing students get a row.")] = None,
    lms_gradebook: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The CSV that Canvas or Moodle exported. It becomes upload.csv, with marks."),
    ] = None,
    lms_column: Annotated[
        list[str] | None, typer.Option(metavar="LESSON=HEADING", help="The gradebook's column for a lesson.")
    ] = None,
    lms_scale: Annotated[
        bool | None, typer.Option(help="Scale the marks to a column that is out of other points.", show_default=False)
    ] = None,
    who: Annotated[
        list[str] | None, typer.Option(metavar="NAME=WHO", help="Say whose the uploads under an ambiguous name are.")
    ] = None,
    use: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Make a file that is kept in DIR/uploads count.")
    ] = None,
    due: Annotated[str | None, typer.Option(help="Such as 2027-02-01, or '2027-02-01 17:00+01:00'.")] = None,
    file_times: Annotated[
        bool, typer.Option("--file-times", help="Take each file's own time as the time it was handed in.")
    ] = False,
    forget_file_times: Annotated[
        bool, typer.Option("--forget-file-times", help="Undo an earlier --file-times for these uploads.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Notebooks run at once. By default, one a core.", min=1)] = None,
    timeout: Timeout = 20,
    memory: Memory = 2048,
) -> None:
    """Grade a class into nbgrader's gradebook, with grades.csv, feedback and a report. Reruns only what changed."""
    from rich.console import Console

    from helpers.course.grading import marking
    from helpers.course.grading.process import Limits

    with writing(out):
        marking.grade(
            submissions,
            out,
            Console(stderr=True),
            wanted=lessons or [],
            roster=roster,
            due=due,
            file_times=file_times,
            jobs=jobs,
            limits=Limits(timeout, memory),
            lms_gradebook=lms_gradebook,
            answers=marking.Answers(who or [], use or [], lms_column or [], lms_scale, forget_file_times),
            announce=typer.echo,
        )


@app.command()
def formgrader(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `grade --out` made.")],
    browser: Browser = True,
    port: Port = None,
) -> None:
    """Open nbgrader's Formgrader on a grades folder, to change marks and write comments by hand."""
    from helpers.course.lab import open_lab

    if not (folder / "gradebook.db").is_file():
        raise UsageError(f"{folder} holds no gradebook; pass the folder that you gave to `grade --out`.")
    open_lab(folder, lab_options(browser, port), page="/formgrader")
