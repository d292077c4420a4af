"""State machines over characters, and how a regular expression becomes one."""

import re
from dataclasses import dataclass

from helpers.errors import UsageError

ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
"""The characters that a machine made from a pattern can read: the newline, and printable ASCII."""
MOST_STATES = 2_000

_SYMBOL = re.compile(r"\[\^?\]?(?:\\.|[^]\\])*\]|\\.|\{\d+(?:,\d+)?\}|.", re.DOTALL)
_UNSUPPORTED = re.compile(r"[$^{?*+]|\\[AZbBxuUN\d]|\{\d.*")


@dataclass(frozen=True)
class Machine:
    """Every text starts in state 0."""

    moves: dict[int, dict[str, int]]
    """For each state, the characters that may come next, and the state that each leads to."""
    accepting: set[int]
    """The states in which the text may end."""


@dataclass(frozen=True, eq=False)
class _Choice:
    options: list["_Rest"]


@dataclass(frozen=True, eq=False)
class _Loop:
    body: "_Part"


_Part = str | _Choice | _Loop
"""A string stands for any one of its characters."""
_Rest = tuple[_Part, ...]
"""The parts of a pattern that are still to be matched, in order."""


def machine_for(pattern: str) -> Machine:
    """Return a machine that accepts the texts, written in `ALPHABET`, that match the whole of `pattern`.

    A state stands for every rest of the pattern that the text so far can have left.
    """
    try:
        re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}.") from None
    states = [_opened({(_choice(_SYMBOL.findall(pattern)),)})]
    numbers = {states[0]: 0}
    moves: dict[int, dict[str, int]] = {}
    for number, rests in enumerate(states):  # The list grows as new states are found.
        moves[number] = {}
        for character in ALPHABET:
            after = _opened({rest[1:] for rest in rests if rest and character in str(rest[0])})
            if not after:
                continue
            if after not in numbers:
                numbers[after] = len(states)
                states.append(after)
            moves[number][character] = numbers[after]
        if len(states) > MOST_STATES:
            raise UsageError(f"This pattern needs over {MOST_STATES:,} states. Lower the counts in its braces.")
    return Machine(moves, {number for number, rests in enumerate(states) if () in rests})


def _opened(rests: set[_Rest]) -> frozenset[_Rest]:
    """Open each choice and loop that stands first, until every rest is empty or starts with characters."""
    waiting, seen = list(rests), set[_Rest]()
    while waiting:
        rest = waiting.pop()
        if rest not in seen:
            seen.add(rest)
            match rest:
                case (_Choice(options), *later):
                    waiting += [(*option, *later) for option in options]
                case (_Loop(body), *later):
                    waiting += [(body, *rest), tuple(later)]
    return frozenset(rest for rest in seen if not rest or isinstance(rest[0], str))


def _choice(symbols: list[str]) -> _Choice:
    """Take symbols off the front of the list, up to the end of their group."""
    options: list[_Rest] = [()]
    while symbols and (symbol := symbols.pop(0)) != ")":
        if symbol == "|":
            options.append(())
            continue
        part = _choice(symbols) if symbol == "(" else _characters(symbol)
        is_repeated = symbols and re.fullmatch(r"[?*+]|\{\d.*", symbols[0])
        options[-1] += _repeated(part, symbols.pop(0)) if is_repeated else (part,)
    return _Choice(options)


def _characters(symbol: str) -> str:
    if _UNSUPPORTED.fullmatch(symbol):
        raise UsageError(f"machine_for can't use {symbol} there. It knows characters, [], (), |, ?, *, + and {{1,5}}.")
    characters = "".join(re.findall(symbol, ALPHABET))
    if not characters:
        raise UsageError(f"machine_for reads only printable ASCII and the newline, so nothing matches {symbol!r}.")
    return characters


def _repeated(part: _Part, count: str) -> _Rest:
    if count in "*+":
        return (part,) * (count == "+") + (_Loop(part),)
    bounds = [0, 1] if count == "?" else [int(bound) for bound in count[1:-1].split(",")]
    optional: _Rest = ()
    for _ in range(bounds[-1] - bounds[0]):
        optional = (_Choice([(), (part, *optional)]),)
    return (part,) * bounds[0] + optional
