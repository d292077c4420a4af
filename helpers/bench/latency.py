"""How long running requests wait for their next token while the engine prefills a long prompt."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

from helpers.bench.prompts import fitted, prose, short_prompts
from helpers.bench.subject import Subject
from helpers.bench.timing import Figure, in_turn
from helpers.decoding.engine import DEFAULT_TOKEN_BUDGET
from helpers.language_model import LanguageModel

NUM_RUNNING = 4


class Admission(NamedTuple):
    """What happened between adding the long prompt and its first token."""

    step_seconds: list[float]
    waits: list[range]
    """For each token of each running request, the steps that the request waited for it."""

    def longest_wait(self) -> float:
        return max(sum(self.step_seconds[step] for step in wait) for wait in self.waits)


def measure(subject: Subject) -> Iterator[Figure]:
    lm = subject.load(fast=True)
    length = subject.scaled(fitted(4000, lm.backend.context_length))
    prompt = prose(lm.tokenizer, length, start=1000)  # The running requests start elsewhere, and share no prefix.
    budget = subject.scaled(DEFAULT_TOKEN_BUDGET)
    lm.generate(short_prompts(lm.tokenizer), 2)
    trials = {
        "alone": partial(admit, lm, prompt, budget, num_running=0),
        f"budget of {budget}": partial(admit, lm, prompt, budget, NUM_RUNNING),
        "no budget": partial(admit, lm, prompt, lm.backend.context_length, NUM_RUNNING),
    }
    admissions = in_turn(trials, subject.repeats)

    # Attention makes a prompt's last chunks slower than its first, so the reference is the slowest step.
    slowest_steps = [max(run.step_seconds) for run in admissions.pop("alone")]
    title = f"admitting {length:,} tokens"
    yield Figure("one budgeted step", f"{title}: longest wait", "s", slowest_steps)
    for name, runs in admissions.items():
        yield Figure(name, f"{title}: longest wait", "s", [run.longest_wait() for run in runs], "one budgeted step")
        yield Figure(name, f"{title}: most steps in a wait", "steps", [max(map(len, run.waits)) for run in runs])
        yield Figure(name, f"{title}: its first token", "s", [sum(run.step_seconds) for run in runs], "no budget")


def admit(lm: LanguageModel, prompt: str, token_budget: int, num_running: int) -> Admission:
    """Start `num_running` requests, add `prompt`, and time every step up to the prompt's first token."""
    lm.backend.forget_prefixes()
    engine = lm.engine(token_budget=token_budget)
    running = [engine.add(short, lm.backend.context_length) for short in short_prompts(lm.tokenizer, num_running)]
    while not all(request.token_ids or request.finish_reason for request in running):
        engine.step()

    times = [perf_counter()]
    token_steps = {request: [0] for request in running}  # How many steps had run when each token came.
    newcomer = engine.add(prompt, 1)
    while not newcomer.finish_reason:
        updates = engine.step()
        times.append(perf_counter())
        for update in updates:
            if update.request.error:
                raise update.request.error
            if update.request is not newcomer:
                token_steps[update.request].append(len(times) - 1)

    waits = []
    for request, steps in token_steps.items():
        engine.abort(request)
        steps.append(len(times) - 1)  # A request that is still waiting has waited until now.
        waits += [range(start, end) for start, end in pairwise(steps)]
    return Admission([end - start for start, end in pairwise(times)], waits)
