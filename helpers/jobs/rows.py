"""JSON Lines, in and out."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from helpers.errors import UsageError

LONGEST_LINE = 10_000_000
"""In characters. A longer line is never held in memory."""
EXAMPLE = '{"prompt": "Once upon a time"}'
UNDECODED = re.compile("[\udc80-\udcff]")  # What errors="surrogateescape" makes of bytes that are not UTF-8.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""JSON allows these characters in a string, but `splitlines` would break the line at them, so they are escaped."""


@dataclass
class Row:
    index: int
    """The row's position among the rows, from 0. Blank lines are not rows."""
    line: int
    """The row's line in the file, from 1."""
    fields: dict[str, Any] = field(default_factory=dict)
    unreadable: str = ""
    """Why the line is not a JSON object, if it isn't."""
    copies_before: int = 0
    """How many earlier rows have the same prompt."""

    def prompt(self) -> Any:
        if self.unreadable:
            raise UsageError(self.unreadable)
        prompt, messages = self.fields.get("prompt"), self.fields.get("messages")
        if prompt is None and messages is None:
            raise UsageError(f'the row has neither "prompt" nor "messages"; write it as {EXAMPLE}.')
        if prompt is not None and messages is not None:
            raise UsageError('the row has both "prompt" and "messages"; keep the one to answer, and rename the other.')
        if isinstance(messages, str):
            raise UsageError('"messages" is a string; pass a list of messages, or call the field "prompt".')
        return messages if prompt is None else prompt


@dataclass(frozen=True)
class Answer:
    index: int
    encoded: bytes
    """One line of the output file."""
    failed: bool


def answered(row: Row, text: str, finish_reason: str) -> Answer:
    return Answer(row.index, _encode(row, {"text": text, "finish_reason": finish_reason}), failed=False)


def failed(row: Row, reason: str) -> Answer:
    return Answer(row.index, _encode(row, {"line": row.line, "error": reason}), failed=True)


def _encode(row: Row, result: dict[str, Any]) -> bytes:
    """Pass the row's other fields through, renaming any that clash with the job's own fields."""
    given_id = row.fields.get("id")
    output = {"id": row.index if given_id is None else given_id, **result}
    ours = {"text", "finish_reason", "error", *result}
    for name, value in row.fields.items():
        if name in ours:
            while name in row.fields:
                name = f"input_{name}"
        if name not in ("id", "prompt", "messages"):
            output[name] = value
    line = json.dumps(output, ensure_ascii=False).translate(LINE_BREAKS)
    # Half of a surrogate pair can't be encoded as UTF-8. Its backslash form is a valid JSON escape.
    return line.encode(errors="backslashreplace") + b"\n"


def read_rows(file: IO[str]) -> Iterator[Row]:
    lines = ((number, line) for number, line in enumerate(_lines(file), start=1) if line)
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
    if UNDECODED.search(line) or "\0" in line:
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


def survey(file: IO[str], name: str) -> tuple[int, str]:
    """Count a file's rows, and hash what they say. Refuse a file that is empty, or is not JSON Lines at all."""
    count, digest, readable = 0, hashlib.sha256(), False
    for row in read_rows(file):
        count += 1
        digest.update(json.dumps([row.fields, bool(row.unreadable)], sort_keys=True).encode())
        readable = readable or not row.unreadable
    file.seek(0)
    if not count:
        raise UsageError(f"{name} has no rows; write one object a line, such as {EXAMPLE}.")
    if not readable:
        first = next(read_rows(file))
        raise UsageError(f"No line of {name} can be read. Line {first.line}: {first.unreadable}")
    return count, digest.hexdigest()
