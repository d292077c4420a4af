"""Which turns of a long conversation the model gets to see."""

import json
from collections.abc import Sequence
from functools import lru_cache

from helpers.text.messages import Message, split_turns, standard_messages
from helpers.text.templates import PromptTooLong, Template


def first_kept_turn(lengths: Sequence[int], budget: int) -> int:
    """Replay a chat whose turns have these lengths in tokens, and return the first turn that is still in its window.

    Dropping a turn changes the start of the prompt, so the whole cache must be computed again. When a new turn doesn't
    fit, the earlier turns are therefore cut to half the budget, and many turns then fit before the next cut.
    """
    start = 0
    for new, length in enumerate(lengths):
        if sum(lengths[start:new]) + length > budget:
            while start < new and sum(lengths[start:new]) > min(budget // 2, budget - length):
                start += 1
    return start


class Window:
    """Fits conversations into `budget` tokens. The result depends on the messages alone, not on earlier calls."""

    def __init__(self, template: Template, budget: int) -> None:
        self._template, self._budget = template, budget
        self._cached_length = lru_cache(maxsize=8192)(self._length_of_json)  # So that a turn is measured once.

    def fit(self, messages: Sequence[Message], continued: bool = False) -> list[Message]:
        """Return the system message and the latest turns.

        A last reply doesn't count against the prompt's budget, unless it is to be `continued`.
        """
        system, turns = split_turns(messages)
        if len(turns) < 2:
            return list(messages)
        ends_with_reply = turns[-1][-1]["role"] == "assistant" and not continued
        question = turns[-1][:-1] if ends_with_reply else turns[-1]  # With any tool calls and their results.
        blank = [{"role": "user", "content": ""}]  # Templates expect a conversation to end with the user.
        overhead = self._length(system, blank)
        lengths = [self._length(system, turn, blank) - overhead for turn in turns[:-1]]
        lengths.append(self._length(system, question) - overhead)
        start = first_kept_turn(lengths, self._budget - overhead)
        # Under a few templates, turns take more tokens together than apart.
        while start < len(turns) - 1 and self._measure(_join(system, *turns[start:-1], question)) > self._budget:
            start += 1
        return _join(system, *turns[start:])

    def _length(self, *parts: Sequence[Message]) -> int:
        return self._cached_length(json.dumps(standard_messages(_join(*parts)), default=str))

    def _length_of_json(self, messages: str) -> int:
        return self._measure(json.loads(messages))

    def _measure(self, messages: Sequence[Message]) -> int:
        try:
            return len(self._template.encode(messages, self._budget))
        except PromptTooLong:
            return self._budget + 1  # Every length past the budget drops the same turns.


def _join(*parts: Sequence[Message]) -> list[Message]:
    return [message for part in parts for message in part]
