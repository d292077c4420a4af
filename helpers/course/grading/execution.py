"""Running a rebuilt notebook so that each exercise stands or falls alone."""

import time
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from nbformat import NotebookNode
from nbgrader.preprocessors import NbGraderPreprocessor
from nbgrader.utils import is_solution

from helpers.course.grading.lesson import exercise_of, grade_id, is_demo, is_test
from helpers.course.grading.process import PATIENCE, Limits, Process, Reply, Stopped, Trial
from helpers.course.grading.rebuilding import ADDED
from helpers.course.grading.statements import split_statements

MAX_PRINTED = 10_000  # Characters kept for a cell.
NO_DEMOS = "Grading runs the saved notebook afresh, without its demo cells, so their names and imports don't exist."


class Execute(NbGraderPreprocessor):
    """Takes the place of nbgrader's Execute. It leaves each test's reply in `resources["replies"]`."""

    def preprocess(self, notebook: NotebookNode, resources: dict) -> tuple[NotebookNode, dict]:
        lesson, limits, seed = resources["nbgrader"]["notebook"], resources["limits"], resources["seed"]
        cells = [cell for cell in notebook.cells if cell.cell_type == "code" and not is_demo(cell)]
        tests = [exercise_of(cell) for cell in cells if is_test(cell)]
        with closing(_Session(lesson, limits, len(tests))) as session:
            replies, mistakes = session.run_notebook(cells, tests), session.mistakes
        shown = {cell.id: session.replies.get(cell.id, []) for cell in cells}

        # All the text that a learner sees comes from the run above, which never had the private seed.
        passed = [name for name in tests if not replies[name].error]
        if seed and passed:
            with closing(_Session(lesson, limits, len(passed), seed)) as private:
                for name, reply in private.run_notebook(cells, passed).items():
                    if reply.error:
                        replies[name] = _failed_in_private(name, reply.mistake, mistakes.get(name, {}))

        for count, cell in enumerate(cells, start=1):
            cell.execution_count = count
            cell.outputs = _outputs([replies[exercise_of(cell)]] if is_test(cell) else shown[cell.id])
        return notebook, resources | {"replies": replies}


@dataclass
class _Session:
    """A process that survives being stopped: the next one is brought to the same state, without the culprit."""

    lesson: str
    limits: Limits
    test_count: int
    seed: str | None = None

    def __post_init__(self) -> None:
        self._process: Process | None = Process(self.lesson, self.limits.megabytes)
        self._history: list[str] = []
        self._deadline = time.monotonic() + PATIENCE * self.limits.seconds * (self.test_count + 2)
        self.mistakes = self._process.mistakes
        self.replies: dict[str, list[Reply]] = {}

    def run_notebook(self, cells: list[NotebookNode], tests: Collection[str]) -> dict[str, Reply]:
        """Run the cells in order. At the test cell of each exercise in `tests`, judge it. Return those replies."""
        results: dict[str, Reply] = {}
        answers = {grade_id(cell): cell.id for cell in cells if is_solution(cell)}
        second_chance = set()
        for cell in cells:
            if not is_test(cell):
                self.replies[cell.id] = self._run_cell(cell)
                second_chance |= {name for name, reply in results.items() if _may_mend(cell, reply)}
            elif (name := exercise_of(cell)) in tests:
                results[name] = _explained(name, self._judge(name), self.replies.get(answers.get(name, ""), []))
        for name in sorted(second_chance):  # Cells get run out of order: a helper may stand below its use.
            if not (reply := self._judge(name)).error:
                results[name] = reply
        return results

    def _judge(self, exercise: str) -> Reply:
        return self._run(Trial(exercise, self.seed), self.limits.seconds)

    def _run_cell(self, cell: NotebookNode) -> list[Reply]:
        """The learner's cells run a statement at a time, so that a line which needs a demo spoils no definition."""
        theirs = is_solution(cell) or cell.id.startswith(ADDED)
        replies = []
        for source in split_statements(cell.source) if theirs else [cell.source]:
            quick = theirs and not _is_import(source)
            replies.append(self._run(source, self.limits.seconds / 4 if quick else self.limits.seconds))
            if replies[-1].status != "stopped":
                self._history.append(source)
        return replies

    def _run(self, request: str | Trial, seconds: float) -> Reply:
        try:
            if time.monotonic() > self._deadline:
                raise Stopped("had used up the whole notebook's time before this point")
            if self._process is None:
                self._process = Process(self.lesson, self.limits.megabytes)
                for earlier in self._history:
                    self._process.run(earlier, self.limits.seconds)
            return self._process.run(request, seconds)
        except Stopped as why:
            self.close()
            return Reply(error="Stopped", message=f"Your code {why}.", status="stopped")

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None


def _is_import(statement: str) -> bool:
    return any(line.startswith(("import ", "from ")) for line in statement.splitlines())


def _may_mend(cell: NotebookNode, failure: Reply) -> bool:
    """Whether a cell that stands below a failed test could make it pass."""
    if not failure.error or failure.status in ("stopped", "not allowed"):
        return False
    if cell.id.startswith(ADDED):
        return any(sign in cell.source for sign in ("def ", "class ", "import ", "="))
    return "NameError" in failure.message


def _explained(name: str, reply: Reply, answer: list[Reply]) -> Reply:
    """Word the failures that the check itself never got to see."""
    if reply.error == "CheckFailed" and "NameError" in reply.message:
        return replace(reply, message=reply.message.replace("\n\n", f"\n\n{NO_DEMOS}\n\n", 1))
    if not reply.error or reply.error == "CheckFailed":
        return reply
    if reply.status == "stopped":
        status, detail = "stopped", reply.message
    else:
        cause = next((step for step in answer if step.error), reply) if reply.error == "NameError" else reply
        status = "does not run"
        detail = f"{'Its test' if cause is reply else 'Its cell'} raised {cause.error}: {cause.message}"
    return replace(reply, error="CheckFailed", status=status, message=f"{name}: {status}.\n\n{detail}", mistake="")


def _failed_in_private(name: str, mistake: str, known: Mapping[str, str]) -> Reply:
    """Nothing from the private run is passed on, except a mistake's name if it is one of ours."""
    message = f"{name}: not yet.\n\nIt is right on the public inputs, and wrong on others of the same kind."
    if mistake in known:
        message += f"\n\nMistake: {mistake}.\n{known[mistake]}"
    return Reply(error="CheckFailed", status="not yet", message=message, mistake=mistake if mistake in known else "")


def _outputs(replies: list[Reply]) -> list[NotebookNode]:
    """Everything printed goes to stdout, since nbgrader fails a test that writes to stderr."""
    printed = "".join(reply.printed for reply in replies)[:MAX_PRINTED]
    outputs = [NotebookNode(output_type="stream", name="stdout", text=printed)] if printed else []
    for reply in [reply for reply in replies if reply.error][:3]:
        text = reply.message if reply.error == "CheckFailed" else f"{reply.error}: {reply.message}"
        outputs.append(
            NotebookNode(output_type="error", ename=reply.error, evalue=reply.message, traceback=text.splitlines())
        )
    return outputs
