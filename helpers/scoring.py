"""How likely a model finds text that the caller supplies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from helpers.decoding.backend import Backend
from helpers.decoding.teacher_forcing import Forced, TeacherForcing
from helpers.errors import UsageError, blaming
from helpers.text.joining import Joiner
from helpers.text.messages import Prompt
from helpers.text.templates import Template
from helpers.text.token_ids import check_token_ids


@dataclass(frozen=True)
class Score:
    logprob: float
    """The sum of `logprobs`."""
    token_ids: list[int]
    """The tokens that were scored. If the first one spans the join, it holds the end of the prompt too."""
    logprobs: list[float]
    greedy: bool
    """Whether each of these tokens was the model's best."""


def score(backend: Backend, template: Template, prompt: Prompt, continuations: Iterable[Any]) -> list[Score]:
    """Check and encode every continuation, and then score them all on one cache."""
    if isinstance(continuations, str | Mapping) or not isinstance(continuations, Iterable):
        raise UsageError("score takes a list of continuations; for a single one, write score(prompt, [continuation]).")
    joiner = Joiner(template, prompt, backend.context_length)
    if joiner.prompt_ids:
        check_token_ids(joiner.prompt_ids, backend.vocab_size, "the prompt")
    targets: list[list[int]] = []
    by_context = defaultdict(list)  # A token that spans the join takes the prompt's last token out of the context.
    for index, continuation in enumerate(continuations):
        with blaming(f"Continuation {index}"):
            context, tokens = joiner.join(continuation)
            check_token_ids(tokens, backend.vocab_size, "the continuation")
        targets.append(tokens)
        by_context[tuple(context)].append(index)

    forcing = TeacherForcing(backend)
    results: dict[int, list[Forced]] = {}
    try:
        for shared, indices in sorted(by_context.items()):  # Shortest first, so that each context extends the last.
            forced = forcing.score(list(shared), [targets[index] for index in indices])
            results.update(zip(indices, forced, strict=True))
    finally:
        forcing.close(keep_prefix=len(results) == len(targets))  # After an error, the keys and values may hold NaN.
    return [_as_score(tokens, results[index]) for index, tokens in enumerate(targets)]


def _as_score(tokens: list[int], results: list[Forced]) -> Score:
    logprobs = [result.logprob for result in results]
    return Score(sum(logprobs), tokens, logprobs, greedy=all(result.is_best for result in results))
