"""Scores a whole quiz in a few passes. With no C++ compiler, each pass of a quantized model takes seconds."""

from collections.abc import Callable, Sequence
from typing import Any

from helpers.course.scoring.questions import Question
from helpers.errors import UsageError

Split = Callable[[str, str], tuple[list[int], list[int]]]


def choice_logprobs(lm: Any, questions: Sequence[Question], split: Split) -> list[list[list[float]]]:
    """For each choice of each question, return the logprob of each scored token.

    `split(prompt, choice)` returns the context's ids and the ids to score. Each question is one sequence of a batch.
    """
    pairs = [[split(question.prompt, choice) for choice in question.choices] for question in questions]
    contexts = [choices[0][0] for choices in pairs]
    for question, context, choices in zip(questions, contexts, pairs, strict=True):
        if any(other != context for other, _ in choices):
            raise UsageError(f"The choices of {question.prompt!r} have different contexts; score them with lm.score.")

    cache = lm.backend.new_cache()

    def next_logprobs(feeds: dict[int, list[int]]) -> dict[int, Any]:
        return dict(zip(feeds, lm.backend.forward(cache, feeds)[:, 0].log_softmax(dim=-1), strict=True))

    after_context = next_logprobs(dict(enumerate(contexts)))
    results = [[[float(after_context[i][ids[0]])] for _, ids in choices] for i, choices in enumerate(pairs)]
    for choice in range(max(map(len, pairs))):
        scored = {i: choices[choice][1] for i, choices in enumerate(pairs) if choice < len(choices)}
        for position in range(1, max(map(len, scored.values()))):
            feeds = {i: [ids[position - 1]] for i, ids in scored.items() if position < len(ids)}
            for i, logprobs in next_logprobs(feeds).items():
                results[i][choice].append(float(logprobs[scored[i][position]]))
        for i in scored:
            cache.crop(i, len(contexts[i]))
    return results
