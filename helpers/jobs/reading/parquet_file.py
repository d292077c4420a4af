"""Parquet, a few rows at a time. Only this module imports pyarrow."""

import base64
import math
from collections.abc import Collection, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from helpers.errors import UsageError
from helpers.jobs.reading.columns import name_columns
from helpers.jobs.rows import Row

ROWS_PER_READ = 64
BYTES_PER_READ = 2**20
"""With no such buffer, pyarrow reads a whole row group, and pandas puts up to a million rows in one."""


def read_parquet(file: IO[bytes], read_fields: Collection[str]) -> Iterator[Row]:
    try:
        table = pq.ParquetFile(file, buffer_size=BYTES_PER_READ, pre_buffer=False)
        ranges = _named_ranges(table.schema_arrow)
        names = name_columns([*table.schema_arrow.names, *(one["name"] for one in ranges)], read_fields)
        batches = table.iter_batches(ROWS_PER_READ, use_threads=False)
        records = (record for batch in batches for record in zip(*map(_values, batch.columns), strict=True))
        for index, record in enumerate(records):
            cells = [*record, *(one["start"] + index * one["step"] for one in ranges)]
            fields = {name: _as_json(cell) for name, cell in zip(names, cells, strict=True)}
            fields |= {name: _as_written(value) for name, value in fields.items() if name in read_fields}
            yield Row(index, index + 1, fields, has_cells=True)
    except UsageError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"the Parquet data can't be read ({error}); download or save the file again.") from None


def _named_ranges(schema: pa.Schema) -> list[dict[str, Any]]:
    """pandas stores an index of evenly spaced numbers, such as ids from 1, in the metadata and not as a column."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return [one for one in indexes if isinstance(one, dict) and one["name"] not in (None, *schema.names)]


def _values(column: pa.Array) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # Python's times have no nanoseconds.
        column = column.cast(pa.string())
    return column.to_pylist()


def _as_json(value: Any) -> Any:
    """Times, dates and decimals become text, as do bytes. NaN is how pandas writes a missing value."""
    match value:
        case dict():
            return {key: _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return f"base64:{base64.b64encode(value).decode()}"
        case None | int() | float() | str():
            return value
    return str(value)


def _as_written(value: Any) -> Any:
    """Undo what a column does to its values.

    An object gains the keys of all the column's objects, as nulls. One missing number turns whole numbers into floats.
    """
    match value:
        case dict():
            return {key: _as_written(item) for key, item in value.items() if item is not None}
        case list():
            return [_as_written(item) for item in value]
        case float() if value.is_integer() and abs(value) < 2**53:
            return int(value)
    return value
