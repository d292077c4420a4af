"""What the sampling settings do to logits. `sampler.py` then draws the tokens."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Bool, Float, Int
from helpers.decoding.settings import Sampling


def process_logits(
    logits: Float[Tensor, "batch vocab"],
    samplings: Sequence[Sampling],
    seen: Bool[Tensor, "batch vocab"] | None = None,
    settings: Float[Tensor, "batch setting"] | None = None,
    counts: Float[Tensor, "batch vocab"] | None = None,
    bias: Float[Tensor, "batch vocab"] | None = None,
) -> Float[Tensor, "batch vocab"]:
    """Apply each row's own settings, in transformers' order.

    `seen` marks the tokens of the prompt and the reply, and `counts` says how often each token occurs in the reply.
    `settings` holds each row's `as_numbers`, for a caller that keeps those on the device.
    """
    if settings is None:
        settings = torch.tensor([sampling.as_numbers(logits.shape[1]) for sampling in samplings], device=logits.device)
    penalty, frequency, presence, temperature, top_k, top_p, log_min_p = settings.split(1, dim=1)
    sampled = [sampling for sampling in samplings if not sampling.greedy]

    if bias is not None:
        logits = logits + bias
    if seen is not None:
        logits = penalize_repeats(logits, seen, penalty)
    if counts is not None:
        logits = logits - frequency * counts - presence * (counts > 0)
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
    rows = zip(logits, [sampling.mass_to_keep for sampling in samplings], strict=True)
    return torch.stack([row if limit > 1 else keep_top_p_of_candidates(row, limit) for row, limit in rows])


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
