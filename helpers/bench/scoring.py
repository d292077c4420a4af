"""Scoring the choices of a multiple-choice question: on one cache, and with a full pass for each choice."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from helpers.bench.prompts import multiple_choice
from helpers.bench.subject import BACKENDS, Subject
from helpers.bench.timing import Figure, in_turn, seconds
from helpers.language_model import LanguageModel

PEER = "a pass for each choice"


def measure(subject: Subject) -> Iterator[Figure]:
    models = {f"lm.score, {backend}": subject.load(fast=fast) for backend, fast in BACKENDS.items()}
    peer = models["lm.score, transformers backend"]
    prompt, choices = multiple_choice(peer.tokenizer, subject.scaled(300))
    scorers: dict[str, Callable[[], list[float]]] = {
        PEER: partial(_full_passes, peer.as_transformers(), peer.tokenizer, prompt, choices),
        **{name: partial(_score, lm, prompt, choices) for name, lm in models.items()},
    }
    logprobs = {name: scorer() for name, scorer in scorers.items()}  # This also warms each contender up.

    def time(name: str) -> float:
        for lm in models.values():
            lm.backend.forget_prefixes()
        return seconds(scorers[name])

    title = f"{len(choices)} choices after {len(peer.tokenizer.encode(prompt))} tokens"
    for name, samples in in_turn({name: partial(time, name) for name in scorers}, subject.repeats).items():
        yield Figure(name, title, "s", samples, PEER)
    for name in models:
        differences = [abs(ours - theirs) for ours, theirs in zip(logprobs[name], logprobs[PEER], strict=True)]
        yield Figure(name, "largest difference in a choice's logprob", "nats", [max(differences)])


def _score(lm: LanguageModel, prompt: str, choices: list[str]) -> list[float]:
    return [score.logprob for score in lm.score(prompt, choices)]


@torch.inference_mode()
def _full_passes(model: Any, tokenizer: Any, prompt: str, choices: list[str]) -> list[float]:
    """Run transformers on the prompt and each choice, and compute only the logits that predict the choice."""
    prompt_length = len(tokenizer.encode(prompt))
    logprobs = []
    for choice in choices:
        ids = torch.tensor(tokenizer.encode(prompt + choice), device=model.device)
        targets = ids[prompt_length:]
        logits = model(ids[None, :-1], use_cache=False, logits_to_keep=len(targets)).logits[0]
        logprobs.append(logits.float().log_softmax(-1).gather(-1, targets[:, None]).sum().item())
    return logprobs
