"""`decodelab check` and `grade`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Lessons, writing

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
    submissions: Annotated[Path, typer.Argument(help="A folder of STUDENT/*.ipynb, or a zip from Canvas or Moodle.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The nbgrader course to make or update.")],
    lessons: Lessons = None,
    roster: Annotated[Path | None, typer.Option(help="A CSV class list, so that missing students get a row.")] = None,
    due: Annotated[str | None, typer.Option(help="Such as 2027-02-01, or '2027-02-01 17:00+01:00'.")] = None,
    file_times: Annotated[
        bool, typer.Option("--file-times", help="Take each file's own time as the time it was handed in.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Notebooks run at once. By default, one a core.", min=1)] = None,
    timeout: Timeout = 20,
    memory: Memory = 2048,
) -> None:
    """Grade a class into nbgrader's gradebook, with grades.csv, feedback and a report. Reruns only what changed."""
    from rich.console import Console

    from helpers.course.grading import marking
    from helpers.course.grading.process import Limits

    console, limits = Console(stderr=True), Limits(timeout, memory)
    with writing(out):
        count, rows = marking.grade(submissions, out, console, lessons or [], roster, due, file_times, jobs, limits)
    outcomes = Counter(row.outcome for row in rows)
    typer.echo(f"{', '.join(f'{number} {outcome}' for outcome, number in sorted(outcomes.items()))}; {count} run now.")
    typer.echo(f"See grades.csv, report.html and feedback/ in {out}.")
