"""Runs the learner's notebooks, solved, in a new environment with Colab's versions. It downloads torch, several GB."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook

from helpers.course.grading import bundle
from helpers.course.grading.instructor import choose_lessons
from helpers.course.grading.lesson import exercise_of, hidden_line, is_demo, is_test
from helpers.course.lessons import CHECKOUT, lesson_names
from tests.grading.submissions import Work

VERSIONS = Path(__file__).with_name("versions.txt")
MUST_STAY = re.compile(r"ipy.*|jupyter.*|notebook|widgetsnbextension|pyzmq|tornado|traitlets|torch.*|triton|numpy")
STATE = "application/vnd.jupyter.widget-state+json"
WIDGET = """\
from helpers.course.widgets.kv_cache import mask_explorer

explorer = mask_explorer()
controls, picture = explorer.children
first = picture.value
controls.children[0].value += 1
assert first and picture.value and picture.value != first, "The picture does not follow its slider."
explorer
"""
PARTS = """\
from helpers.course.parts import gather_parts

whose = gather_parts(".").whose
assert set(whose.values()) == {"yours"}, whose
"""


class Runtime:
    """A venv in place of Colab's Python, and a folder in place of /content."""

    def __init__(self, folder: Path, python: str) -> None:
        self.python, self.content = folder / "venv/bin/python", folder / "content"
        uv("venv", "--python", python, folder / "venv")
        uv("pip", "install", "--quiet", "--python", self.python, "--requirements", VERSIONS)
        self.content.mkdir()
        kernel = folder / "kernels/colab/kernel.json"
        kernel.parent.mkdir(parents=True)
        command = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel.write_text(json.dumps({"argv": command, "display_name": "Colab", "language": "python"}))
        os.environ.update(JUPYTER_PATH=str(folder), IPYTHONDIR=str(folder / "ipython"), DECODELAB_QUICK="1")
        os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"  # Otherwise this old ipykernel warns at every start.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles nothing, so each kernel would compile torch.

    def versions(self) -> dict[str, str]:
        listed = json.loads(uv("pip", "list", "--python", self.python, "--format", "json"))
        return {package["name"]: package["version"] for package in listed if MUST_STAY.fullmatch(package["name"])}

    def run(self, cells: list[NotebookNode]) -> NotebookNode:
        notebook = new_notebook(cells=cells)
        kernel = AsyncKernelManager(kernel_name="colab")
        client = NotebookClient(notebook, kernel, timeout=None, skip_cells_with_tag="")
        return client.execute(cwd=str(self.content), cleanup_kc=True)


def uv(*arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, "-m", "uv", *map(str, arguments)], text=True)


def solved_cells(lesson: str, demos: bool) -> list[NotebookNode]:
    """The install cell, and then the lesson's code with its hidden tests."""
    install, *cells = (
        cell for cell in nbformat.reads(bytes(Work(lesson, CHECKOUT)), as_version=4).cells if cell.cell_type == "code"
    )
    for test in filter(is_test, cells):
        test.source += f"\n{hidden_line(exercise_of(test))}"
    return [install, *(cell for cell in cells if demos or not is_demo(cell))]


def failures(folder: Path, python: str, lessons: list[str], demos: bool) -> list[str]:
    runtime = Runtime(folder, python)
    before = runtime.versions()
    bundle.release(folder / "handout", lesson_names())
    (wheel,) = (folder / "handout").glob("*.whl")
    shutil.copy(wheel, runtime.content)
    for lesson in lesson_names():
        (runtime.content / f"{lesson}.ipynb").write_bytes(bytes(Work(lesson, CHECKOUT)))

    # The first lesson goes on in the kernel that did the install, since the learner is told not to restart.
    notebooks = {lesson: solved_cells(lesson, demos) for lesson in lessons}
    notebooks |= {"a widget": [new_code_cell(WIDGET)], "gather_parts": [new_code_cell(PARTS)]}
    failed = []
    for name, cells in notebooks.items():
        try:
            notebook = runtime.run(cells)
        except (CellExecutionError, DeadKernelError) as error:
            print(f"{name}: failed\n{error}", flush=True)
            failed.append(name)
            continue
        if name == lessons[0]:
            print("".join(output.get("text", "") for output in notebook.cells[0].outputs), end="")
        models = notebook.metadata.get("widgets", {}).get(STATE, {}).get("state", {}).values()
        pictures = sum(model["model_name"] == "HTMLModel" and "<div" in model["state"]["value"] for model in models)
        print(f"{name}: {len(cells)} cells ran, and widgets drew {pictures} pictures", flush=True)
        failed += [name] if name == "a widget" and not pictures else []
    after = runtime.versions()
    return failed + [f"{name} changed" for name in sorted(before | after) if before.get(name) != after.get(name)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.colab", description=__doc__)
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="By default, every lesson.")
    parser.add_argument("--demos", action="store_true", help="Run the demos too, which load real models.")
    parser.add_argument("--python", default="3.13", help="A version for uv to find or download, or a path.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        failed = failures(Path(folder), options.python, choose_lessons(options.lessons), options.demos)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
    print("Everything passed, and Colab's IPython, kernel, widgets and torch are unchanged.")


if __name__ == "__main__":
    main()
