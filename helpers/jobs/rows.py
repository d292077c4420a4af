"""What the processes of a job send each other: rows of the input, and answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

EXAMPLE = '{"prompt": "Once upon a time"}'
Style = Literal["plain", "openai"]
FORMAT = 3
"""The format of a new job's progress file. Every format has the same tables, and a job keeps its format.

Format 1 reads no settings from rows, and its answers have fewer fields. Format 2 reads no frequency or presence
penalty and no logit bias from rows, and does not hold tool calls to a grammar.
"""


@dataclass
class Row:
    index: int
    """The row's position among the rows, from 0. Blank lines are not rows."""
    line: int
    """The line of the file on which the row starts, from 1. In Parquet, the row's number."""
    fields: dict[str, Any] = field(default_factory=dict)
    unreadable: str = ""
    """Why the row can't be read, if it can't."""
    has_cells: bool = False
    """Whether the row comes from a table, where a number or a list may be written as text."""
    style: Style = "plain"
    """How the row is read and its answer is written."""
    version: int = FORMAT
    """The format of the job's progress file."""
    copies_before: int = 0
    """How many earlier rows have the same prompt, and no seed of their own."""

    @property
    def has_prompt(self) -> bool:
        return self.fields.get("prompt") is not None or self.fields.get("messages") is not None


@dataclass(frozen=True)
class Answer:
    index: int
    encoded: bytes
    """One line of the output file."""
    failed: bool
