"""What the checks of several lessons hand to an answer."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from helpers.course.checking import require
from helpers.course.tiny import VOCAB, model


def any_model(rng: random.Random) -> Any:
    """Llama's rotary positions forgive a shifted start, and GPT-2's absolute ones don't, so checks use both."""
    return model(rng.choice(["llama", "gpt2"]))


def token_ids(rng: random.Random, shortest: int = 1, longest: int = 8) -> list[int]:
    return [rng.randrange(VOCAB) for _ in range(rng.randint(shortest, longest))]


def generator(rng: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(32))


@contextmanager
def recording(model: Any, most: int = 200) -> Iterator[list[torch.Size]]:
    """Collect the [batch, seq] shape that each forward pass is fed, and end a loop that runs away."""
    fed: list[torch.Size] = []

    def record(_: Any, inputs: tuple[torch.Tensor]) -> None:
        fed.append(inputs[0].shape)
        require(len(fed) <= most, f"It called the model {most} times, and was stopped. Does the loop end?")

    with model.get_input_embeddings().register_forward_pre_hook(record):
        yield fed
