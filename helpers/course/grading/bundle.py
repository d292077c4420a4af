"""`decodelab release`: a copy of the course that a student can install and work in.

The bundle's marker file lists a digest of each file written. A later release into the same folder uses that list to
tell its own files, which it may replace, from anything else, which it must neither delete nor hand to students.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbformat import from_dict
from nbgrader.utils import compute_checksum

from helpers.course.grading.instructor import current_lesson, private_seed
from helpers.course.grading.lesson import Lesson
from helpers.course.lessons import CHECKOUT, lesson_number, notebook_path
from helpers.course.publishing import learner_version
from helpers.errors import UsageError

FILES = ("course.py", "pyproject.toml", "constraints.txt", "environment.yml", "LICENSE")
PACKAGES = ("helpers", "decodelab")
MARKER = ".decodelab-bundle"
MARKER_HEADING = "Made by `decodelab release`, which replaces these files here:\n"
OS_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory", re.IGNORECASE)
MAX_NAMED = 12  # Paths named in a refusal.
README = """\
# decodelab

A course on LLM inference, in JupyterLab. It needs Python 3.11 to 3.15. In this folder:

```sh
python course.py                   # installs on first use, then opens your lessons
python course.py check my-course   # scores the notebooks that you have saved
```

The start page shows your points so far. Your work is kept in `my-course/`.
Hand in the `.ipynb` file of each lesson from there. Only that file is graded,
so keep all your code in it. Your instructor runs the same checks as `check`, and then again on other inputs.

To install into an environment of your own instead, run `pip install .` and then `decodelab start`.

## On Colab

Upload a lesson from `notebooks/`, and follow the note at its top. {colab}

## Lessons

{lessons}"""
COLAB_WITH_WHEEL = "The note asks for the `.whl` file that is in this folder."
COLAB_WITH_REPOSITORY = "Its first cell installs `git+{address}`, from [the course's repository]({address})."


def release(out: Path, names: Sequence[str], address: str | None = None) -> list[Lesson]:
    """Write the bundle, and return its lessons. On Colab they install from the repository at `address`, if given."""
    if any(out.resolve().is_relative_to(CHECKOUT.resolve() / ours) for ours in (*PACKAGES, "notebooks", "solutions")):
        raise UsageError(f"{out} belongs to the course itself; choose another folder.")
    earlier = _earlier_release(out)
    lessons = [current_lesson(name) for name in names]
    if address:
        lessons = [Lesson(name, learner_version(name, address)) for name in names]
    files = contents(lessons, address)
    files |= _wheel(files)
    private_seed()

    entries = {_entry(name, data) for name, data in files.items()}
    out.mkdir(parents=True, exist_ok=True)
    _write_marker(out, earlier | entries)  # If this release is interrupted, the next one accepts both versions.
    for folder in (*PACKAGES, "notebooks"):
        if (out / folder).exists():
            shutil.rmtree(out / folder)
    for outdated in out.glob("decodelab-*.whl"):  # A wheel of another version has another name.
        outdated.unlink()
    _write(out, files)
    _write_marker(out, entries)
    return lessons


def contents(lessons: Sequence[Lesson], address: str | None = None) -> dict[str, bytes]:
    """The bundle's files by path. What goes in is listed, so nothing else in the checkout can slip in with it."""
    files = {name: (CHECKOUT / name).read_bytes() for name in FILES}
    for path in sorted(path for package in PACKAGES for path in (CHECKOUT / package).rglob("*")):
        relative = path.relative_to(CHECKOUT)
        if path.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in relative.parts):
            files[relative.as_posix()] = path.read_bytes()
    for lesson in lessons:
        files[notebook_path(lesson.name, Path("notebooks")).as_posix()] = lesson.text.encode()
    listing = "".join(f"- `{lesson.name}`, {sum(lesson.points.values()):g} points\n" for lesson in lessons)
    colab = COLAB_WITH_REPOSITORY.format(address=address) if address else COLAB_WITH_WHEEL
    return files | {"README.md": README.format(colab=colab, lessons=listing).encode()}


def _wheel(files: dict[str, bytes]) -> dict[str, bytes]:
    """The wheel that `pip install` would build from the bundle, by its name. Building it needs no network."""
    from hatchling.builders.wheel import WheelBuilder

    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), files)
        (wheel,) = map(Path, WheelBuilder(folder).build(versions=["standard"]))
        return {wheel.name: wheel.read_bytes()}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _entry(name: str, data: bytes) -> str:
    """A file's line in the marker."""
    return f"{hashlib.sha256(data).hexdigest()}  {name}"


def _write_marker(out: Path, entries: set[str]) -> None:
    lines = "".join(f"{entry}\n" for entry in sorted(entries))
    (out / MARKER).write_text(MARKER_HEADING + lines, encoding="utf-8", newline="\n")


def _earlier_release(out: Path) -> set[str]:
    """Return the marker's lines for the files that are in `out` now. Refuse if it holds anything else."""
    if not out.exists():
        return set()
    if not out.is_dir():
        raise UsageError(f"{out} is a file; choose a new folder.")
    entries = _listed_in_marker(out)
    written = {entry.partition("  ")[2] for entry in entries}
    folders = {parent.as_posix() for name in written for parent in Path(name).parents}
    present, foreign, pending = set(), [], list(out.iterdir())
    while pending:
        path = pending.pop()
        name = path.relative_to(out).as_posix()
        if path.is_symlink():
            foreign.append(f"{name} (a link)")
        elif path.is_dir() and name in folders:
            pending += path.iterdir()
        elif path.is_file() and name in written:
            present.add(entry := _entry(name, path.read_bytes()))
            if entry not in entries:
                foreign.append(f"{name} (changed)")
        elif name != MARKER and _holds_content(path):
            foreign.append(f"{name}/" if path.is_dir() else name)
    if foreign:
        foreign.sort(key=lambda name: ("__pycache__" in name, name.rstrip("/").count("/"), name))
        more = f", and {len(foreign) - MAX_NAMED} more" if len(foreign) > MAX_NAMED else ""
        raise UsageError(
            f"{out} holds other files, which `release` did not write: {', '.join(foreign[:MAX_NAMED])}{more}. "
            "Releasing here would hand them to students or overwrite them, so nothing was changed. "
            "Move them out of the folder, or choose a new folder."
        )
    return present


def _holds_content(path: Path) -> bool:
    """False for an empty folder, and for the files that an operating system leaves by itself."""
    if path.is_dir() and not path.is_symlink():
        return any(map(_holds_content, path.iterdir()))
    return not OS_LITTER.fullmatch(path.name)


def _listed_in_marker(out: Path) -> set[str]:
    if not (out / MARKER).is_file():
        return set()
    lines = (out / MARKER).read_text(encoding="utf-8", errors="replace").splitlines()
    return set(lines[1:] or _inferred_entries(out))


def _inferred_entries(out: Path) -> Iterator[str]:
    """An older bundle's marker lists no files, so go by the kinds of file that `release` wrote then."""
    for path in (*out.iterdir(), *out.glob("helpers/**/*"), *out.glob("notebooks/*/*")):
        name = path.relative_to(out).as_posix()
        if not path.is_file():
            continue
        if name in (*FILES, "README.md") or re.fullmatch(r"helpers(/\w+)+\.(py|typed|h|cpp|txt|html|html\.j2)", name):
            yield _entry(name, path.read_bytes())
        elif re.fullmatch(r"notebooks/([^/]+)/\1\.ipynb", name):
            yield _entry(name, path.read_bytes()) if _is_blank(path) else f"no-digest  {name}"


def _is_blank(notebook: Path) -> bool:
    """Whether a notebook has no outputs or added cells, and its answers still match nbgrader's checksums."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        cells = [from_dict(cell | {"source": "".join(cell["source"])}) for cell in cells]
        marked = [cell for cell in cells if "checksum" in cell.metadata.get("nbgrader", {})]
        edited = any(compute_checksum(cell) != cell.metadata.nbgrader.checksum for cell in marked)
        numbered = [cell.id.startswith(f"{lesson_number(notebook.stem)}-") for cell in cells]  # As our ids are.
        added = numbered[0] and not all(numbered)
        was_run = any(cell.get("outputs") for cell in cells)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return bool(marked) and not (edited or added or was_run)
