"""Proves the checks by breaking every solution in small ways: `python -m tests.mutation [LESSON...]`.

A mutant that the checks accept is either a gap in them, or equivalent to the solution. The equivalent ones are
listed, each with its reason, in tests/course/equivalent_mutants.toml. The command fails on any other survivor.
"""

import ast
import copy
import signal
import sys
import tomllib
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nbformat

from helpers.course.checking.attempt import attempt
from helpers.course.checking.checker import PUBLIC_SEED, exercises_of
from helpers.course.checking.judge import rebound
from helpers.course.lessons import lesson_named, lesson_names, notebook_path, solutions_folder

EQUIVALENT = tomllib.loads((Path(__file__).parent / "course" / "equivalent_mutants.toml").read_text(encoding="utf-8"))
PATIENCE = 4  # CPU seconds for one case, after which a mutant counts as looping for ever.

SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod},
    **{ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult, ast.LShift: ast.RShift, ast.RShift: ast.LShift},
    **{ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
    **{ast.In: ast.NotIn, ast.NotIn: ast.In, ast.Is: ast.IsNot, ast.IsNot: ast.Is},
}
OPPOSITES = {"min": "max", "any": "all", "argmin": "argmax", "amin": "amax", "cos": "sin"}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}


def changes(node):
    """Yield what could stand in place of one node."""

    def but(**fields):
        changed = copy.copy(node)
        vars(changed).update(fields)
        return changed

    if isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp) and type(node.op) in SWAPS:
        yield but(op=SWAPS[type(node.op)]())
    if isinstance(node, ast.Compare):
        for index, op in enumerate(node.ops):
            yield but(ops=[*node.ops[:index], SWAPS[type(op)](), *node.ops[index + 1 :]])
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    if isinstance(node, ast.keyword) and node.arg == "dim" and ast.unparse(node.value) != "0":
        yield but(value=ast.Constant(0))
    if isinstance(node, ast.Call):
        for keyword in node.keywords:
            yield but(keywords=[other for other in node.keywords if other is not keyword])
    if isinstance(node, ast.Name) and node.id in OPPOSITES and isinstance(node.ctx, ast.Load):
        yield but(id=OPPOSITES[node.id])
    if isinstance(node, ast.Attribute) and node.attr in OPPOSITES:
        yield but(attr=OPPOSITES[node.attr])
    if isinstance(node, ast.Assign | ast.AugAssign | ast.If | ast.Raise | ast.Break | ast.Continue) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ):
        yield ast.Pass()


def solution_nodes(tree, source):
    """The nodes between the solution's marks, each with the innermost statement that holds it."""
    inside, marked = set(), False
    for number, line in enumerate(source.splitlines(), 1):
        marked = "BEGIN SOLUTION" in line or (marked and "END SOLUTION" not in line)
        inside.update([number] * marked)

    def walk(node, statement):
        statement = node if isinstance(node, ast.stmt) else statement
        if getattr(node, "lineno", None) in inside:
            yield node, statement
        for child in ast.iter_child_nodes(node):
            yield from walk(child, statement)

    return list(walk(tree, None))


def replaced(root, old, new):
    return copy.deepcopy(root, {id(old): new})


def first_line(statement):
    return ast.unparse(statement).partition("\n")[0]


def mutate(source):
    """Yield a description and the source of each mutant."""
    tree = ast.parse(source)
    nodes = solution_nodes(tree, source)
    for node, statement in nodes:
        for new in changes(node):
            dropped = isinstance(new, ast.Pass)
            label = f"drop {first_line(node)}" if dropped else first_line(replaced(statement, node, new))
            yield label, ast.unparse(replaced(tree, node, new))
    solution = {id(node) for node, _ in nodes}
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and id(function) not in solution and id(function.body[-1]) in solution:
            for argument in function.args.args:
                if argument.annotation and ast.unparse(argument.annotation) in ("int", "float", "bool"):
                    ignoring = copy.copy(function)
                    ignoring.body = [*ast.parse(f"{argument.arg} = 1").body, *function.body]
                    yield f"ignore {argument.arg}", ast.unparse(replaced(tree, function, ignoring))


@dataclass(frozen=True)
class Mutant:
    lesson: str
    exercise: str
    label: str
    source: str

    @property
    def reason_equivalent(self):
        return EQUIVALENT.get(self.exercise, {}).get(self.label)


def code_cells(lesson):
    cells = nbformat.read(notebook_path(lesson, solutions_folder()), as_version=4).cells
    return [
        (cell.metadata.get("nbgrader", {}), cell.source)
        for cell in cells
        if cell.cell_type == "code" and "skip-execution" not in cell.metadata.get("tags", [])
    ]


def solutions_of(lesson):
    answers = [(role["grade_id"], source) for role, source in code_cells(lesson) if role.get("solution")]
    return [Mutant(lesson, name, "unchanged", source) for name, source in answers]


def mutants_of(lesson):
    return [
        Mutant(lesson, whole.exercise, *mutant) for whole in solutions_of(lesson) for mutant in mutate(whole.source)
    ]


@cache
def solved_namespace(lesson):
    namespace = {}  # With no __name__, or torch.compile would look its globals up in that module.
    for role, source in code_cells(lesson):
        if not role.get("grade"):
            with redirect_stdout(None):
                exec(source, namespace)
    return namespace


@cache
def expectations(lesson, name):
    exercise = exercises_of(lesson)[name]
    cases = exercise.cases() + exercise.cases(PUBLIC_SEED)
    return [(case, attempt(exercise, exercise.reference, case)) for case in cases]


class Endless(BaseException):
    pass


def give_up(*_):
    raise Endless


def survives(mutant):
    """Compare as a check does, stopping at the first case that fails."""
    exercises, namespace = exercises_of(mutant.lesson), dict(solved_namespace(mutant.lesson))
    exercise, expected = exercises[mutant.exercise], expectations(mutant.lesson, mutant.exercise)
    exec(mutant.source, namespace)
    signal.signal(signal.SIGPROF, give_up)
    try:
        with rebound(namespace, exercise.stand_ins(exercises)):
            for case, right in expected:
                signal.setitimer(signal.ITIMER_PROF, PATIENCE)
                if not right.matches(attempt(exercise, namespace[mutant.exercise], case), exercise.tolerance):
                    return False
    except Endless:
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return True


def main(lessons):
    total = survived = unexplained = 0
    for lesson in [lesson_named(word) for word in lessons] or lesson_names():
        assert all(map(survives, solutions_of(lesson))), "a solution is rejected, so rejections prove nothing"
        mutants = mutants_of(lesson)
        survivors = [mutant for mutant in mutants if survives(mutant)]
        print(f"{lesson}: {len(mutants) - len(survivors)} of {len(mutants)} rejected", flush=True)
        for mutant in survivors:
            if not mutant.reason_equivalent:
                print(f"    {mutant.exercise}: {mutant.label}")
                unexplained += 1
        total, survived = total + len(mutants), survived + len(survivors)
    print(f"{total - survived} of {total} rejected ({1 - survived / total:.1%}); {unexplained} survivors unexplained")
    return bool(unexplained)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
