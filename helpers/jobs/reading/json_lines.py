"""JSON Lines: one object on each line. OpenAI's batch files are JSON Lines too."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from helpers.errors import UsageError
from helpers.jobs.rows import EXAMPLE, Row

LONGEST_LINE = 10_000_000
"""In characters. A longer line is never held in memory."""
UNDECODED = re.compile("[\udc80-\udcff\0]")
"""What errors="surrogateescape" makes of bytes that are not UTF-8, and the zeros of UTF-16."""


def read_json_lines(file: IO[bytes]) -> Iterator[Row]:
    with io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape") as text:
        lines = ((number, line) for number, line in enumerate(_lines(text), start=1) if line)
        for index, (number, line) in enumerate(lines):
            try:
                yield Row(index, number, _parse(line))
            except UsageError as error:
                yield Row(index, number, unreadable=str(error))


def _lines(file: IO[str]) -> Iterator[str]:
    """Yield each line, stripped. Of a line that is too long, yield only one character more than the limit."""
    while line := file.readline(LONGEST_LINE + 1):
        if len(line.removesuffix("\n")) <= LONGEST_LINE:
            yield line.removeprefix("\ufeff").strip()  # Files that were joined have a BOM in the middle too.
            continue
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(LONGEST_LINE)


def _parse(line: str) -> dict[str, Any]:
    if len(line) > LONGEST_LINE:
        raise UsageError(f"the line is longer than {LONGEST_LINE:,} characters; shorten it.")
    if UNDECODED.search(line):
        raise UsageError("the line is not UTF-8 text; save the file as UTF-8.")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"the line is not JSON ({str(error).replace('line 1 ', '')}); write one object a line, such as {EXAMPLE}."
        ) from None
    if not isinstance(fields, dict):
        raise UsageError(f"the line is not a JSON object; write one object a line, such as {EXAMPLE}.")
    return fields
