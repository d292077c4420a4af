"""What identifies each lesson's exercises, and an answered lesson with its marks."""

import ast
import json

from tests.released.answers import answered, lesson_names, nbgrader_of, read_cells
from tests.released.signatures import signature_in_source
from tests.released.support import decodelab, pack, write_json

ANSWERED = "01_generation_loop"


def record(release, scratch):
    write_json(release / "lessons.json", {lesson: exercises_of("notebooks", lesson) for lesson in lesson_names()})

    # Whole, with its prose and demos. One answer is wrong, and the last is not written.
    notebook = answered(ANSWERED, 7, {"/ temperature": "* temperature"})
    pack({f"{ANSWERED}.ipynb": notebook}, release / "answered.zip")
    (scratch / f"{ANSWERED}.ipynb").write_bytes(notebook)
    write_json(release / "answered.json", marks(scratch))


def exercises_of(folder, lesson):
    cells = {nbgrader_of(cell).get("grade_id"): cell for cell in read_cells(folder, lesson)}
    return {
        name: {
            "answer_cell": cell["id"],
            "test_cell": cells[f"{name}-check"]["id"],
            "points": nbgrader_of(cells[f"{name}-check"])["points"],
            "signatures": signatures_in("".join(cell["source"]), name),
        }
        for name, cell in cells.items()
        if nbgrader_of(cell).get("solution")
    }


def signatures_in(source, name):
    """Of the function `name`, or of each method if it is a class."""
    definition = next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    functions = definition.body if isinstance(definition, ast.ClassDef) else [definition]
    return [node.name + signature_in_source(node) for node in functions if isinstance(node, ast.FunctionDef)]


def marks(folder):
    rows = json.loads(decodelab("check", folder, "--json", cwd=folder, statuses=(0, 1)))
    return {f"{row['lesson']} {row['exercise']}": [row["points"], row["max_points"]] for row in rows}
