"""The notebook's names that a cell defines and uses, read from the cell's bytecode."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Self

LOADS, STORES = ("LOAD_NAME", "LOAD_GLOBAL"), ("STORE_NAME", "STORE_GLOBAL")
COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass
class Names:
    defined: set[str] = field(default_factory=set)
    inputs: set[str] = field(default_factory=set)  # Used as the cell runs, before the cell has defined them.
    in_functions: set[str] = field(default_factory=set)  # Looked up whenever one of the cell's functions is called.

    @classmethod
    def of(cls, source: str) -> Self:
        names = cls()
        try:
            code = compile(source, "cell", "exec")
        except SyntaxError:  # Such as a cell with a `%pip` line.
            return names
        names._follow(code)
        return names

    @property
    def needed(self) -> set[str]:
        """What other cells, or Python itself, must have defined."""
        return self.inputs | (self.in_functions - self.defined)

    def _follow(self, code: CodeType) -> None:
        for step in dis.get_instructions(code):
            if step.opname in STORES:
                self.defined.add(step.argval)
            elif step.opname in LOADS and step.argval not in self.defined:
                self.inputs.add(step.argval)
            elif isinstance(step.argval, CodeType) and step.argval.co_name in COMPREHENSIONS:
                self._follow(step.argval)
            elif isinstance(step.argval, CodeType):
                self.in_functions.update(_looked_up(step.argval))


def _looked_up(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in LOADS:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _looked_up(step.argval)
