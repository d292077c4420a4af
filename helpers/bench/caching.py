"""What the KV cache saves: within a reply, between the turns of a chat, and between calls of `generate`."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch

from helpers.bench.prompts import chat_history, fitted, prose, with_shared_prefix
from helpers.bench.subject import Subject, transformers_generate
from helpers.bench.timing import Figure, in_turn, progress, seconds
from helpers.completion import Completion
from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.loading.config import head_dim_of
from helpers.text.templates import Template


def measure(subject: Subject) -> Iterator[Figure]:
    lm = subject.load()
    history_length = fitted(1500, lm.backend.context_length)
    yield from _next_turn(lm, subject.scaled(history_length), subject.repeats)
    yield from _one_step(lm, subject.scaled(512), subject.repeats)
    yield from _second_call(lm, "transformers backend", subject.scaled(500), subject.repeats)
    try:
        fast = subject.load(fast=True)
    except UsageError as error:
        progress(f"fast backend left out: {error}")
    else:
        yield from _second_call(fast, "fast backend", subject.scaled(500), subject.repeats)


def _next_turn(lm: LanguageModel, history_length: int, repeats: int) -> Iterator[Figure]:
    history = chat_history(lm.tokenizer, history_length)
    chat = lm.chat(template="user-bot", messages=history)
    chat.send("Hi", 1)
    starts = count(0, 50)

    def ours() -> float:
        del chat.messages[len(history) :]
        message = prose(lm.tokenizer, 20, next(starts))
        lm.backend.forget_prefixes()
        return seconds(chat.send, message, 1)

    def theirs() -> float:
        template = Template(lm.tokenizer, "user-bot")
        return seconds(lambda: transformers_generate(lm.as_transformers(), [template.encode(chat.messages[:-1])], 1))

    for name, samples in in_turn({"chat.send": ours, "model.generate": theirs}, repeats).items():
        yield Figure(name, f"first token after {history_length:,} of history", "s", samples, "model.generate")


def _one_step(lm: LanguageModel, position: int, repeats: int) -> Iterator[Figure]:
    model = lm.as_transformers()
    ids = lm.tokenizer.encode(prose(lm.tokenizer, position))
    cache = lm.backend.new_cache()
    lm.backend.forward(cache, {0: ids})

    def cached() -> float:
        num_kept = cache.crop(0, len(ids) - 1)
        return seconds(lm.backend.forward, cache, {0: ids[num_kept:]})

    @torch.inference_mode()
    def uncached() -> float:
        return seconds(model, torch.tensor([ids], device=model.device), use_cache=False, logits_to_keep=1)

    for name, samples in in_turn({"with the cache": cached, "no cache": uncached}, repeats).items():
        yield Figure(name, f"step at position {position}", "s", samples, "no cache")
    for name, size in {"held": cache.nbytes(), "formula": len(ids) * _kv_bytes_per_token(model)}.items():
        yield Figure(name, f"cache at position {position}", "MB", [size / 1e6], "formula")


def _kv_bytes_per_token(model: Any) -> int:
    """Apply lesson 04's formula."""
    config = model.config
    is_multi_query = getattr(config, "multi_query", False)
    num_kv_heads = getattr(config, "num_key_value_heads", 1 if is_multi_query else config.num_attention_heads)
    head_dim = head_dim_of(config)
    return 2 * config.num_hidden_layers * num_kv_heads * head_dim * model.dtype.itemsize


def _second_call(lm: LanguageModel, backend: str, prefix_length: int, repeats: int) -> Iterator[Figure]:
    """Time one prompt on an empty prefix cache, and again after a call whose prompt had the same start."""
    earlier, prompt = with_shared_prefix(lm.tokenizer, 2, prefix_length)
    num_computed: dict[str, list[int]] = {"first call": [], "second call": []}

    def time_call(name: str) -> float:
        lm.backend.forget_prefixes()
        if name == "second call":
            lm.generate([earlier], 1)
        completions: list[Completion] = []
        taken = seconds(lambda: completions.extend(lm.generate([prompt], 1)))
        num_computed[name].append(completions[0].prompt_tokens - completions[0].cached_tokens)
        return taken

    lm.generate([earlier], 1)
    title = f"the same start of {prefix_length} tokens, {backend}"
    for name, samples in in_turn({name: partial(time_call, name) for name in num_computed}, repeats).items():
        yield Figure(name, f"{title}: first token", "s", samples, "first call")
        yield Figure(name, f"{title}: computed", "tokens", num_computed[name])
