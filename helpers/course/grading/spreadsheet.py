"""Writing a CSV file that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

FORMULA_STARTS = tuple("=+-@\t\r")


def csv_bytes(rows: Iterable[Sequence[str]], continuing: bool = False) -> bytes:
    """With a byte-order mark, without which Excel misreads accents, and with no cell that could run as a formula."""
    text = io.StringIO()
    table = [[f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell for cell in row] for row in rows]
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(table)  # Quoted, or `;=` could start a cell.
    return text.getvalue().encode("utf-8" if continuing else "utf-8-sig")
