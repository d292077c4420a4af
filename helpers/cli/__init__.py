"""The `decodelab` command: arguments in, one call out. Commands import what they need when they run."""

import gc

import typer

from helpers.cli import doctor, grading, jobs, learning, packages, releasing, running
from helpers.errors import UsageError

app = typer.Typer(
    help="A hands-on course on LLM inference, and the library behind it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (learning, grading, releasing, running, jobs, packages, doctor):
    app.add_typer(commands.app)


def main() -> None:
    gc.set_threshold(100_000)  # At the default of 700, the collector slows the import of torch noticeably.
    try:
        app(prog_name="decodelab")
    except UsageError as error:
        typer.echo(f"decodelab: {error}", err=True)
        raise SystemExit(2) from None
