"""Sampling settings, and what they do to logits. `sampler.py` then draws the tokens."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Bool, Float, Int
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

    def as_numbers(self, vocab_size: int) -> list[float]:
        """The penalty, temperature, k, p and log of min_p. One that is not applied gets a value that does nothing."""
        penalty = float(self.repetition_penalty or 1)
        if self.greedy:
            return [penalty, 1, 0, math.inf, -math.inf]
        top_k = min(int(self.top_k or 0), vocab_size)
        # A p of 1 would not do, because a rounded sum can reach 1 before the last token.
        top_p = float(self.top_p) if self.top_p and self.top_p < 1 else math.inf
        log_min_p = math.log(self.min_p) if self.min_p else -math.inf
        return [penalty, float(self.temperature), top_k, top_p, log_min_p]


def _require_within(name: str, value: Any, limit: int) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and abs(value) <= limit):
        raise UsageError(f"{name} is {value!r:.60}; pass a number from -{limit} to {limit} (0 does nothing).")


def _read_logit_bias(logit_bias: Any) -> dict[int, float]:
    """JSON's keys are strings, so a token id may be written in digits."""
    if not isinstance(logit_bias, Mapping):
        raise UsageError(f"logit_bias is {logit_bias!r:.60}; pass {{token id: number}}, such as {{198: -100}}.")
    for token, bias in logit_bias.items():
        if not (isinstance(token, Integral | str) and re.fullmatch("[0-9]{1,20}", str(token))):
            raise UsageError(f"logit_bias has the key {token!r:.60}; pass token ids, which the tokenizer gives.")
        _require_within(f"logit_bias[{token}]", bias, MAX_BIAS)
    return {int(token): float(bias) for token, bias in logit_bias.items()}


def process_logits(
    logits: Float[Tensor, "batch vocab"],
    samplings: Sequence[Sampling],
    seen: Bool[Tensor, "batch vocab"] | None = None,
    settings: Float[Tensor, "batch setting"] | None = None,
) -> Float[Tensor, "batch vocab"]:
    """Apply each row's own settings, in transformers' order. `seen` marks the tokens that the penalty applies to.

    `settings` holds each row's `as_numbers`, for a caller that keeps those on the device.
    """
    if settings is None:
        settings = torch.tensor([sampling.as_numbers(logits.shape[1]) for sampling in samplings], device=logits.device)
    penalty, temperature, top_k, top_p, log_min_p = settings.split(1, dim=1)
    sampled = [sampling for sampling in samplings if not sampling.greedy]

    if seen is not None:
        logits = penalize_repeats(logits, seen, penalty)
    if sampled:
        logits = logits / temperature
    if largest_k := max((int(sampling.top_k or 0) for sampling in sampled), default=0):
        logits = _top_k_by_row(logits, top_k.long(), largest_k)
    if any(sampling.top_p not in (None, 1) for sampling in sampled):
        logits = _top_p_by_row(logits, top_p, samplings)
    if any(sampling.min_p for sampling in sampled):
        logits = _min_p_by_row(logits, log_min_p)
    return logits


def penalize_repeats(
    logits: Float[Tensor, "batch vocab"], seen: Bool[Tensor, "batch vocab"], penalty: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    """Make each token in `seen` less likely, by the same factor however often it occurs."""
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(seen, penalized, logits)


def keep_top_k(logits: Float[Tensor, "*batch vocab"], k: int) -> Float[Tensor, "*batch vocab"]:
    """Rule out every token that scores below the k-th best."""
    kth_best = logits.topk(min(k, logits.shape[-1]), dim=-1).values[..., -1:]
    return logits.masked_fill(logits < kth_best, -math.inf)


def keep_top_p(logits: Float[Tensor, "*batch vocab"], p: float | Tensor) -> Float[Tensor, "*batch vocab"]:
    """Keep the fewest best tokens whose probabilities add up to at least `p`."""
    probs, order = logits.softmax(dim=-1).sort(dim=-1, descending=True)
    mass_before = probs.cumsum(dim=-1) - probs
    surplus = mass_before >= p
    return logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)


def keep_top_p_of_candidates(logits: Float[Tensor, " vocab"], p: float) -> Float[Tensor, " vocab"]:
    """`keep_top_p` without sorting the whole vocabulary, which on a CPU can take as long as a forward pass.

    The tokens under (1 - p) / vocab add up to less than 1 - p, so none of them can be needed.
    """
    probs = logits.softmax(dim=-1)
    candidates = (probs >= (1 - p) / len(probs)).nonzero()[:, 0]
    candidates_mass = probs[candidates].sum().clamp(min=p).item()
    kept = keep_top_p(logits[candidates], p / candidates_mass)
    return torch.full_like(logits, -math.inf).scatter(0, candidates, kept)


def _top_k_by_row(
    logits: Float[Tensor, "batch vocab"], k: Int[Tensor, "batch 1"], largest_k: int
) -> Float[Tensor, "batch vocab"]:
    """`keep_top_k` with a k for each row."""
    best = logits.topk(min(largest_k, logits.shape[1]), dim=-1).values
    thresholds = F.pad(best, (1, 0), value=-math.inf)  # Column k is the k-th best, and column 0 rules nothing out.
    return logits.masked_fill(logits < thresholds.gather(1, k), -math.inf)


def _top_p_by_row(
    logits: Float[Tensor, "batch vocab"], p: Float[Tensor, "batch 1"], samplings: Sequence[Sampling]
) -> Float[Tensor, "batch vocab"]:
    """`keep_top_p` with a p for each row."""
    if not logits.is_cpu:  # On a GPU the sort is quick, and counting the candidates would wait for the device.
        return keep_top_p(logits, p)
    limits = [1 if sampling.greedy else sampling.top_p or 1 for sampling in samplings]
    rows = zip(logits, limits, strict=True)
    return torch.stack([row if limit == 1 else keep_top_p_of_candidates(row, limit) for row, limit in rows])


def _min_p_by_row(
    logits: Float[Tensor, "batch vocab"], log_p: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    """Rule out every token that is less than p times as likely as the best token of its row."""
    threshold = logits.amax(dim=-1, keepdim=True) + log_p
    return logits.masked_fill(logits < threshold, -math.inf)


def request_seed(seed: int, prompt: Sequence[int], copies_before: int = 0) -> int:
    """Give a request a seed that depends on nothing about its batch, its place in the list or its process."""
    identity = repr((int(seed), list(prompt), copies_before)).encode()
    digest = hashlib.blake2b(identity, digest_size=7).digest()
    return int.from_bytes(digest)
