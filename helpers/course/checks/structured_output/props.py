"""What lesson 18's checks hand to an answer: small machines, a scripted model, and tools that record their calls."""

import random
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import require
from helpers.course.checks.structured_output.reference import Tools
from helpers.course.structured_output.machines import Machine

Moves = dict[int, dict[str, int]]
LETTERS = "ab "  # A space is a character like any other.


def any_machine(rng: random.Random) -> tuple[Moves, set[int]]:
    """It may have loops. Every state has a move or is accepting."""
    states = range(rng.randint(2, 4))
    moves = {state: {c: rng.choice(states) for c in sorted(rng.sample(LETTERS, rng.randint(1, 2)))} for state in states}
    return moves, set(rng.sample(states, rng.randint(1, 2)))


def chain_machine(rng: random.Random) -> tuple[Moves, set[int]]:
    """It has no loop, and most states have only one move. The states' numbers say nothing about their order."""
    last = rng.randint(3, 6)
    states = rng.sample(range(last + 1), last + 1)
    moves: Moves = {states[last]: {}}
    for place in range(last):
        characters = sorted(rng.sample(LETTERS, rng.choice([1, 1, 1, 2])))
        moves[states[place]] = {each: states[min(last, place + rng.choice([1, 1, 1, 2]))] for each in characters}
    return dict(sorted(moves.items())), {states[last], rng.choice(states[1:])}


def any_vocab(rng: random.Random, num_longer: int, num_controls: int) -> list[str]:
    """It has every single letter, so some token is allowed wherever the machine has a move."""
    longer = {"".join(rng.choices(LETTERS, k=rng.choice([2, 2, 3]))) for _ in range(num_longer)}
    vocab = [*LETTERS, *sorted(longer), *[""] * num_controls]
    rng.shuffle(vocab)
    return vocab


def on_machine(moves: Moves, accepting: set[int], call: Callable[[Machine], Any]) -> Any:
    """Call an answer with a machine of its own, which it must not change."""
    machine = Machine(deepcopy(moves), set(accepting))
    result = call(machine)
    is_unchanged = (machine.moves, machine.accepting) == (moves, accepting)
    require(is_unchanged, "Your function changes the machine. `pop` and `popitem` remove the move that they return.")
    return result


def longest_first(vocab: list[str], text: str) -> list[int]:
    """A tokenizer that always takes the longest token that fits."""
    ids = []
    while text:
        token = max((piece for piece in vocab if text.startswith(piece)), key=len, default="")
        require(token, f"`encode` got {text!r}, which no token starts.")
        ids.append(vocab.index(token))
        text = text.removeprefix(token)
    return ids


class ScriptedBackend:
    """Ranks the tokens in a given order at each step of the reply. Every logit is negative."""

    def __init__(self, prompt: list[int], rankings: list[list[int]]) -> None:
        self._prompt, self._rankings = list(prompt), rankings

    def new_cache(self) -> "ScriptedBackend":
        self._length = 0
        return self

    def crop(self, _row: int, length: int) -> int:
        self._length = min(self._length, length)
        return self._length

    def forward(self, _cache: object, fed: dict[int, list[int]], last: int) -> dict[int, Tensor]:
        self._length += len(fed[0])
        step = self._length - len(self._prompt)
        require(step >= 0, "The first pass must feed the whole prompt.")
        require(step <= 50, "Your function went on feeding the model, and was stopped. Does the loop end?")
        ranks = torch.tensor(self._rankings[step % len(self._rankings)]).argsort()
        return {0: (-1.0 - ranks).expand(last, -1)}


def recording_tools(ran: list[str]) -> Tools:
    """Three tools, which add their names to `ran` when they run."""

    def divide(a: int, b: int) -> int:
        ran.append("divide")
        if b == 0:
            raise ZeroDivisionError("b is 0")
        return a // b

    def stock(item: str) -> int:
        ran.append("stock")
        return {"lamps": 137, "kettles": 0}[item]

    def today() -> str:
        ran.append("today")
        return "Monday"

    tools: Tools = {"divide": divide, "stock": stock, "today": today}
    for name, tool in tools.items():
        tool.__qualname__ = name  # Python's own errors quote this name.
    return tools
