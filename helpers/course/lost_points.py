"""The part of the start page that says why each point was lost, and which files were passed over."""

import re
from collections.abc import Iterator
from pathlib import Path

from markupsafe import Markup

from helpers.course.contents import Entry, link_to
from helpers.course.copies import RULE, Copy
from helpers.course.grading.messages import as_html, prose
from helpers.course.grading.scoring import Mark
from helpers.course.lessons import lesson_number
from helpers.course.progress import Standing, Survey

MARKDOWN_SIGNS = re.compile(r"[\n`$\\]")


def lesson_sections(survey: Survey) -> str:
    """A section for each lesson that there is something to say about."""
    sections = []
    for standing in survey.standings:
        if body := Markup().join([*_about_files(standing, survey.folder), *_about_marks(standing)]):
            sections.append(Markup("<h3>{}</h3>{}").format(Entry.of(standing.lesson).title, body))
    return _inside_markdown(Markup().join(sections))


def stray_files(survey: Survey) -> str:
    items = [
        Markup("<li>{}: {}</li>").format(_link(path, survey.folder), prose(why)) for path, why in survey.strays.items()
    ]
    title = f"Other notebooks, which were not checked: {len(items)}"
    return _inside_markdown(_folded(title, Markup("<ul>{}</ul>").format(Markup().join(items)))) if items else ""


def _about_files(standing: Standing, folder: Path) -> Iterator[Markup]:
    copy = standing.copy
    cure = f"For a blank copy, run `decodelab fresh {lesson_number(standing.lesson.name)}` in a terminal."
    if copy is None:
        yield as_html(f"No notebook in this folder holds the lesson. If you moved it away, move it back. {cure}")
    elif copy.problem:
        yield Markup("<p>{}: {}</p>").format(_link(copy.path, folder), prose(f"{copy.problem} {cure}"))
    elif standing.others:
        others = Markup(", ").join(_described(other, folder) for other in standing.others)
        yield Markup("<p>{} counts. Not counted: {}. {}</p>").format(_described(copy, folder), others, RULE)


def _about_marks(standing: Standing) -> Iterator[Markup]:
    unwritten = []
    for mark in standing.marks.values():
        if mark.status == "passed":
            yield as_html(mark.remark and f"`{mark.exercise}`: passed. {mark.remark}")
        elif mark.status == "not written yet" and not mark.remark:
            unwritten.append(f"`{mark.exercise}`")
        else:
            yield _failure(mark)
    yield as_html(f"Not written yet: {', '.join(unwritten)}." if unwritten else "")


def _failure(mark: Mark) -> Markup:
    """A remark explains a surprise, so an exercise that has one starts unfolded."""
    title = prose(f"`{mark.exercise}`, 0 of {mark.max_points:g}: {mark.status}.")
    title += prose(f" {mark.mistake[:1].upper()}{mark.mistake[1:]}." if mark.mistake else "")
    return _folded(title, as_html(mark.remark) + as_html(mark.detail), is_open=bool(mark.remark))


def _folded(title: str, body: Markup, is_open: bool = False) -> Markup:
    summary = Markup('<summary style="cursor:pointer">{}</summary>').format(title)
    indented = Markup('<div style="margin:6px 0 0 1em">{}</div>').format(body)
    return Markup("<details{}>{}{}</details>").format(" open" * is_open, summary, indented)


def _described(copy: Copy, folder: Path) -> Markup:
    state = "unreadable" if copy.problem else f"{copy.answers} answered"
    return Markup("{} ({})").format(_link(copy.path, folder), state)


def _link(path: Path, folder: Path) -> Markup:
    inside = path.relative_to(folder)
    return Markup('<a href="{}">{}</a>').format(link_to(inside), inside.as_posix())


def _inside_markdown(html: Markup) -> str:
    """Make one line that neither Markdown nor MathJax reads anything into, since a learner's text is in it."""
    line = MARKDOWN_SIGNS.sub(lambda sign: f"&#{ord(sign[0])};", str(html))
    return line and f'<div class="mathjax_ignore tex2jax_ignore">{line}</div>'
