"""`decodelab export`."""

from pathlib import Path
from typing import Annotated

import typer

from helpers.cli import options

app = typer.Typer()


@app.command()
def export(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder or a GGUF file, of a model that --fast can run.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the package.")],
    revision: options.Revision = None,
    tokenizer: options.Tokenizer = None,
    quant: Annotated[str | None, typer.Option(help="Round the weights: w8, w8a8, w4 or nf4.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to include.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default, CUDA if there is one.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype to compute in: float32, bfloat16 or float16.")] = None,
    max_length: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its reply. By default, the model's context.")
    ] = None,
) -> None:
    """Compile a model with AOTInductor into a package that generates, with its tokenizer."""
    from helpers.aot import exporting

    folder = exporting.export(
        model,
        out,
        quant=quant,
        adapter=adapter,
        device=device,
        dtype=dtype,
        max_length=max_length,
        revision=revision,
        tokenizer=tokenizer,
    )
    typer.echo(f"Wrote {folder}. Run it with helpers.load({str(folder)!r}).")
