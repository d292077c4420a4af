"""Taking functions out of a notebook without running the experiments around them."""

import ast
import io
import symtable
import warnings
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager


def define(names: Iterable[str], cells: Iterable[str], filename: str) -> dict[str, Any]:
    """Run the imports, and the statements that `names` depend on. Any that fails is passed over."""
    statements = [statement for cell in cells for statement in _statements(cell)]
    imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    modules = set().union(*map(_binds, imports))  # `torch.save(...)` is an experiment, and `TABLE.update(...)` is not.
    writes = {statement: _binds(statement) | (_changes(statement) - modules) for statement in statements}
    wanted, count = set(names), 0
    while count < len(wanted):
        count = len(wanted)
        wanted.update(*(_reads(statement) for statement in statements if writes[statement] & wanted))

    namespace: dict[str, Any] = {"__name__": "__main__"}
    for statement in statements:
        if statement in imports or writes[statement] & wanted:
            with suppress(Exception), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                exec(compile(ast.Module([statement], []), filename, "exec"), namespace)
    return namespace


def _statements(cell: str) -> list[ast.stmt]:
    try:
        code = TransformerManager().transform_cell(cell)
        symtable.symtable(code, "cell", "exec")  # It refuses a little more than the parser does.
    except SyntaxError:
        return []
    return ast.parse(code).body


def _scope(statement: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(statement), "cell", "exec")


def _binds(statement: ast.stmt) -> set[str]:
    return {symbol.get_name() for symbol in _scope(statement).get_symbols() if symbol.is_local()}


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


def _reads(statement: ast.stmt) -> set[str]:
    """The notebook's names that a statement uses, in the bodies of its functions too."""

    def within(scope: symtable.SymbolTable) -> Iterator[str]:
        yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
        for inner in scope.get_children():
            yield from within(inner)

    return set(within(_scope(statement)))
