"""What the cases of lesson 04 and of later lessons use."""

import random

import torch
from torch import Tensor

from helpers.course.checks import props
from helpers.course.checks.kv_cache.reference import generate_cached
from helpers.course.short_decoder import ShortDecoder

DECODER = ShortDecoder(props.model("llama"))


def noise(rng: random.Random, *shape: int) -> Tensor:
    """Random numbers that are short to print."""
    return torch.randn(shape, generator=props.generator(rng)).round(decimals=1)


def is_clear_cut(decoder: ShortDecoder, prompt: list[int], steps: int) -> bool:
    """Does the best token lead, at each greedy step, by more than rounding could change?"""
    logits = decoder.model(torch.tensor([prompt + generate_cached(decoder, prompt, steps - 1)])).logits[0, -steps:]
    first, second = logits.topk(2).values.T
    return bool((first - second > 1e-3).all())
