"""A CSV file as a platform or a spreadsheet saves it, which can be written back with only some cells changed.

The csv module can't do that, since it forgets which cells were quoted and how each line ended.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bs4.dammit import EncodingDetector, UnicodeDammit

from helpers.errors import UsageError

MAX_BYTES = 5 * 2**20
TOP_ROWS = 20  # The heading is among these, below any title.
DELIMITERS = ",;\t|"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
QUOTED = r' *"((?:[^"]|"")*+)" *'


@dataclass
class Row:
    raw_cells: list[str]
    """As the file has them, with their quotes."""
    line_end: str

    @property
    def values(self) -> list[str]:
        return [self.value(column) for column in range(len(self.raw_cells))]

    def value(self, column: int) -> str:
        raw = self.raw_cells[column] if column < len(self.raw_cells) else ""
        quoted = re.fullmatch(QUOTED, raw)
        return " ".join((quoted[1].replace('""', '"') if quoted else raw).split())


@dataclass
class Table:
    rows: list[Row]
    heading_row: int
    delimiter: str
    encoding: str
    byte_order_mark: bytes

    @property
    def headings(self) -> list[str]:
        return self.rows[self.heading_row].values

    @property
    def body(self) -> list[Row]:
        return self.rows[self.heading_row + 1 :]

    def put(self, row: Row, column: int, number: str) -> None:
        row.raw_cells += [""] * (column + 1 - len(row.raw_cells))  # A spreadsheet may drop a row's last empty cells.
        quote = row.raw_cells[column].startswith('"') or self.delimiter in number
        row.raw_cells[column] = f'"{number}"' if quote else number

    def __bytes__(self) -> bytes:
        text = "".join(self.delimiter.join(row.raw_cells) + row.line_end for row in self.rows)
        return self.byte_order_mark + text.encode(self.encoding)


def read_table(path: Path, heading_score: Callable[[list[str]], Any]) -> Table:
    """The delimiter and the heading row are the pair that `heading_score` rates highest."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The file can't be read ({error.strerror}); pass a CSV file.") from None
    if len(data) > MAX_BYTES or data.startswith(WORKBOOK_SIGNATURES):
        raise UsageError("The file is a workbook, or is over 5 MB; export or save it as CSV.")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if not text:
        raise UsageError("The file is empty; export it again.")
    unmarked, _ = EncodingDetector.strip_byte_order_mark(data)

    scores = {
        (delimiter, index): heading_score(row.values)
        for delimiter in DELIMITERS
        for index, row in enumerate(islice(_rows(text, delimiter), TOP_ROWS))
    }
    delimiter, heading_row = max(scores, key=scores.__getitem__)
    encoding = decoded.original_encoding or "utf-8"
    return Table(list(_rows(text, delimiter)), heading_row, delimiter, encoding, data.removesuffix(unmarked))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    separator = re.escape(delimiter)
    cell = rf"(?P<cell>{QUOTED}|[^{separator}\r\n]*)(?P<end>{separator}|\r\n|\n|\r|\Z)"
    cells = []
    for match in re.finditer(cell, text):
        cells.append(match["cell"])
        if match["end"] != delimiter:
            yield Row(cells, match["end"])
            cells = []
        if not match["end"]:
            return
