"""Speculative decoding, on a task where it should help and a task where it can't."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from helpers.bench.prompts import drafting_tasks
from helpers.bench.subject import BACKENDS, Subject, time_generate
from helpers.bench.timing import Figure, speeds
from helpers.loader import load


def measure(subject: Subject, draft_model: str | None) -> Iterator[Figure]:
    """Time whole calls, prefill included. A reply ends where the model ends it."""
    for backend, fast in BACKENDS.items():
        lm = subject.load(fast=fast) if subject.is_random else load(subject.model, device=subject.device, fast=fast)
        drafts: dict[str, Any] = {"no draft": None, "lookup": "lookup"}
        if draft_model:
            drafts["draft model"] = load(draft_model, device=subject.device, fast=fast)
        length = subject.scaled(96 if fast else 48)
        for task, prompt in drafting_tasks(lm.tokenizer, length).items():
            num_tokens = len(lm.generate([prompt], length)[0].token_ids)
            trials = {name: partial(time_generate, lm, [prompt], length, draft) for name, draft in drafts.items()}
            for name, samples in speeds(trials, num_tokens, subject.repeats).items():
                yield Figure(name, f"{task}, {backend}", "tok/s", samples, "no draft")
