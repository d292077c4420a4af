"""What an answer needs and doesn't find, when its notebook runs afresh, alone and without its demo cells."""

import ast
import builtins
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import shorten

from helpers.course.definitions import Statement, needed, statements_of
from helpers.course.grading.process import Reply

MAX_LOOKUPS = 20  # Of names or modules, for one answer.
NO_DEMOS = "Grading runs the saved notebook afresh, without its demo cells, so their names and imports don't exist."
ONLY_IN_KERNEL = (
    "If the check cell passes, your kernel has that from a demo, or from code that you have since changed. "
    "Grading runs the saved notebook afresh, without its demo cells."
)
NO_FILES = "Grading runs the notebook alone, without the files beside it. Copy any code of your own into a cell."


@dataclass
class Step:
    """A piece of the notebook that has been run."""

    source: str
    reply: Reply

    @cached_property
    def statements(self) -> list[Statement]:
        return statements_of(self.source)


@dataclass
class Trail:
    """The pieces that have been run so far. `run` runs one more in the same process, to look something up."""

    run: Callable[[str], Reply]
    steps: list[Step] = field(default_factory=list)

    def undefined(self, exercise: str, given: Collection[str] = ()) -> list[str]:
        """The names that an answer needs, its own included, and that the process lacks."""
        needs = self._needs(exercise, given)
        names = {exercise}.union(*(statement.reads for statement in needs)).difference(given, dir(builtins))
        names -= {name for statement, reply in needs.items() if not reply.error for name in statement.binds}
        return [name for name in sorted(names)[:MAX_LOOKUPS] if self.run(f"{name}\nNone").error == "NameError"]

    def remark(self, exercise: str, given: Collection[str]) -> str:
        """Name the first thing that the answer lacks. The check supplies the names in `given`."""
        needs, undefined = self._needs(exercise, given), self.undefined(exercise, given)
        failed = {
            statement: reply
            for statement, reply in needs.items()
            if reply.error and (statement.binds.intersection(undefined) or (statement.imports_everything and undefined))
        }
        for statement, reply in failed.items():
            if statement.is_import:
                return _failed_import(statement.node, reply)
        for node in _inner_imports(needs)[:MAX_LOOKUPS]:
            if (reply := self.run(f"exec({ast.unparse(node)!r}, {{}})")).error == "ModuleNotFoundError":
                return _failed_import(node, reply)
        for statement, reply in failed.items():
            if exercise not in statement.binds:  # The exercise's own message gives that error.
                cure = {"NameError": NO_DEMOS, "FileNotFoundError": NO_FILES}.get(reply.error, "")
                return f"Your answer needs `{_brief(statement.node)}`, and that line failed: {_error(reply)}\n{cure}"
        names = ", ".join(f"`{name}`" for name in undefined if name != exercise)
        return names and f"Your answer uses {names}, which no cell that grading runs has defined.\n{ONLY_IN_KERNEL}"

    def _needs(self, exercise: str, given: Collection[str]) -> dict[Statement, Reply]:
        replies = {statement: step.reply for step in self.steps for statement in step.statements}
        return {statement: replies[statement] for statement in needed([exercise], list(replies), given)}


def _inner_imports(statements: Collection[Statement]) -> list[ast.stmt]:
    """The imports that are lines of a function's own body. One under `try` or `if` may be meant to fail."""
    nodes = (node for statement in statements for node in ast.walk(statement.node))
    lines = (line for node in nodes if isinstance(node, ast.FunctionDef) for line in node.body)
    return [line for line in lines if isinstance(line, ast.Import | ast.ImportFrom)]


def _failed_import(node: ast.stmt, reply: Reply) -> str:
    cure = NO_FILES if reply.error == "ModuleNotFoundError" else ""
    return f"Your answer needs `{_brief(node)}`, and that import failed: {_error(reply)}\n{cure}"


def _brief(node: ast.stmt) -> str:
    return shorten(ast.unparse(node).partition("\n")[0], 80)


def _error(reply: Reply) -> str:
    return f"{reply.error}: {shorten(reply.message, 200).rstrip('.')}."
