"""What a schema costs: the same number of tokens, with the constraint and without."""

from collections.abc import Iterator
from copy import copy, deepcopy
from functools import partial
from typing import Any

from helpers.bench.subject import Subject, ignore_eos
from helpers.bench.timing import Figure, seconds, speeds
from helpers.language_model import LanguageModel

PEER = "unconstrained"
BATCH_SIZES = (1, 16)


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string", "maxLength": 80}
ITEM = _record(product=TEXT, quantity={"type": "integer", "minimum": 1, "maximum": 99}, price={"type": "number"})
ORDER = _record(
    id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
    date={"type": "string", "format": "date"},
    status={"enum": ["paid", "shipped", "refunded"]},
    customer=_record(name=TEXT, city=TEXT),
    items={"type": "array", "items": ITEM, "minItems": 1, "maxItems": 3},
    is_gift={"type": "boolean"},
    note={"type": "string"},
)


def measure(subject: Subject) -> Iterator[Figure]:
    """Time whole requests, from `add` to the last token. The prompts are short, so that prefill hides little."""
    lm = subject.load_with_end_tokens()
    endless = ignore_eos(LanguageModel.from_backend(copy(lm.backend), deepcopy(lm.tokenizer)))  # On the same weights.
    for batch_size in BATCH_SIZES:
        prompts = [f"Order {number} of a bookshop, as JSON:\n" for number in range(1, batch_size + 1)]
        limits = [subject.scaled(128)] * batch_size
        lengths = _generate(lm, prompts, limits, schema=ORDER)  # Greedy, so every repeat has these lengths.
        trials = {
            PEER: partial(_time, endless, prompts, lengths),
            "with a schema": partial(_time, lm, prompts, limits, schema=ORDER),
        }
        for name, samples in speeds(trials, sum(lengths), subject.repeats).items():
            yield Figure(name, f"batch of {batch_size}, {sum(lengths):,} tokens", "tok/s", samples, PEER)

    # The set-up is kept for each tokenizer, so a copy of the tokenizer has to do it again.
    engine = LanguageModel.from_backend(lm.backend, deepcopy(lm.tokenizer)).engine()
    for name in ("the model's first request", "each later request"):
        yield Figure(name, "set-up for a schema", "s", [seconds(engine.add, "JSON:", schema=ORDER)])


def _time(lm: LanguageModel, prompts: list[str], limits: list[int], **options: Any) -> float:
    lm.backend.forget_prefixes()
    return seconds(_generate, lm, prompts, limits, **options)


def _generate(lm: LanguageModel, prompts: list[str], limits: list[int], **options: Any) -> list[int]:
    """Return each reply's length, with its end token. `add` compiles the schema for each request, as in a server."""
    engine = lm.engine(batch_size=len(prompts))
    replies = [engine.add(prompt, limit, **options) for prompt, limit in zip(prompts, limits, strict=True)]
    while engine.has_work:
        engine.step()
    completions = [reply.completion() for reply in replies]
    return [len(completion.token_ids) + (completion.finish_reason == "stop") for completion in completions]
