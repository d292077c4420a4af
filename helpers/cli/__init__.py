"""The `decodelab` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import sys

import typer

from helpers.cli import doctor, grading, jobs, learning, packages, releasing, running, serving, site
from helpers.errors import UsageError

app = typer.Typer(
    help="A hands-on course on LLM inference, and the library behind it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (learning, site, grading, releasing, running, serving, jobs, packages, doctor):
    app.add_typer(commands.app)


def _start_and_stop_quickly() -> None:
    """Each line saves a command a second or two."""
    gc.set_threshold(100_000)  # At the default of 700, the garbage collector runs often as torch is imported.
    atexit.register(gc.freeze)  # Otherwise the collector visits all of torch's objects again at exit.
    # jsonschema builds this optional package's parsers on import, for a format of address that no notebook uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]


def main() -> None:
    _start_and_stop_quickly()
    try:
        app(prog_name="decodelab")
    except UsageError as error:
        typer.echo(f"decodelab: {error}", err=True)
        raise SystemExit(2) from None
