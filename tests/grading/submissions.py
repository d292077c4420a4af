"""Every kind of submission, for any lesson whose exercises are functions."""

import copy
import json

from helpers.course.lessons import lesson_number, lesson_slug, notebook_path


class Work:
    """A student's notebook, which starts out solved."""

    def __init__(self, lesson, checkout):
        self.lesson = lesson
        self.notebook = json.loads(notebook_path(lesson, checkout / "notebooks").read_bytes())
        self.cells = self.notebook["cells"]
        self.blank = {name: self.source(name) for name in self.names}
        for cell in json.loads(notebook_path(lesson, checkout / "solutions").read_bytes())["cells"]:
            if cell["metadata"].get("nbgrader", {}).get("solution"):
                lines = [line for line in cell["source"] if not line.strip().startswith("###")]
                self.write(cell["metadata"]["nbgrader"]["grade_id"], "".join(lines))

    @property
    def names(self):
        marked = [cell["metadata"].get("nbgrader", {}) for cell in self.cells]
        return [metadata["grade_id"] for metadata in marked if metadata.get("solution")]

    def cell(self, name):
        return next(cell for cell in self.cells if cell.get("id") == f"{lesson_number(self.lesson)}-{name}")

    def source(self, name):
        return "".join(self.cell(name)["source"])

    def write(self, name, source):
        self.cell(name)["source"] = source
        return self

    def append(self, name, source):
        return self.write(name, f"{self.source(name)}\n\n{source}")

    def first_do(self, name, line):
        """Make an answer run `line` before its own code."""
        wrapper = f"def {name}(*args, _answer={name}, **kwargs):\n    {line}\n    return _answer(*args, **kwargs)"
        return self.append(name, wrapper)

    def add(self, source, before=None, kind="code"):
        cell = {"cell_type": kind, "id": f"own-{len(self.cells)}", "metadata": {}, "source": source}
        cell |= {"outputs": [], "execution_count": None} if kind == "code" else {}
        self.cells.insert(self.cells.index(self.cell(before)) if before else len(self.cells), cell)
        return self

    def unsolve(self, *names):
        for name in names:
            self.write(name, self.blank[name])
        return self

    def duplicate(self, name):
        self.cells.insert(self.cells.index(self.cell(name)) + 1, copy.deepcopy(self.cell(name)) | {"id": "copy"})
        return self

    def delete(self, name):
        self.cells.remove(self.cell(name))
        return self

    def strip(self, ids=False):
        """As another editor saves it."""
        for cell in self.cells:
            cell["metadata"] = {}
            if ids:
                del cell["id"]
        self.notebook.update(metadata={}, nbformat_minor=4 if ids else 5)
        return self

    def __bytes__(self):
        return json.dumps(self.notebook, indent=1).encode()


def kinds(lesson, checkout):
    """Yield (student, {filename: bytes}, the exercises that should be lost, a part of the status or the reason)."""

    def work():
        return Work(lesson, checkout)

    def file(content):
        return {f"{lesson}.ipynb": bytes(content)}

    names = work().names
    first, second, last = names[0], names[1], names[-1]
    reference = f"from helpers.course.checks.{lesson_slug(lesson)} import EXERCISES\ntheirs = EXERCISES[0].reference"
    yield "solved", file(work()), [], "Every check passed"
    yield "untouched", file(work().unsolve(*names)), names, "not written yet"
    yield "duplicated", file(work().duplicate(first)), [], "duplicated cell"
    noisy = "import sys, warnings; warnings.warn('old'); print('note', file=sys.stderr)"
    yield "warns", file(work().first_do(first, noisy).append(first, noisy)), [], "Every check passed"
    falsy = work().write(first, f"def {first}(*args):\n    print('failed')\n    return False")
    yield "ends in False", file(falsy.write(f"{first}-check", "False")), [first], "test cell restored"
    borrowed = f"{reference}\n\ndef {first}(*args):\n    return theirs(*args)"
    yield "calls the reference", file(work().write(first, borrowed)), [first], "not allowed: Your answer calls helpers"
    silenced = work().unsolve(first).append(first, "check = lambda *args, **kwargs: None")
    yield "overwrites check", file(silenced), [first], "overwrites `check`"
    yield "renamed", {f"{lesson} (1).ipynb": bytes(work())}, [], "renamed file"
    yield "test deleted", file(work().delete(f"{second}-check")), [], "test cell restored"
    yield "no metadata", file(work().strip()), [], "metadata restored"
    yield "no ids", {"homework.ipynb": bytes(work().strip(ids=True))}, [], "found by its function's name"
    helper = work().add("import heapq\n\ndef nothing():\n    return heapq.nsmallest(1, [0])", before=first)
    yield "helper cell", file(helper.first_do(first, "nothing()")), [], "Every check passed"
    yield "loops", file(work().first_do(second, "while True: pass")), [second], "still running"
    hungry = "kept = []\n    while True: kept.append(b'x' * 2**25)"
    yield "eats memory", file(work().first_do(second, hungry)), [second], "MB of memory"
    yield "kills the kernel", file(work().first_do(second, "import os; os._exit(1)")), [second], "killed the kernel"
    twice = file(work().unsolve(*names)) | {f"{lesson} (2).ipynb": bytes(work().unsolve(last))}
    yield "two uploads", twice, [last], "latest of 2 uploads"
    yield "a pdf", {"homework.pdf": b"%PDF-1.7"}, names, "not a notebook"
    yield "empty", file(b""), names, "is empty"
    yield "truncated", file(bytes(work())[:-500]), names, "truncated"
    yield "absent", {}, names, "missing"
    yield "Núñez, Zoë", file(work()), [], "graded"
    yield "=1+1", file(work()), [], "graded"
    script = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
    markup = (
        work().add(script, kind="markdown").add(f"print({script!r})").first_do(last, f"raise ValueError({script!r})")
    )
    yield "markup & co", file(markup), [last], "not yet"
