"""Which of a notebook's statements a function needs, and taking the function out without the experiments around it."""

import ast
import io
import symtable
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

from helpers.course.grading.statements import parse_cell


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    binds: set[str]
    reads: set[str]
    """The notebook's names that it uses, in the bodies of its functions too."""

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def imports_everything(self) -> bool:
        """`from module import *` may bind any name."""
        return isinstance(self.node, ast.ImportFrom) and self.node.names[0].name == "*"


def statements_of(cell: str) -> list[Statement]:
    """A cell's top-level statements, without any that Python would refuse to compile."""
    found = []
    for node in parse_cell(cell):
        with suppress(SyntaxError, RecursionError, ValueError, MemoryError):
            scope = symtable.symtable(ast.unparse(node), "cell", "exec")
            binds = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_local()}
            found.append(Statement(node, binds, set(_globals_in(scope))))
    return found


def needed(names: Iterable[str], statements: Sequence[Statement], given: Collection[str] = ()) -> list[Statement]:
    """The statements that `names` depend on, in order. The names in `given` come from elsewhere."""
    # `torch.save(...)` is an experiment, and `TABLE.update(...)` is not.
    modules = {name for statement in statements if statement.is_import for name in statement.binds}
    writes = {statement: statement.binds | (_changes(statement.node) - modules) for statement in statements}
    wanted, count = set(names), 0
    while count < len(wanted):
        count = len(wanted)
        wanted.update(*(statement.reads.difference(given) for statement in statements if writes[statement] & wanted))
    return [statement for statement in statements if statement.imports_everything or writes[statement] & wanted]


def define(names: Iterable[str], cells: Iterable[str], filename: str) -> dict[str, Any]:
    """Run the statements that `names` depend on. Any that fails is passed over."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for statement in needed(names, [statement for cell in cells for statement in statements_of(cell)]):
        with suppress(Exception), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            exec(compile(ast.Module([statement.node], []), filename, "exec"), namespace)
    return namespace


def _changes(statement: ast.stmt) -> set[str]:
    """The name whose object a statement may change in place, as in `x[0] = 1` or `x.append(1)`."""
    match statement:
        case (
            ast.Assign(targets=[node])
            | ast.AugAssign(target=node)
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=node)))
        ):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            return {node.id} if isinstance(node, ast.Name) else set()
    return set()


def _globals_in(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _globals_in(inner)
