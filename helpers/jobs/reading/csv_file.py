"""CSV and TSV. Every cell stays text, so that an id such as 007 is unchanged. An empty cell is None."""

import codecs
import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import IO, NamedTuple

from helpers.errors import UsageError
from helpers.jobs.reading.columns import name_columns, names_a_prompt
from helpers.jobs.reading.json_lines import LONGEST_LINE, UNDECODED
from helpers.jobs.rows import Row

TOP_LINES = 20  # The heading is among these, below any title.
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
"""In a file of one column, a comma is text: Excel leaves it unquoted in the countries that separate with semicolons."""


class Heading(NamedTuple):
    line: int
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter. In any other file, a space that starts a cell belongs to the cell."""


def find_heading(start: bytes) -> Heading | None:
    """Find the first line that names a prompt's column, in the first bytes of a file that is not JSON."""
    csv.field_size_limit(LONGEST_LINE)
    for number, line in enumerate(islice(_as_text(io.BytesIO(start)), TOP_LINES), start=1):
        if line.lstrip("\ufeff \t").startswith(("{", "[")):
            return None
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if names_a_prompt(cells):
                is_spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0
                return Heading(number, delimiter if len(cells) > 1 else NO_DELIMITER, is_spaced)
    return None


def read_csv(file: IO[bytes], heading: Heading, read_fields: Collection[str]) -> Iterator[Row]:
    with _as_text(file) as text:
        records = _records(text, heading)
        _, headings = next(records)
        names = name_columns(headings, read_fields)
        # Files that were joined have their heading again in the middle.
        body = ((line, cells) for line, cells in records if "".join(cells).strip() and cells != headings)
        for index, (line, cells) in enumerate(body):
            columns = zip_longest(names, headings, cells[: len(names)])
            fields = {name: cell or None for name, title, cell in columns if cell or title.strip()}
            row = Row(index, line, fields, has_cells=True)
            if "".join(cells[len(names) :]).strip():
                row.unreadable = (
                    f"the row has {len(cells)} cells, and the heading has {len(names)}; "
                    f"put double quotes around a cell that holds {heading.delimiter!r}."
                )
            yield row


def _as_text(file: IO[bytes]) -> IO[str]:
    """A byte-order mark names the encoding. With none, it is UTF-8: guessing a code page could garble a prompt."""
    encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    file.seek(0)
    return io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape", newline="")


def _records(text: IO[str], heading: Heading) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each record, from the heading on.

    A stray quote refuses the whole file, because nothing then says where the later rows begin.
    """
    lines = islice(_lines(text), heading.line - 1, None)
    reader = csv.reader(lines, delimiter=heading.delimiter, skipinitialspace=heading.is_spaced, strict=True)
    line = heading.line
    try:
        for cells in reader:
            yield line, cells
            line = heading.line + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"the row that starts on line {line} has an unclosed or stray quote, or a huge cell ({error}); "
            'put the cell in double quotes, and write each quote inside it as "".'
        ) from None


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(text, start=1):
        if UNDECODED.search(line):
            raise UsageError(f'line {number} is not UTF-8 text; save the file as UTF-8, which in Excel is "CSV UTF-8".')
        yield line.removeprefix("\ufeff")
