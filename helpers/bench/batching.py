"""Many requests: one static batch, a queue of requests, and a queue that shares a system prompt."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers

from helpers.bench.prompts import queue, static_batch, with_shared_prefix
from helpers.bench.subject import Subject, time_generate, transformers_generate
from helpers.bench.timing import Figure, Trial, seconds, speeds
from helpers.decoding.padding import bucket_by_length
from helpers.language_model import LanguageModel


def measure_batch(subject: Subject) -> Iterator[Figure]:
    """Compare the transformers backend with `model.generate`. They run the same model, so only their loops differ."""
    lm = subject.load()
    prompts, workloads = static_batch(lm.tokenizer, subject.scaled(48))
    ids = lm.tokenizer(prompts)["input_ids"]
    lm.generate(prompts, 2)
    for title, limits in workloads.items():
        trials: dict[str, Trial] = {
            "model.generate": partial(seconds, transformers_generate, lm.as_transformers(), ids, max(limits)),
            "lm.generate": partial(time_generate, lm, prompts, limits),
        }
        for name, samples in speeds(trials, sum(limits), subject.repeats).items():
            yield Figure(name, f"batch of 8, {title}", "tok/s", samples, "model.generate")


def measure_queue(subject: Subject) -> Iterator[Figure]:
    """Only the tokens that were asked for count. The peers run once each, because they take minutes."""
    lm = subject.load(fast=True)
    model = subject.load().as_transformers()
    count = subject.scaled(64)
    prompts, limits = queue(lm.tokenizer, count, subject.scaled)
    ids = lm.tokenizer(prompts)["input_ids"]
    lm.generate(prompts[:2], 2)
    transformers_generate(model, ids[:2], 2)

    batch_sizes = sorted({min(size, count) for size in (8, 16, 32, 64)})
    static = {
        f"model.generate, batch {n}": partial(seconds, _static_batches, model, ids, limits, n) for n in batch_sizes
    }
    continuous = {"generate_batch": partial(seconds, _continuous_batching, model, ids, limits)}
    ours = {"lm.generate, fast": partial(time_generate, lm, prompts, limits)}
    measured = speeds(static | continuous, sum(limits), repeats=1)
    measured |= speeds(ours, sum(limits), subject.repeats)
    best_static = max(static, key=measured.__getitem__)
    for name, samples in measured.items():
        yield Figure(name, f"{count} requests", "tok/s", samples, best_static)
    yield from _shared_prefix(lm, count, subject.scaled(500))


def _shared_prefix(lm: LanguageModel, count: int, prefix_length: int) -> Iterator[Figure]:
    lm.backend.forget_prefixes()
    completions = lm.generate(with_shared_prefix(lm.tokenizer, count, prefix_length), 4)
    given = sum(completion.prompt_tokens for completion in completions)
    cached = sum(completion.cached_tokens for completion in completions)
    for name, total in {"given": given, "computed": given - cached}.items():
        yield Figure(name, f"prompts that share {prefix_length} tokens", "tokens", [total])


def _static_batches(model: Any, prompts: list[list[int]], limits: list[int], batch_size: int) -> None:
    for bucket in bucket_by_length(list(map(len, prompts)), batch_size):
        longest_reply = max(limits[index] for index in bucket)
        transformers_generate(model, [prompts[index] for index in bucket], longest_reply)


def _continuous_batching(model: Any, prompts: list[list[int]], limits: list[int]) -> None:
    """Call the engine behind `generate_batch` directly, so that each request has its own limit."""
    greedy = transformers.GenerationConfig(do_sample=False, max_new_tokens=max(limits), eos_token_id=-1, pad_token_id=0)
    config = transformers.ContinuousBatchingConfig(num_blocks=2 * len(prompts) + 8, max_batch_tokens=512)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        for prompt, limit in zip(prompts, limits, strict=True):
            manager.add_request(prompt, max_new_tokens=limit)
        made = sum(len(manager.get_result(timeout=900).generated_tokens) for _ in prompts)
    assert made == sum(limits), f"generate_batch made {made} tokens, and not {sum(limits)}"
