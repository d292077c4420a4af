"""Finding answers that are the published reference, for the class report. No mark depends on this.

Everything is read as text and parsed, because the grading process must not import torch.
"""

import ast
import builtins
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from nbgrader.utils import is_solution

from helpers.course.grading.lesson import Lesson, grade_id
from helpers.course.grading.reading import read_cells
from helpers.course.grading.scoring import Mark
from helpers.course.grading.statements import parse_cell
from helpers.course.lessons import CHECKOUT, notebook_path
from helpers.course.repairs import is_repair
from helpers.errors import UsageError

MIN_NODES = 40
"""How many syntax nodes a reference must add to the released stub. A shorter one is easy to match by chance.

It is about five lines, and twice the longest match between a reference and the answers in tests/course/answers.
"""

Definition = ast.FunctionDef | ast.ClassDef
Scope = Mapping[str, "Definition | str"]
"""A module's or a cell's top-level names. Each is a definition, or stands for another name, such as "a.module.name"."""

_IGNORED_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "type_params", "ctx", "kind", "simple"}


@dataclass(frozen=True)
class _Outline:
    """A definition's body, without its names, comments, docstrings, annotations and formatting."""

    tokens: tuple[str, ...]
    nodes: int
    attributes: frozenset[str]
    """Words, such as "cumsum", that the text of any copy must hold."""


def copied(lesson: Lesson, marks: Sequence[Mark]) -> list[str]:
    """The exercises whose answer is a published one, where that is long enough for a match to mean something."""
    with warnings.catch_warnings(action="ignore"):  # The parser warns about a bad escape in a learner's string.
        published = _published(lesson)
        return [mark.exercise for mark in marks if _is_copy(mark, published.get(mark.exercise, set()))]


def _is_copy(mark: Mark, published: set[_Outline]) -> bool:
    # Parsing is the slow part, and most answers lack one of the words.
    if not any(all(word in mark.answer for word in outline.attributes) for outline in published):
        return False
    return not published.isdisjoint(_outlines(mark.exercise, _scope(parse_cell(mark.answer))))


@cache
def _published(lesson: Lesson) -> dict[str, set[_Outline]]:
    """For each exercise, the outlines of its reference and its solution, if they are long enough."""
    stubs = {grade_id(cell): cell.source for cell in lesson.notebook.cells if is_solution(cell)}
    solutions = {}
    with suppress(OSError, UsageError):  # A wheel has no solutions.
        cells = read_cells(notebook_path(lesson.name, CHECKOUT / "solutions").read_bytes())
        solutions = {cell.grade_id: cell.source for cell in cells}
    references = _module_scope(f"{lesson.checks}.reference") or _module_scope(lesson.checks)  # A folder, or one file.
    published = {}
    for name in lesson.points:
        if is_repair(stubs.get(name, "")):  # Everybody starts from the same code, so honest answers are alike.
            continue
        given = sum(outline.nodes for outline in _outlines(name, _scope(parse_cell(stubs.get(name, "")))))
        outlines = _outlines(name, references, skipping=lesson.points.keys() - {name})
        outlines += _outlines(name, _scope(parse_cell(solutions.get(name, ""))))
        published[name] = {outline for outline in outlines if outline.nodes - given >= MIN_NODES}
    return published


def _outlines(name: str, scope: Scope, skipping: set[str] | None = None) -> list[_Outline]:
    """The outline of a definition and, if it only hands its work on, of the functions that do the work."""
    outlines, seen, pending = [], set(), [(name, scope)]
    while pending:
        definition, home = _resolve(*pending.pop())
        if definition is None or definition in seen or definition.name in (skipping or ()):
            continue
        seen.add(definition)
        outlines.append(_outline(definition))
        pending += [(delegate, home) for delegate in _delegates(definition)]
    return outlines


def _delegates(definition: Definition) -> list[str]:
    """If the whole body is `return f(...)` or `return f(g(...))`, the names of those functions."""
    match [statement for statement in definition.body if not _is_remark(statement)]:
        case [ast.Return(value=ast.Call() as call)]:
            return [_dotted(node.func) for node in (call, *call.args) if isinstance(node, ast.Call)]
    return []


def _is_remark(node: object) -> bool:
    """Whether a statement is a docstring or a bare annotation, which does nothing."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
            return True
    return False


def _resolve(name: str, scope: Scope) -> tuple[Definition | None, Scope]:
    """Follow a name through aliases and imports from `helpers`. Return its definition, and the scope that has it."""
    for _ in range(10):  # Aliases may form a circle.
        first, dot, rest = name.partition(".")
        found = scope.get(first)
        if not isinstance(found, str):
            return (None if dot else found), scope
        name = found + dot + rest
        if name.startswith("helpers."):
            module, _, name = name.rpartition(".")
            scope = _module_scope(module)
    return None, scope


@cache
def _module_scope(module: str) -> Scope:
    stem = CHECKOUT.joinpath(*module.split("."))
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        with suppress(OSError, ValueError, SyntaxError):
            return _scope(ast.parse(path.read_bytes()).body, follow_imports=True)
    return {}


def _scope(statements: Sequence[ast.stmt], follow_imports: bool = False) -> Scope:
    """A cell's imports are not followed: an answer that imports the reference holds no copy, and earns nothing."""
    scope: dict[str, Definition | str] = {}
    for statement in statements:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                scope[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name(id=other)):
                scope[name] = scope.get(other, "")
            case ast.ImportFrom(module=str(module), names=names) if follow_imports:
                scope |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in names}
    return scope


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return f"{module}.{name}"
    return ""


def _outline(definition: Definition) -> _Outline:
    """Each name that the author chose becomes a number, in the order in which the names first appear."""
    nodes = list(_walk(definition.body))
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own_attributes = stored if isinstance(definition, ast.ClassDef) else set()
    own_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own_names |= {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
    numbers: dict[str, int] = {}
    tokens, attributes = [], set()
    for node in nodes:
        match node:
            case ast.Name(id=name) if name not in own_names and hasattr(builtins, name):
                token = name
            case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name):
                token = f"name {numbers.setdefault(name, len(numbers))}"
            case ast.Attribute(attr=name) if name in own_attributes:
                token = f"attribute {numbers.setdefault('.' + name, len(numbers))}"
            case ast.Attribute(attr=name):
                token = f".{name}"
                attributes.add(name)
            case ast.keyword(arg=name):
                token = f"{name}="
            case ast.Constant(value=value):
                token = hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long int.
            case ast.AnnAssign():
                token = "Assign"
            case str():
                token = node
            case _:
                token = type(node).__name__
        tokens.append(token)
    return _Outline(tuple(tokens), sum(isinstance(node, ast.AST) for node in nodes), frozenset(attributes))


def _walk(body: list[ast.stmt]) -> Iterator[ast.AST | str]:
    """Yield each node, then its children, then "end". It keeps its own stack, since a cell may nest to any depth."""
    pending: list[ast.AST | str] = [*reversed(body)]
    while pending:
        if _is_remark(node := pending.pop()):
            continue
        yield node
        if isinstance(node, ast.AST):
            fields = [value for field, value in ast.iter_fields(node) if field not in _IGNORED_FIELDS]
            children = [child for value in fields for child in (value if isinstance(value, list) else [value])]
            pending += ["end", *(child for child in reversed(children) if isinstance(child, ast.AST))]
