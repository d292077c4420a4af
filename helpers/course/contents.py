"""The table of contents that the start page and the static site share, in Markdown."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self
from urllib.parse import quote

from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import lesson_number, notebook_path

PROBLEMS = {
    "Batched chat with Llama 3.1 fails for want of a pad token": ["02", "03", "11"],
    "A 4-bit QLoRA chatbot gets slower with every turn": ["03b", "04", "05", "06", "07"],
    "An 8-bit GPTQ model gives gibberish or NaN, and its 4-bit twin works": ["06", "08"],
    "An AOTInductor export prints word salad, and won't plug into `generate()`": ["01", "04", "09", "10"],
}
"""The short path through the lessons for each problem, as in the README."""


@dataclass(frozen=True)
class Entry:
    """What a lesson's opening cell says of it."""

    lesson: str
    title: str
    time: str
    going_further: bool
    path: PurePath | None
    """Where its notebook is, from the folder of the page. With None, the entry has no link."""

    @classmethod
    def of(cls, lesson: Lesson) -> Self:
        opening = lesson.notebook.cells[0].source
        stated = re.search(r"(\d+) minutes", opening)
        time = f"{stated[1]} min" if stated else ""
        title = opening.partition("\n")[0].lstrip("# ")
        return cls(lesson.name, title, time, "Going further" in opening, notebook_path(lesson.name, Path()))

    @property
    def link(self) -> str:
        return f"[{self.title}]({link_to(self.path)})" if self.path else self.title

    @property
    def row(self) -> str:
        return f"| {self.link}{' *(going further)*' * self.going_further} | {self.time} |"


def link_to(path: PurePath) -> str:
    return quote(path.as_posix(), errors="replace")


def problems(entries: Collection[Entry]) -> str:
    """A table that sends someone with one problem to its lesson. It is empty if none of those is among `entries`."""
    links = {lesson_number(entry.lesson): entry.link for entry in entries}
    rows = [
        f"| {problem} | {links[first]} | {'<br>'.join(links[number] for number in more if number in links)} |"
        for problem, (first, *more) in PROBLEMS.items()
        if first in links
    ]
    header = "## Came with one problem?\n\n| Problem | Start here | Then |\n|:--|:--|:--|"
    return "\n".join([header, *rows]) if rows else ""
