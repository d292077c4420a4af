"""Lesson 01's exercises: what an answer is run on, and how it is observed."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, require, strictly
from helpers.course.checks import props
from helpers.course.checks.generation_loop import mistakes
from helpers.course.checks.generation_loop.reference import (
    Choose,
    best,
    cut_at_stop,
    generate_until,
    greedy_generate,
    keep_top_k,
    keep_top_p,
    next_token_logits,
    safe_to_show,
    to_probabilities,
)

LLAMA = props.model("llama")
NO_GENERATE = ["GenerationMixin.generate"]


# next_token_logits

NEXT_TOKEN_LOGITS = Exercise(
    reference=next_token_logits,
    examples=[(LLAMA, [3, 7]), (LLAMA, [5]), (props.model("gpt2"), [4, 1, 9])],
    draw=lambda rng: (props.any_model(rng), props.token_ids(rng)),
    mistakes=mistakes.for_next_token_logits,
    forbids=NO_GENERATE,
)


# greedy_generate


def _observe_loop(answer: Callable[..., Any], model: Any, prompt: list[int], max_new_tokens: int) -> Any:
    with props.recording(model, most=25):  # It ends a loop that runs away.
        return answer(model, prompt, max_new_tokens)


GREEDY_GENERATE = Exercise(
    reference=greedy_generate,
    examples=[(LLAMA, [3, 7], 1), (LLAMA, [3, 7], 3), (props.model("gpt2"), [4, 1, 9], 5), (LLAMA, [5], 0)],
    draw=lambda rng: (props.any_model(rng), props.token_ids(rng), rng.randint(0, 6)),
    run=_observe_loop,
    mistakes=mistakes.for_greedy_generate,
    uses=["next_token_logits"],
    forbids=NO_GENERATE,
)


# to_probabilities


def _draw_logits(rng: random.Random) -> Tensor:
    """One row or several, with no two scores of a row alike. One token may be ruled out already."""
    ruled_out = rng.random() < 0.3
    vocab = rng.randint(2, 8)
    rows = [[score / 10 for score in rng.sample(range(-25, 26), vocab)] for _ in range(rng.randint(1, 3))]
    if ruled_out:
        rows[0][rng.randrange(vocab)] = -math.inf
    return torch.tensor(rows if len(rows) > 1 else rows[0])


_THREE = torch.tensor([1.0, 3.0, 2.0])
_TWO_ROWS = torch.tensor([[1.0, 3.0, 2.0], [0.5, -1.0, 0.0]])

TO_PROBABILITIES = Exercise(
    reference=to_probabilities,
    examples=[
        (_THREE, 1.0),
        (_THREE, 0.5),
        (_THREE, 0.0),
        (_TWO_ROWS, 2.0),
        (_TWO_ROWS, 0.0),
        (_THREE + 27, 0.25),
        (torch.stack([_THREE, _THREE - 30]), 0.25),
    ],
    draw=lambda rng: (_draw_logits(rng), rng.choice([0.0, 0.3, 0.7, 1.0, 1.5, 4.0])),
    mistakes=mistakes.for_to_probabilities,
    forbids=["TemperatureLogitsWarper.__call__"],
)


# keep_top_k

KEEP_TOP_K = Exercise(
    reference=keep_top_k,
    examples=[(_THREE, 2), (_THREE, 1), (-_THREE, 2), (_TWO_ROWS, 2), (_THREE, 5), (_TWO_ROWS, 3)],
    draw=lambda rng: (_draw_logits(rng), rng.randint(1, 6)),
    mistakes=mistakes.for_keep_top_k,
    forbids=["TopKLogitsWarper.__call__"],
)


# keep_top_p


def _draw_top_p(rng: random.Random) -> Case:
    logits = _draw_logits(rng)
    totals = logits.softmax(-1).sort(descending=True).values.cumsum(-1)
    return logits, rng.choice([p / 100 for p in range(1, 100) if (totals - p / 100).abs().min() > 1e-3])


_LIKELY = torch.tensor([0.1, 0.6, 0.3]).log()

KEEP_TOP_P = Exercise(
    reference=keep_top_p,
    examples=[(_LIKELY, 0.8), (_LIKELY, 0.5), (_LIKELY, 1.0), (_TWO_ROWS, 0.7)],
    draw=_draw_top_p,
    shown=lambda logits, p: {"logits": logits, "(as probabilities)": logits.softmax(-1), "p": p},
    mistakes=mistakes.for_keep_top_p,
    forbids=["TopPLogitsWarper.__call__"],
)


# generate_until


def runner_up(logits: Tensor) -> int:
    return int(logits.topk(2).indices[1])


def _observe_stopping(
    answer: Callable[..., Any], model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose
) -> dict[str, Any]:
    chosen: list[int] = []

    def choose_once(logits: Tensor) -> int:
        require(
            len(chosen) < len(fed),
            "It called `choose` twice for one forward pass. When `choose` samples, each call can give another token.",
        )
        chosen.append(choose(logits))
        return chosen[-1]

    with props.recording(model, most=25) as fed:
        return {"result": answer(model, prompt, limit, stop_ids, choose_once), "forward passes": len(fed)}


def _show_stopping(model: Any, prompt: list[int], limit: int, stop_ids: set[int], choose: Choose) -> dict[str, Any]:
    unstopped, _ = generate_until(model, prompt, limit, set(), choose)
    settings = {"max_new_tokens": limit, "stop_ids": stop_ids, "choose": choose.__name__}
    return {"model": model, "prompt": prompt, **settings, "(with no stop ids)": unstopped}


def _stopping_at(steps: Sequence[int], model: Any, prompt: list[int], limit: int, choose: Choose = best) -> Case:
    """A case whose stop ids are the tokens that the model would say at these steps."""
    said, _ = generate_until(model, prompt, limit + 1, set(), choose)
    return model, prompt, limit, {said[step] for step in steps}, choose


def _draw_stopping(rng: random.Random) -> Case:
    limit = rng.randint(1, 6)
    steps = rng.sample(range(limit + 1), rng.randint(0, 2))
    return _stopping_at(steps, props.any_model(rng), props.token_ids(rng), limit, rng.choice([best, runner_up]))


GENERATE_UNTIL = Exercise(
    reference=generate_until,
    examples=[
        _stopping_at([1], LLAMA, [3, 7], 4),
        _stopping_at([], LLAMA, [3, 7], 2, runner_up),
        _stopping_at([0], LLAMA, [3, 7], 2),
        _stopping_at([2], LLAMA, [3, 7], 3),
        *(_stopping_at([1, 3], LLAMA, [first, 7], 5) for first in (1, 2, 4)),
        (LLAMA, [3, 7], 2, {7}, best),
    ],
    draw=_draw_stopping,
    run=_observe_stopping,
    shown=_show_stopping,
    mistakes=mistakes.for_generate_until,
    uses=["next_token_logits"],
    forbids=NO_GENERATE,
)


# cut_at_stop


def _draw_stops(rng: random.Random) -> Case:
    def word(longest: int) -> str:
        return "".join(rng.choices("ab.\n", weights=[4, 4, 1, 1], k=rng.randint(1, longest)))

    return word(10), [word(3) + rng.choice("ab") for _ in range(rng.randint(1, 3))]


def _draw_stopped(rng: random.Random) -> Case:
    """Half of the texts go on to hold every stop string, in any order."""
    text, stops = _draw_stops(rng)
    return text + "".join(rng.sample(stops, rng.choice([0, len(stops)]))), stops


CUT_AT_STOP = Exercise(
    reference=cut_at_stop,
    examples=[
        ("Yes. No", ["."]),
        ("Yes", ["."]),
        (" Thursday, Friday", ["day, Fri"]),
        ("a;b.c", [".", ";"]),
        ("a.b.", ["."]),
        ("a.bc", [".", ";"]),
        ("\nUser:", ["\nUser:"]),
        ("Hi\nUser:", ["User:", "\nUser:"]),
        ("Yes", []),
    ],
    draw=_draw_stopped,
    draws=40,
    mistakes=mistakes.for_cut_at_stop,
)


# safe_to_show


def _draw_unfinished(rng: random.Random) -> Case:
    text, stops = _draw_stops(rng)
    stop = rng.choice(stops)
    return cut_at_stop(text + stop[: rng.randrange(len(stop))], stops)[0], stops


SAFE_TO_SHOW = Exercise(
    reference=safe_to_show,
    examples=[
        (" Thursday,", ["day, Fri"]),
        (" Thursday!", ["day, Fri"]),
        ("Hi\n\n", ["\n\nUser:"]),
        ("xab", ["bc", "abd"]),
        ("Us", ["User:"]),
        ("Yes", ["User:"]),
        ("", ["."]),
        ("Yes", []),
    ],
    draw=_draw_unfinished,
    draws=40,
    mistakes=mistakes.for_safe_to_show,
)

EXERCISES = strictly(
    NEXT_TOKEN_LOGITS,
    GREEDY_GENERATE,
    TO_PROBABILITIES,
    KEEP_TOP_K,
    KEEP_TOP_P,
    GENERATE_UNTIL,
    CUT_AT_STOP,
    SAFE_TO_SHOW,
)
