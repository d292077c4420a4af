"""Speculative decoding, where it should help and where it can't."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from helpers.bench.subject import Subject, prose
from helpers.bench.timing import Figure, speeds
from helpers.loader import load


def measure(subject: Subject, draft_model: str | None) -> Iterator[Figure]:
    """Whole calls are timed, prefill included, and replies end where the model ends them."""
    for fast in (True, False):
        lm = subject.load(fast=fast) if subject.is_random else load(subject.model, device=subject.device, fast=fast)
        drafts: dict[str, Any] = {"no draft": None, "lookup": "lookup"}
        if draft_model:
            drafts["draft model"] = load(draft_model, device=subject.device, fast=fast)
        length = subject.size(96 if fast else 48)
        passage = prose(lm.tokenizer, length)
        tasks = {
            "copying": f"Repeat this text exactly, word for word:\n\n{passage}",
            "writing": "Write a short story about a lighthouse keeper.",
        }
        for task, text in tasks.items():
            prompts: list[Any] = [[{"role": "user", "content": text}] if lm.tokenizer.chat_template else text]
            made = len(lm.generate(prompts, length)[0].token_ids)
            actions: Any = {name: partial(lm.generate, prompts, length, draft=draft) for name, draft in drafts.items()}
            for name, samples in speeds(actions, made, subject.repeats).items():
                yield Figure(
                    name, f"{task}, {'fast' if fast else 'transformers'} backend", "tok/s", samples, "no draft"
                )
