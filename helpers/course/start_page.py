"""The notebook that JupyterLab opens on: the lessons, the learner's points, and where to go on."""

from pathlib import Path

import nbformat
from IPython.display import Markdown, clear_output
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from helpers.course.contents import Entry, problems
from helpers.course.lessons import START_PAGE, lesson_names
from helpers.course.notice import Notice
from helpers.course.progress import Standing, standings
from helpers.errors import UsageError

INTRODUCTION = """\
# decodelab

You have called `model.generate()`. In these lessons you write what is behind it, one small function at a time, and \
end with an inference engine of your own. Every point can be earned on a laptop's CPU.

To bring your points up to date, save your lesson, and run the cell below with Shift+Enter."""
CODE = "from helpers.course.start_page import progress\n\nprogress()"
CELL_ID = "start-progress"


def progress(folder: str | Path = ".") -> Markdown:
    """Score the lessons that are saved in `folder`, and show the page."""
    try:
        page = overview(standings(Path(folder), lesson_names()))
    except UsageError as error:
        raise Notice(str(error)) from None
    clear_output(wait=True)
    return Markdown(page)


def overview(found: list[Standing]) -> str:
    entries = [Entry.of(one.lesson) for one in found]
    earned, most = sum(one.points for one in found), sum(sum(one.lesson.points.values()) for one in found)
    rows = [f"{entry.row} {_points(one)} | {_remark(one)} |" for entry, one in zip(entries, found, strict=True)]
    lessons = "\n".join(["| Lesson | Time | Points | |", "|:--|--:|--:|:--|", *rows])
    return f"**{earned:g} of {most:g} points.** {_where_next(found)}\n\n{lessons}\n\n{problems(entries)}"


def _points(standing: Standing) -> str:
    unknown = standing.problem or (standing.code and not standing.statuses)
    return f"{'?' if unknown else f'{standing.points:g}'} of {sum(standing.lesson.points.values()):g}"


def _remark(standing: Standing) -> str:
    if not standing.unsolved:
        return "done"
    if standing.problem or not standing.statuses:
        return standing.problem or ("changed: run the cell" if standing.code else "")
    return f"next: `{standing.unsolved[0]}`"


def _where_next(found: list[Standing]) -> str:
    """The lesson that was saved last, or else the first unfinished one after it."""
    begun = [index for index, one in enumerate(found) if one.code]
    latest = max(begun, key=lambda index: found[index].path.stat().st_mtime, default=0)
    following = next((one for one in found[latest:] + found[:latest] if one.unsolved), None)
    if following is None:
        return "You have finished the course."
    return f"{'Go on' if begun else 'Begin'} with {Entry.of(following.lesson).link}."


def write(folder: Path, scoring: bool) -> None:
    """Make the page, or renew the one output in it. Whatever the learner has written there stays."""
    path = folder / START_PAGE
    kernel = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}
    cells = [new_markdown_cell(INTRODUCTION, id="start-title"), new_code_cell(CODE, id=CELL_ID)]
    page = overview(standings(folder, lesson_names(), scoring))
    try:
        notebook = (
            nbformat.read(path, 4) if path.exists() else new_notebook(cells=cells, metadata={"kernelspec": kernel})
        )
        stale = [cell for cell in notebook.cells if cell.get("id") == CELL_ID and not _shows(cell, page)]
        for cell in stale:
            cell.outputs = [new_output("display_data", {"text/markdown": page})]
        if stale:
            partial = path.with_suffix(".partial")
            nbformat.write(notebook, partial)
            partial.replace(path)
    except (OSError, ValueError, TypeError, AttributeError, nbformat.ValidationError):
        raise UsageError(f"{path} is damaged or can't be written; rename it, and `start` makes a new one.") from None


def _shows(cell: nbformat.NotebookNode, page: str) -> bool:
    return cell.cell_type != "code" or any(out.get("data", {}).get("text/markdown") == page for out in cell.outputs)
