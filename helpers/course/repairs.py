"""Exercises that hand the learner broken code to mend, in place of a blank.

In `solutions/`, the broken code stands as comments at the end of the solution:

    ### BEGIN SOLUTION
    return rows[rank::world_size]
    ### BROKEN
    # return rows[rank:world_size]
    ### END SOLUTION
"""

import re

BROKEN = re.compile(r"^ *### BROKEN\n(?P<comments>(?: *#.*\n)+?)(?= *### END SOLUTION)", re.MULTILINE)
NBGRADERS_STUB = re.compile(r"^(?P<indent> *)# YOUR CODE HERE\n *raise NotImplementedError\(\)", re.MULTILINE)
NOTE = "# This code has a fault. Run the check, find the cause, and mend the code."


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
