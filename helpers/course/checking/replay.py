"""Running a copy of an answer that notes the value of every expression in it."""

import ast
import copy
import traceback
from dataclasses import dataclass, field
from typing import Any

import torch

from helpers.course.checking.attempt import attempt
from helpers.course.checking.contract import copied
from helpers.course.checking.exercise import Case, Exercise
from helpers.course.checking.source import FILENAME, Source

NOTE = "__note__"


@dataclass
class Replay:
    values: dict[ast.AST, Any] = field(default_factory=dict)
    """The last value of each expression that ran, with the most recent last."""
    arguments: dict[ast.AST, Any] = field(default_factory=dict)
    """For each parameter, a copy of what was last passed to it."""
    error: BaseException | None = None
    stopped_at: ast.AST | None = None
    """The learner's innermost expression or statement on the way to the error."""
    variables: dict[str, Any] = field(default_factory=dict)
    """Their local variables at that point."""


def replay(exercise: Exercise, source: Source, case: Case) -> Replay:
    result = Replay()

    def note(index: int, value: Any) -> Any:
        node = source.nodes[index]
        if isinstance(node, ast.arg):
            with torch._C.DisableTorchFunction():  # A check that counts the answer's reads must not count this copy.
                result.arguments[node] = copied(value)
        else:
            result.values.pop(node, None)
            result.values[node] = value
        return value

    source.namespace[NOTE] = note
    noting = source.build(_noting_copies(source))
    result.error = attempt(exercise, noting, case, source.namespace, is_experiment=True).error
    for frame, line in traceback.walk_tb(result.error.__traceback__ if result.error else None):
        if frame.f_code.co_filename == FILENAME:
            result.stopped_at = source.nodes[line - 1]
            result.variables = result.variables | frame.f_locals
    return result


def _noting_copies(source: Source) -> list[Any]:
    """Copy the definitions. In the copy, a node's line number is its place in `source.nodes`, counted from 1."""
    copies: dict[int, Any] = {}
    definitions = copy.deepcopy(source.definitions, copies)
    indices = {copies[id(node)]: index for index, node in enumerate(source.nodes)}
    return [ast.fix_missing_locations(_Noting(indices).visit(definition)) for definition in definitions]


class _Noting(ast.NodeTransformer):
    def __init__(self, indices: dict[ast.AST, int]) -> None:
        self._indices = indices
        self._enclosing: list[ast.AST] = []

    def visit(self, node: ast.AST) -> ast.AST:
        if node not in self._indices:
            return node
        parent = self._enclosing[-1] if self._enclosing else node
        self._enclosing.append(node)
        self.generic_visit(node)
        self._enclosing.pop()
        self._number(node, like=node)
        if isinstance(node, ast.FunctionDef):
            parameters = [*node.args.posonlyargs, *node.args.args]
            node.body[:0] = [ast.Expr(self._noted(arg, ast.Name(arg.arg, ast.Load()))) for arg in parameters]
        if isinstance(node, ast.expr) and _has_a_value(node, parent):
            # If the value is made and then can't be used, as in `if tensor:`, the fault is the parent's.
            return self._number(self._noted(node, node), like=parent)
        return node

    def _noted(self, node: ast.AST, value: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(NOTE, ast.Load()), [ast.Constant(self._indices[node]), value], [])

    def _number(self, node: Any, like: ast.AST) -> Any:
        node.lineno = node.end_lineno = self._indices[like] + 1
        node.col_offset = node.end_col_offset = 0
        return node


def _has_a_value(node: ast.expr, parent: ast.AST) -> bool:
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    return is_read and not isinstance(node, ast.Starred) and not isinstance(parent, ast.JoinedStr)
