"""Notebooks of earlier editions, as learners have them.

earlier.tar.xz holds every lesson of f12c260 and its answers. It also holds lesson 04 of 0dd7883, which has an install
cell, both as it was published and as `release --url` handed it out.
"""

import json
import tarfile
from functools import cache
from pathlib import Path

import nbformat

from helpers.course.copies import Copy
from helpers.course.editions.saving import updated
from helpers.course.grading.lesson import Lesson
from helpers.course.grading.reading import read_cells
from helpers.course.lessons import notebook_path
from tests.grading.submissions import Work

with tarfile.open(Path(__file__).with_name("earlier.tar.xz")) as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
ANSWERS = json.loads(FILES["answers.json"])
LESSONS = [Path(name).stem for name in FILES if name.startswith("f12c260/")]
HANDOUT_ADDRESS = "https://example.org/school/course"
KV_CACHE = "04_kv_cache"

installed = cache(Lesson.read)


class OldWork(Work):
    """A learner's notebook of an earlier edition, which starts out blank."""

    def __init__(self, lesson=KV_CACHE, edition="f12c260"):
        self.lesson = lesson
        self.notebook = json.loads(FILES[f"{edition}/{lesson}.ipynb"])
        self.cells = self.notebook["cells"]
        self.blank = {name: self.source(name) for name in self.names}

    def solve(self, *names):
        for name in names or self.names:
            self.write(name, ANSWERS[self.cell(name)["id"]])
        return self

    def save(self, folder, name=None):
        path = folder / name if name else notebook_path(self.lesson, folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(self))
        return path

    def updated(self):
        return valid(updated(installed(self.lesson), bytes(self)))


def valid(data):
    """`nbformat.validate` would mend a missing or repeated id."""
    saved = json.loads(data)
    assert list(nbformat.validator.iter_validate(saved)) == []
    assert len({cell["id"] for cell in saved["cells"]}) == len(saved["cells"])
    return nbformat.reads(data.decode(), as_version=4)


def added(notebook, lesson=KV_CACHE):
    return [cell for cell in notebook.cells if cell.id not in installed(lesson).versions]


def as_copy(data, lesson=KV_CACHE):
    return Copy(Path(f"{lesson}.ipynb"), installed(lesson), read_cells(data), data=data)
