"""`decodelab doctor`."""

from typing import Annotated

import typer

from helpers.cli import options
from helpers.errors import UsageError

app = typer.Typer()


@app.command()
def doctor(
    model: Annotated[str | None, typer.Argument(help="A Hub name or a path. Leave out to check the machine.")] = None,
    reference: Annotated[str | None, typer.Option(help="The unquantized model, to compare each layer with.")] = None,
    quant: Annotated[str | None, typer.Option(help="Load MODEL in nf4 or int8.")] = None,
    revision: options.Revision = None,
    tokenizer: options.Tokenizer = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Say what works on this machine, what doesn't and the cure; given a model, check that. Exits 1 on a fault."""
    if model is not None:
        from helpers.doctor.checkpoint import diagnose

        report = diagnose(
            model,
            reference,
            tokenizer=tokenizer,
            revision=revision,
            quant=quant,
            adapter=adapter,
            device=device,
            dtype=dtype,
        )
    elif reference or revision or tokenizer or quant or adapter or device or dtype:
        raise UsageError("Those options describe a model; name one, as in `decodelab doctor MODEL --reference BASE`.")
    else:
        from helpers.doctor.machine import examine_machine

        report = examine_machine()
    typer.echo(report)
    raise typer.Exit(0 if report.ok else 1)
