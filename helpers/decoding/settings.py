"""A request's sampling settings, checked once. `sampling.py` applies them to logits."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from helpers.errors import UsageError, require_count

MIN_TEMPERATURE = 1e-6  # Dividing by less can overflow, so a lower temperature counts as greedy.
MAX_PENALTY, MAX_BIAS = 2, 100  # The limits of OpenAI's API.


@dataclass(frozen=True)
class Sampling:
    """How to choose a token. What is left at None is not applied: there are no hidden defaults."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UsageError(f"temperature is {self.temperature!r}; pass 0 for greedy decoding, or more to sample.")
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UsageError(f"top_p is {self.top_p!r}; pass a probability above 0 and at most 1, such as 0.9.")
        if self.min_p is not None and not (isinstance(self.min_p, Real) and 0 <= self.min_p <= 1):
            raise UsageError(f"min_p is {self.min_p!r}; pass a fraction from 0 to 1, such as 0.05.")
        penalty = self.repetition_penalty
        if penalty is not None and not (isinstance(penalty, Real) and 0 < penalty < math.inf):
            raise UsageError(f"repetition_penalty is {penalty!r}; pass a number above 0, such as 1.1 (1 does nothing).")
        for name in ("frequency_penalty", "presence_penalty"):
            if getattr(self, name) is not None:
                _require_within(name, getattr(self, name), MAX_PENALTY)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _read_logit_bias(self.logit_bias))

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def counts_tokens(self) -> bool:
        """Whether the sampler has to count how often each token occurs in the reply."""
        return bool(self.frequency_penalty or self.presence_penalty)

    @property
    def mass_to_keep(self) -> float:
        """`top_p`, or infinity if it is not applied. 1 would not do, as a rounded sum can reach 1 too early."""
        return _clamp(self.top_p) if self.top_p and self.top_p < 1 and not self.greedy else math.inf

    def as_numbers(self, vocab_size: int) -> list[float]:
        """The three penalties, the temperature, k, p and the log of min_p. An unused setting gets a neutral value."""
        frequency, presence = float(self.frequency_penalty or 0), float(self.presence_penalty or 0)
        penalties = [_clamp(self.repetition_penalty or 1), frequency, presence]
        if self.greedy:
            return [*penalties, 1, 0, math.inf, -math.inf]
        top_k = min(int(self.top_k or 0), vocab_size)
        log_min_p = math.log(_clamp(self.min_p)) if self.min_p else -math.inf
        return [*penalties, _clamp(self.temperature), top_k, self.mass_to_keep, log_min_p]


def _clamp(value: float) -> float:
    """In fp32, a more extreme setting could round to 0 or to infinity, and turn the logits into NaN."""
    return float(min(max(value, 1e-20), 1e20))


def _require_within(name: str, value: Any, limit: int) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and -limit <= value <= limit):
        raise UsageError(f"{name} is {value!r:.60}; pass a number from -{limit} to {limit} (0 does nothing).")


def _read_logit_bias(logit_bias: Any) -> dict[int, float]:
    """JSON's keys are strings, so a token id may be written in digits."""
    if not isinstance(logit_bias, Mapping):
        raise UsageError(f"logit_bias is {logit_bias!r:.60}; pass {{token id: number}}, such as {{198: -100}}.")
    for token, bias in logit_bias.items():
        if not (isinstance(token, Integral | str) and re.fullmatch("[0-9]{1,20}", str(token))):
            raise UsageError(f"logit_bias has the key {token!r:.60}; pass token ids, which the tokenizer gives.")
        _require_within(f"logit_bias[{token}]", bias, MAX_BIAS)
    return dict(sorted((int(token), float(bias)) for token, bias in logit_bias.items()))
