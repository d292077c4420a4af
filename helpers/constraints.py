"""A grammar as the sampler sees it: given the reply so far, a mask of the tokens that may come next."""

from collections.abc import Sequence
from time import thread_time
from typing import Any

import torch
from llguidance import LLMatcher
from torch import Tensor

from helpers.axes import Bool
from helpers.errors import UsageError
from helpers.text.grammar import Grammar
from helpers.text.joining import shared_length
from helpers.text.replies import Preamble
from helpers.text.tool_choice import HeldCalls

MAX_BLANK_TOKENS = 3
"""JSON allows any amount of whitespace, so a model that wants to break a schema could write spaces up to its limit.
Allowing no whitespace at all makes a small model's answers worse, because models learn JSON with indents."""
SPARE_SECONDS, SECONDS_PER_MASK = 2.0, 0.02
"""The CPU time that a reply's masks may take. The whole batch waits for each mask, and within llguidance's own limits,
a schema with hundreds of overlapping alternatives can take 0.2 seconds for one."""


class Constraint:
    """A `schema`, a `regex`, `choices` or the tools' calls, compiled once for all the replies of a call."""

    def __init__(
        self,
        name: str,
        value: Any,
        tokenizer: Any,
        vocab_size: int,
        end_ids: frozenset[int],
        calls: HeldCalls | None = None,
    ) -> None:
        self._grammar = Grammar(name, value, tokenizer, vocab_size, end_ids, calls)
        self._grammar.compiled(Preamble())  # A fault is found even before there is a prompt.
        self._end_ids = end_ids

    def new_mask(self, preamble: Preamble) -> "GrammarMask":
        return GrammarMask(self._grammar, preamble, self._end_ids)


class GrammarMask:
    """Follows one reply. Its matcher moves back as well as forward, so a draft can be tried and then dropped."""

    def __init__(self, grammar: Grammar, preamble: Preamble, end_ids: frozenset[int]) -> None:
        self._grammar, self._end_ids = grammar, end_ids
        self._compiled = grammar.compiled(preamble)  # Now, because compiling in a step would hold up other requests.
        self._matcher: LLMatcher | None = None  # Made for the first token, so that a waiting request holds no matcher.
        self._consumed: list[int] = []
        self._seconds_left = SPARE_SECONDS

    def allowed(self, reply: Sequence[int]) -> Bool[Tensor, " vocab"]:
        """Mark the tokens that can follow `reply`. An end token is among them only if the reply is complete.

        A draft may break the grammar, or run past an end token. The result is then the mask for the last valid
        position. No token is chosen with that mask, because the draft is cut at that position.
        """
        started = thread_time()
        matcher, self._matcher = self._matcher, None  # After Ctrl-C in this call, the next call starts afresh.
        if matcher is None:
            matcher, self._consumed = self._compiled.deep_copy(), []
        self._move(matcher, list(reply))
        self._matcher = matcher
        bias = matcher.compute_logit_bias()  # A byte for each token, which is 0 if the token is ruled out.
        if matcher.is_error():
            raise self._grammar.refusal(matcher)
        self._spend(thread_time() - started)
        mask = torch.frombuffer(bytearray(bias), dtype=torch.uint8).bool()
        if matcher.is_accepting():  # llguidance knows of one end token, and a model may have several.
            mask[[token for token in self._end_ids if token < len(mask)]] = True
            return mask
        return mask if self._grammar.name in ("regex", "choices") else self._without_more_blanks(mask, reply)

    def _spend(self, seconds: float) -> None:
        self._seconds_left += SECONDS_PER_MASK - seconds
        if self._seconds_left < 0:
            raise UsageError(f"The {self._grammar.name} takes too long to check at each token; use fewer alternatives.")

    def _without_more_blanks(self, mask: Bool[Tensor, " vocab"], reply: Sequence[int]) -> Bool[Tensor, " vocab"]:
        blank_ids = self._grammar.blank_ids
        if len(reply) < MAX_BLANK_TOKENS or not blank_ids.issuperset(reply[-MAX_BLANK_TOKENS:]):
            return mask
        others = mask.clone()
        others[list(blank_ids)] = False
        return others if others.any() else mask  # A constant in the schema may hold more spaces.

    def _move(self, matcher: LLMatcher, reply: list[int]) -> None:
        if reply[: len(self._consumed)] != self._consumed:
            num_shared = shared_length(self._consumed, reply)
            matcher.rollback(len(self._consumed) - num_shared)
            del self._consumed[num_shared:]
        for token in reply[len(self._consumed) :]:
            if token in self._end_ids or not matcher.try_consume_tokens([token]):
                break
            self._consumed.append(token)
