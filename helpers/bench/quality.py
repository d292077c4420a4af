"""The KL of an engine's own logits from the model in fp32, on prose and chats that no quantizer is tuned on."""

import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import cycle
from typing import Any

import torch

from helpers.bench.contenders import Runner
from helpers.bench.feeding import BackendSession, Session
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, progress
from helpers.language_model import LanguageModel
from helpers.loader import load
from helpers.quant.damage import held_out_text, mean_kl
from helpers.text.templates import Template

KL = "KL from fp32"
PASSAGE_TOKENS = 512
"""A longer passage is cut."""
MAX_TOKENS = 3000


def passages(tokenizer: Any) -> list[list[int]]:
    texts = tomllib.loads((files(__package__) / "passages.toml").read_text(encoding="utf-8"))
    roles = ["user", "assistant"]
    chats = [[{"role": role, "content": text} for role, text in zip(cycle(roles), turns)] for turns in texts["chats"]]
    template = Template(tokenizer, None if tokenizer.chat_template else "user-bot")
    prompts: list[Any] = [held_out_text(), *chats, *texts["prose"]]
    return [template.encode(prompt)[:PASSAGE_TOKENS] for prompt in prompts]


class Reference:
    """A model's logits at every position of the passages. The model itself is not kept."""

    def __init__(self, lm: LanguageModel, max_tokens: int = MAX_TOKENS) -> None:
        self.passages: list[list[int]] = []
        self.num_tokens = 0
        for ids in passages(lm.tokenizer):
            if ids := ids[: min(max_tokens - self.num_tokens, lm.backend.context_length)]:
                self.passages.append(ids)
                self.num_tokens += len(ids)
        self.logits = [BackendSession(lm.backend).feed([ids], len(ids)).cpu() for ids in self.passages]

    def kl(self, session: Session) -> float:
        """Return the mean over all positions, in nats."""
        total = 0.0
        for ids, expected in zip(self.passages, self.logits, strict=True):
            session.rewind(0)
            total += len(ids) * mean_kl(expected, session.feed([ids], len(ids)).cpu())
        return total / self.num_tokens


def measure(reference: Reference | None, runners: Mapping[str, Runner]) -> Iterator[Figure]:
    """Use each engine's first setting. llama.cpp's is plain attention, which is its more exact one."""
    for name, runner in runners.items():
        if reference and runner.sessions:
            progress(f"{name}: {KL}")
            open_session = next(iter(runner.sessions.values()))
            kl = reference.kl(open_session(1, PASSAGE_TOKENS))
            yield Figure(name, KL, f"nats over {reference.num_tokens:,} tokens", [kl])


def reference_for(subject: Subject) -> Reference | None:
    """Run transformers in fp32. Random weights have no quality to lose, so they get no reference."""
    if subject.is_random:
        return None
    progress(f"{KL}: the reference")
    try:
        return Reference(load(subject.model, device=subject.device, dtype="float32"), subject.scaled(MAX_TOKENS))
    except torch.OutOfMemoryError:
        progress("  left out: the model does not fit the device in fp32")
        return None
