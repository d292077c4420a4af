"""`decodelab release`: a copy of the course that a student can install and work in."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from helpers.course.grading.instructor import current_lesson, private_seed
from helpers.course.lessons import CHECKOUT, notebook_path
from helpers.errors import UsageError

FILES = ("course.py", "pyproject.toml", "constraints.txt", "environment.yml", "LICENSE")
MARKER = ".decodelab-bundle"
README = """\
# decodelab

A course on LLM inference, in JupyterLab. It needs Python 3.11 or later. In this folder:

```sh
python course.py                   # installs on first use, then opens your lessons
python course.py check my-course   # scores the notebooks that you have saved
```

The start page shows your points so far. Your work is kept in `my-course/`.
Hand in the `.ipynb` file of each lesson from there. Only that file is graded,
so keep all your code in it. Your instructor runs the same checks as `check`, and then again on other inputs.

To install into an environment of your own instead, run `pip install .` and then `decodelab start`.

## Lessons

"""


def release(out: Path, names: Sequence[str]) -> None:
    """Write the bundle. What goes in is listed, so nothing else in the checkout can slip in with it."""
    if any(out.resolve().is_relative_to(CHECKOUT.resolve() / ours) for ours in ("helpers", "notebooks", "solutions")):
        raise UsageError(f"{out} belongs to the course itself; choose another folder.")
    if out.exists() and not (out / MARKER).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} holds other files, which students would get too; choose a new folder.")
    lessons = [current_lesson(name) for name in names]
    private_seed()

    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text("Made by `decodelab release`, which replaces helpers/ and notebooks/ here.\n")
    for folder in ("helpers", "notebooks"):
        shutil.rmtree(out / folder, ignore_errors=True)
    shutil.copytree(CHECKOUT / "helpers", out / "helpers", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in FILES:
        shutil.copyfile(CHECKOUT / name, out / name)
    for lesson in lessons:
        path = notebook_path(lesson.name, out / "notebooks")
        path.parent.mkdir(parents=True)
        path.write_text(lesson.text, encoding="utf-8", newline="\n")
    listing = "".join(f"- `{lesson.name}`, {sum(lesson.points.values()):g} points\n" for lesson in lessons)
    (out / "README.md").write_text(README + listing, encoding="utf-8")
