"""A GGUF file's header: its metadata, and where each tensor is.

The `gguf` package's reader makes several arrays for each token, which takes many seconds for a large vocabulary.
transformers' reader refuses the types of tensor that transformers can't dequantize.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from helpers.errors import UsageError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""`struct`'s letter for each type of metadata that is a number."""
STRING, ARRAY = 8, 9


@dataclass(frozen=True)
class Entry:
    """A tensor in a file. Each row takes the same number of bytes, and a row of a vector is one number."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    """In torch's order."""
    type_name: str
    """ggml's name for the tensor's type, such as "F16" or "Q4_0"."""
    num_bytes: int

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        """These rows, as [row, byte]. The file is not mapped, since every page that was read would stay in memory."""
        row_size = self.num_bytes // self.shape[0]
        data = np.fromfile(self.file, np.uint8, (stop - start) * row_size, offset=self.offset + start * row_size)
        return data.reshape(stop - start, row_size)


class DamagedFile(Exception):
    """The caller knows where the file came from, and so how to replace it."""


def read_header(file: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Return the metadata and the tensors, by their names."""
    with file.open("rb") as opened:
        if opened.read(len(MAGIC)) != MAGIC:
            raise DamagedFile("doesn't start as a GGUF file does")
        reader = _Reader(opened, file.stat().st_size)
        _check_version(file, reader.number("I"))
        num_tensors, num_keys = reader.numbers("Q", 2)
        metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(num_keys)}
        table = {}
        for _ in range(num_tensors):
            name = reader.string()
            shape = tuple(reversed(reader.numbers("Q", reader.number("I"))))
            table[name] = shape, reader.number("I"), reader.number("Q")
        alignment = metadata.get("general.alignment") or DEFAULT_ALIGNMENT
        data_start = math.ceil(opened.tell() / alignment) * alignment

    entries = {}
    for name, (shape, type_id, offset) in table.items():
        entries[name] = _entry(file, name, shape, type_id, data_start + offset)
    needed = max((entry.offset + entry.num_bytes for entry in entries.values()), default=0)
    if reader.size < needed:
        raise DamagedFile(f"is cut short: it has {reader.size:,} of {needed:,} bytes")
    return metadata, entries


def _check_version(file: Path, version: int) -> None:
    if version not in VERSIONS:
        kind = "big-endian" if version >> 24 in VERSIONS else f"version {version} of"
        raise UsageError(f"{file.name} is {kind} GGUF; pass a little-endian file of version 2 or 3.")


def _entry(file: Path, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Entry:
    import gguf

    if type_id not in gguf.GGML_QUANT_SIZES:
        raise UsageError(
            f"{name} of {file.name} has ggml's type {type_id}, which the gguf package doesn't know; "
            "run `pip install --upgrade gguf`, or pass a file in another type, such as Q4_0."
        )
    ggml_type = gguf.GGMLQuantizationType(type_id)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    if not shape or 0 in shape or shape[-1] % block_size:
        raise DamagedFile(f"is damaged: {name} can't have the shape {list(shape)} in {ggml_type.name}")
    return Entry(file, offset, shape, ggml_type.name, math.prod(shape) // block_size * block_bytes)


@dataclass(frozen=True)
class _Reader:
    opened: BinaryIO
    size: int

    def take(self, count: int) -> bytes:
        data = self.opened.read(min(count, self.size))  # A damaged count may be larger than any memory.
        if len(data) < count:
            raise DamagedFile("is cut short or damaged: it ends inside its header")
        return data

    def numbers(self, letter: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(f"<{letter}"))
        return list(struct.unpack(f"<{count}{letter}", data))

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def string(self) -> str:
        length = int.from_bytes(self.take(8), "little")
        return self.take(length).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in NUMBER_FORMATS:
            return self.number(NUMBER_FORMATS[kind])
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            raise DamagedFile(f"is damaged: its header has a value of the unknown type {kind}")
        item_kind, count = self.number("I"), self.number("Q")
        if item_kind in NUMBER_FORMATS:
            return self.numbers(NUMBER_FORMATS[item_kind], count)
        return [self.value(item_kind) for _ in range(count)]
