"""The site's pages other than the lessons: the first page and the glossary."""

from collections.abc import Sequence

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell, new_notebook

from helpers.course.contents import Entry, problems
from helpers.course.glossary import GLOSSARY

INTRODUCTION = """\
# decodelab

A hands-on course on LLM inference: you write what is behind `model.generate()`, one small function at a time.

These pages are the lessons **with their solutions**, as they ran on one machine. In JupyterLab the answers are \
blank, a check names your mistakes, and the pictures have controls that move. The [glossary](glossary.md) defines \
the lessons' terms."""

INSTALLING = """\
To take the course in JupyterLab, get [its source]({address}) and start it:

```sh
git clone {address} decodelab
cd decodelab
python course.py
```"""


def index(entries: Sequence[Entry], address: str | None) -> NotebookNode:
    installing = INSTALLING.format(address=address) if address else ""
    lessons = "\n".join(["| Lesson | Time |", "|:--|--:|", *(entry.row for entry in entries)])
    return new_notebook(cells=[new_markdown_cell("\n\n".join([INTRODUCTION, installing, lessons, problems(entries)]))])


def glossary() -> NotebookNode:
    return new_notebook(cells=[new_markdown_cell(GLOSSARY.read_text(encoding="utf-8"))])
