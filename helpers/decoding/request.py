"""One prompt on its way through the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from torch import Tensor

from helpers.axes import Bool
from helpers.decoding.logprobs import Sample
from helpers.decoding.settings import Sampling

FinishReason = Literal["stop", "length", "abort", "error"]

_sequence_numbers = count()


@dataclass(eq=False)
class Request:
    # What the caller asks for.
    prompt: list[int]
    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    num_logprobs: int | None = None
    """If set, each token comes with its logprob, and with the logprobs of this many best tokens."""
    num_prompt_logprobs: int | None = None
    """The same for the tokens of the prompt."""
    token_mask: Callable[[Sequence[int]], Bool[Tensor, " vocab"]] | None = None
    """If set, it takes the reply so far, and returns which tokens may come next."""
    sequence: int = field(default_factory=_sequence_numbers.__next__)
    """The request's number in the cache."""
    keeps_sequence: bool = False
    """Whether the sequence stays in the cache after the request ends, as a chat's does for its next turn."""
    runs_alone: bool = False
    """Whether the request needs its steps to itself, as one that checks drafts does."""

    # How far the request has got.
    tokens: list[int] = field(init=False)
    """The prompt, and then the tokens generated so far, without the end token."""
    num_cached: int = field(default=0, init=False)
    """How many of `tokens` the cache holds."""
    num_reused: int = field(default=0, init=False)
    """How many tokens of the prompt an earlier request had already computed."""
    prompt_logprobs: list[Sample] = field(default_factory=list, init=False)
    """The tokens of the prompt that have been scored so far. The first token has no logprob, and is left out."""
    finish_reason: FinishReason | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def reply(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def num_uncached(self) -> int:
        """The tokens to feed before the next one can be chosen: many during prefill, and 1 during decoding."""
        return len(self.tokens) - self.num_cached

    @property
    def is_scoring(self) -> bool:
        """Whether some token of the prompt still needs its logprob."""
        return self.num_prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.prompt) - 1

    @property
    def tokens_to_next_logits(self) -> list[int]:
        """`tokens`, up to the first one whose logits are needed. A cached prefix can't replace that token's pass."""
        return self.tokens[: len(self.prompt_logprobs) + 1] if self.is_scoring else self.tokens

    def append(self, token: int) -> None:
        if token in self.stop_ids:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if self.num_generated == self.max_new_tokens:
            self.finish_reason = "length"
