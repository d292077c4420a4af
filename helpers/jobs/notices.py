"""What a job says before its first row, so that it changes the meaning of no field in silence."""

from collections.abc import Iterator
from pathlib import Path

from helpers.jobs.output import Output
from helpers.jobs.reading.input_file import InputFile
from helpers.jobs.settings import Settings


def notices(source: InputFile, out: Path, settings: Settings, output: Output, version: int) -> Iterator[str]:
    if out.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        yield f"{out} will hold JSON Lines, whatever its suffix."
    if source.title_lines:
        yield f"The heading is on line {source.title_lines + 1}, and the lines above it are left out."
    own = [name for name in settings.row_settings(version) if name in source.fields]
    unread = [name for name in settings.row_settings() if name in source.fields and name not in own]
    if version == 1 and source.has_requests:
        unread.append("body")
    if unread:
        yield (
            f"An earlier release began this job, so it goes on without reading the rows' {', '.join(unread)}. "
            "To have them read, start again with --overwrite."
        )
    if version == 1:
        return
    if own:
        yield (
            f"These fields are read as each row's own settings: {', '.join(own)}. "
            f"If one is only data, start again with a flag such as --as-data {own[0]}, and --overwrite."
        )
    for name in sorted(output.reserved & source.fields - set(own)):
        yield f"Answers may have their own {name}, so the input's field is written as input_{name}."
    if source.has_requests:
        yield (
            f"OpenAI requests are answered by {settings.model}, whichever model they name. Where a request doesn't "
            f"say, the temperature is {settings.sampling.temperature:g}, and the limit is {settings.max_new_tokens}."
        )
