"""Parquet, a few rows at a time. Only this module imports pyarrow."""

import base64
import json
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
        types = table.schema_arrow.types
        ranges = _named_ranges(table.schema_arrow)
        names = name_columns([*table.schema_arrow.names, *(one["name"] for one in ranges)], read_fields)
        batches = table.iter_batches(ROWS_PER_READ, use_threads=False)
        records = (record for batch in batches for record in zip(*map(_values, batch.columns), strict=True))
        for index, record in enumerate(records):
            columns = zip(names, record, types, strict=False)  # The names of the ranges come last.
            values = [_as_json(value, kind, name in read_fields) for name, value, kind in columns]
            values += [one["start"] + index * one["step"] for one in ranges]
            fields = dict(zip(names, values, strict=True))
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


def _as_json(value: Any, kind: pa.DataType, is_read: bool) -> Any:
    """Times, dates and decimals become text, as do bytes. NaN is how pandas writes a missing value.

    If the job reads the field, undo what a column does to its values: an object gains the keys of all the column's
    objects, as nulls, and one missing number turns whole numbers into floats.
    """
    match value:
        case str() if getattr(kind, "extension_name", None) == "arrow.json":  # How `datasets` stores uneven objects.
            return json.loads(value)
        case dict() if pa.types.is_struct(kind):
            items = {key: _as_json(item, kind.field(key).type, is_read) for key, item in value.items()}
            return {key: item for key, item in items.items() if item is not None or not is_read}
        case list() if pa.types.is_map(kind):
            return {str(key): _as_json(item, kind.item_type, is_read) for key, item in value}
        case list():
            return [_as_json(item, getattr(kind, "storage_type", kind).value_type, is_read) for item in value]
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        case float() if is_read and value.is_integer() and abs(value) < 2**53:
            return int(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return f"base64:{base64.b64encode(value).decode()}"
        case None | int() | float() | str():
            return value
    return str(value)
