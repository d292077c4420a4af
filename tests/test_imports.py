"""Imports run one way: cli, then course, then the library. Nothing imports working code from a check."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import helpers

ROOT = Path(helpers.__file__).parent
LIBRARY = [
    path for path in ROOT.rglob("*.py") if path.relative_to(ROOT).parts[0] not in ("cli", "course", "__main__.py")
]
OUTSIDE_CHECKS = [path for path in ROOT.rglob("*.py") if not path.is_relative_to(ROOT / "course" / "checks")]
NOTEBOOK_TOOLS = ("IPython", "ipywidgets", "jupyter", "nbgrader", "nbformat", "nbclient", "jaxtyping")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        (LIBRARY, ("helpers.course", "helpers.cli", *NOTEBOOK_TOOLS)),
        (list((ROOT / "course").rglob("*.py")), ("helpers.cli",)),
        (OUTSIDE_CHECKS, ("helpers.course.checks.",)),
        (list((ROOT / "decoding").rglob("*.py")), ("helpers.text", "transformers", "tokenizers")),
        (list((ROOT / "text").rglob("*.py")), ("helpers.decoding", "helpers.backends", "torch")),
        ([ROOT / "decoding" / "scheduler.py", ROOT / "backends" / "fast" / "blocks.py"], ("torch",)),
    ],
    ids=["library", "course", "checks", "decoding", "text", "bookkeeping"],
)
def test_no_import_runs_the_wrong_way(files, forbidden):
    assert files
    assert [(path.name, name) for path in files for name in imports(path) if name.startswith(forbidden)] == []


def test_heavy_packages_wait_until_they_are_asked_for():
    program = (
        "import sys, helpers.cli; assert 'torch' not in sys.modules; import helpers; helpers.load; "
        "assert not {'peft', 'nbgrader', 'jaxtyping'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
