"""Telling the lines that a learner typed into a given cell from the lines that we published there."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise

from helpers.course.editions.history import History, Version, digest, digests

GOES_ON = re.compile(r"""$|[\s)\]}"']|(else|elif|except|finally)\b""")  # How a statement's later lines start.
TRIPLE_QUOTES = re.compile("\"{3}|'{3}")
MIN_PARAGRAPH = 12  # Characters. A shorter line of ours may be part of a note by chance.
MAX_SEARCHED = 2000  # Characters. A longer line is not searched for a part that is ours.


@dataclass(frozen=True)
class Piece:
    """A top-level statement, or a line of comment."""

    source: str
    is_theirs: bool


def typed_lines(source: str, version: Version, history: History) -> set[int]:
    """The numbers of the lines that are not from `version`, or from a neighbour that was merged into the cell."""
    numbers = [number for number, line in enumerate(source.split("\n")) if line.strip()]
    left = dict(zip(numbers, digests(source), strict=True))
    _strike_out(left, version)
    for other in sorted(history.versions if left else (), key=lambda other: -len(other.lines)):
        # One line of code is no evidence of a merge, since the learner may have typed the same line.
        is_telling = other.kind == "text" or (other.kind != "answer" and len(other.lines) > 1)
        if is_telling and other.id != version.id and other.shared(left.values()) == len(other.lines):
            _strike_out(left, other)
    return set(left)


def _strike_out(lines: dict[int, str], version: Version) -> None:
    numbers = list(lines)
    for block in SequenceMatcher(None, list(lines.values()), version.lines, autojunk=False).get_matching_blocks():
        for number in numbers[block.a : block.a + block.size]:
            del lines[number]


def notes_in(source: str, version: Version, history: History) -> str:
    """What the learner typed into our prose, without the prose."""
    typed = typed_lines(source, version, history)
    published = {line for other in history.by_id[version.id] for line in other.lines}
    changed = published - set(digests(source))
    notes, previous = "", -1
    for number, line in enumerate(lines := source.split("\n")):
        if number in typed:
            between = lines[previous + 1 : number]
            notes += "\n\n" if any(map(str.strip, between)) else "\n" * (len(between) + 1)
            notes += _without_ours(line, changed)
            previous = number
    return notes.strip("\n")


def _without_ours(line: str, ours: set[str]) -> str:
    """A note may have been typed at the start or the end of a paragraph, which is one line."""
    if not ours or len(line) > MAX_SEARCHED:
        return line
    for length in reversed(range(MIN_PARAGRAPH, len(line))):
        if digest(line[:length]) in ours:
            return line[length:].lstrip()
        if digest(line[-length:]) in ours:
            return line[:-length].rstrip()
    return line


def pieces_of(source: str, version: Version, history: History) -> list[Piece]:
    """Split a code cell by its indentation, which works for magics and syntax errors too."""
    typed = typed_lines(source, version, history)
    lines = source.split("\n")
    starts, quotes, is_unfinished = [0], 0, True
    for number, line in enumerate(lines):
        if not is_unfinished and not GOES_ON.match(line):
            starts.append(number)
        quotes += len(TRIPLE_QUOTES.findall(line))
        is_unfinished = quotes % 2 == 1 or line.startswith("@") or line.endswith("\\")
    spans = pairwise([*starts, len(lines)])
    return [Piece("\n".join(lines[start:stop]), not typed.isdisjoint(range(start, stop))) for start, stop in spans]
