"""Exercises that hand the learner broken code to mend, in place of a blank.

In `solutions/`, the broken code stands as comments at the end of the solution, under the line `### BROKEN`.
"""

import ast
import copy
import re

BROKEN = re.compile(r"^ *### BROKEN\n(?P<comments>(?: *#.*\n)+?)(?= *### END SOLUTION)", re.MULTILINE)
NBGRADERS_STUB = re.compile(r"^(?P<indent> *)# YOUR CODE HERE\n *raise NotImplementedError\(\)", re.MULTILINE)
NOTE = "# This code is broken. Run the check, find out why, and mend the code."


def broken_code(solution: str) -> str | None:
    """The broken code in a solution's cell, indented as the solution is."""
    found = BROKEN.search(solution)
    if found is None:
        return None
    lines = [re.sub("# ?", "", line, count=1).rstrip() for line in found["comments"].splitlines()]
    return "\n".join(lines)


def with_broken_code(blank: str, solution: str) -> str:
    """Put the solution's broken code, if it has any, in place of the stub that nbgrader left in `blank`."""
    code = broken_code(solution)
    if code is None:
        return blank
    return NBGRADERS_STUB.sub(lambda stub: f"{stub['indent']}{NOTE}\n{code}", blank)


def is_repair(blank: str) -> bool:
    """Whether an answer cell, as the learner gets it, holds broken code."""
    return NOTE in blank


def is_unmended(answer: ast.FunctionDef | ast.ClassDef, blank: str) -> bool:
    """Whether an answer is still the code in `blank`. Comments and calls to `print` only investigate the fault."""
    given = [node for node in ast.parse(blank).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return _without_prints(answer) in map(_without_prints, given)


def _without_prints(definition: ast.AST) -> str:
    return ast.dump(_DropPrints().visit(copy.deepcopy(definition)))


class _DropPrints(ast.NodeTransformer):
    def visit_Expr(self, statement: ast.Expr) -> ast.Expr | None:
        is_print = isinstance(statement.value, ast.Call) and ast.unparse(statement.value.func) == "print"
        return None if is_print else statement
