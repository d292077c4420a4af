"""A learner's notebook, answered from the solutions of the checkout that is being recorded."""

import json

from tests.released.support import checkout, read_json


def lesson_names():
    return sorted(path.stem for path in checkout().glob("notebooks/*/*.ipynb"))


def read_cells(folder, lesson):
    return read_json(checkout() / folder / lesson / f"{lesson}.ipynb")["cells"]


def nbgrader_of(cell):
    return cell["metadata"].get("nbgrader", {})


def is_demo(cell):
    return "skip-execution" in cell["metadata"].get("tags", [])


def answered(lesson, count, mistakes=None, trimmed=False):
    """Answer the first `count` exercises. `mistakes` maps right code to wrong. A trimmed one has no prose or demos."""
    notebook = read_json(checkout() / "notebooks" / lesson / f"{lesson}.ipynb")
    solved = [cell for cell in read_cells("solutions", lesson) if nbgrader_of(cell).get("solution")]
    for solution in solved[:count]:
        source = "".join(line for line in solution["source"] if not line.strip().startswith("###"))
        for right, wrong in (mistakes or {}).items():
            source = source.replace(right, wrong)
        next(cell for cell in notebook["cells"] if cell["id"] == solution["id"])["source"] = source
    if trimmed:
        notebook["cells"] = [cell for cell in notebook["cells"] if cell["cell_type"] == "code" and not is_demo(cell)]
    return json.dumps(notebook, indent=1).encode()
