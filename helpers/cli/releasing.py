"""`decodelab release`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from helpers.cli.options import Lessons, Url, writing

app = typer.Typer()


@app.command()
def release(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier bundle with nothing added.")],
    lessons: Lessons = None,
    gradescope: Annotated[
        bool,
        typer.Option("--gradescope", help="Also write an autograder zip for each lesson, in DIR-gradescope."),
    ] = False,
    url: Url = None,
) -> None:
    """Make what an instructor hands out: the unsolved lessons, `helpers` and a wheel. By default, every lesson.

    The solved notebooks and the private seed stay out. Students can read every reference answer in `helpers`.
    """
    from helpers.course import repository
    from helpers.course.grading import bundle, instructor
    from helpers.course.grading.gradescope import archive, results

    names = instructor.choose_lessons(lessons or [])
    address = repository.address(url)
    with writing(out):
        autograders = archive.folder_beside(out) if gradescope else None
        released = bundle.release(out, names, address)
        typer.echo(f"{out} holds {', '.join(names)}. Students run `python course.py` in it.")
        typer.echo("Its notebooks are unsolved, but its helpers/ folder holds every reference answer.")
        if address:
            typer.echo(f"On Colab, the lessons install the course from {address}, so push your changes there.")
            typer.echo("That address leads students to solutions/ too. To leave the address out, pass `--url none`.")
        else:
            typer.echo("On Colab, students upload the handout's .whl file. With --url, the lessons install from git.")
        if autograders:
            typer.echo(f"The autograders are in {autograders}. They hold the private seed: never post that folder.")
            for lesson in released:
                points = f"{sum(lesson.points.values()):g} autograder points"
                if by_hand := sum(results.hand_marked(lesson).values()):
                    points += f", and {by_hand:g} to mark by hand"
                typer.echo(f"  {archive.write(autograders, lesson).name}: {points}")
            typer.echo("On Gradescope, raise each assignment's memory and timeout, as docs/gradescope.md says.")
    place = "DECODELAB_SEED" if os.environ.get("DECODELAB_SEED") else instructor.SEED_FILE
    typer.echo(f"The private seed is in {place}. Back it up, and don't hand it out.")
