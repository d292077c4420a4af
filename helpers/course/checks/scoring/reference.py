"""Lesson 17's right answers."""

import math
import statistics
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.text.joining import shared_length

Encode = Callable[[str], list[int]]
LogitsOf = Callable[[list[int]], Tensor]

FEWEST_DIFFERENCES = 10


def token_logprobs(logits: Float[Tensor, "seq vocab"], ids: list[int]) -> Float[Tensor, " seq-1"]:
    logprobs = logits[:-1].log_softmax(dim=-1)
    return logprobs[range(len(ids) - 1), ids[1:]]


def split_at_join(encode: Encode, prompt: str, continuation: str) -> tuple[list[int], list[int]]:
    whole = encode(prompt + continuation)
    shared = shared_length(encode(prompt), whole)
    return whole[:shared], whole[shared:]


def best_choice(logprobs: list[list[float]], choices: list[str], per_character: bool) -> int:
    scores = [sum(tokens) for tokens in logprobs]
    if per_character:
        scores = [score / len(choice) for score, choice in zip(scores, choices, strict=True)]
    return scores.index(max(scores))


def perplexity(texts: list[Float[Tensor, " _token"]]) -> float:
    return math.exp(-float(torch.cat(texts).mean()))


def window_starts(length: int, window: int, stride: int) -> range:
    """The last window is the first one that reaches the end of the text."""
    return range(0, max(length - window, 0) + stride, stride)


def score_window(logits_of: LogitsOf, ids: list[int]) -> Float[Tensor, " seq-1"]:
    return token_logprobs(logits_of(ids), ids)


def windowed_logprobs(logits_of: LogitsOf, ids: list[int], window: int, stride: int) -> Float[Tensor, " seq-1"]:
    starts = window_starts(len(ids), window, stride)
    first, *later = (score_window(logits_of, ids[start : start + window]) for start in starts)
    return torch.cat([first, *(logprobs[window - stride - 1 :] for logprobs in later)])


def differences(old: list[float], new: list[float]) -> list[float]:
    return [after - before for before, after in zip(old, new, strict=True)]


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def around(values: list[float], error: float) -> tuple[float, float]:
    """Two standard errors on each side of the mean."""
    mean = statistics.fmean(values)
    return mean - 2 * error, mean + 2 * error


def paired_interval(old: list[float], new: list[float]) -> tuple[float, float]:
    changes = differences(old, new)
    return around(changes, standard_error(changes))


def enough_differ(old: list[float], new: list[float]) -> bool:
    return sum(change != 0 for change in differences(old, new)) >= FEWEST_DIFFERENCES


def verdict(low: float, high: float, margin: float) -> str:
    if low > -margin:
        return "pass"
    return "fail" if high < -margin else "can't tell"


def gate(old: list[float], new: list[float], margin: float) -> str:
    return verdict(*paired_interval(old, new), margin) if enough_differ(old, new) else "can't tell"
