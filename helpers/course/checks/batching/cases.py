"""Lesson 02's exercises: what an answer is run on, and how it is observed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import ANY, Case, Exercise, Unmet, require, require_tensor, strictly
from helpers.course.checks import props
from helpers.course.checks.batching import mistakes
from helpers.course.checks.batching.props import SpecialIds
from helpers.course.checks.batching.reference import (
    batch_logits,
    bucket_by_length,
    choose_pad_id,
    cut_replies,
    greedy_batch,
    left_pad,
    position_ids,
)

LLAMA, GPT2 = props.model("llama"), props.model("gpt2")


def _draw_prompts(rng: random.Random) -> list[list[int]]:
    return [props.token_ids(rng, longest=6) for _ in range(rng.randint(1, 4))]


def _require_indices(grid: Any, name: str) -> None:
    """An embedding takes no other dtypes, and positions are computed from the mask."""
    if isinstance(grid, Tensor) and grid.dtype not in (torch.int64, torch.int32):
        raise Unmet(f"The dtype of your {name} is {grid.dtype}. The model needs integers: use `torch.long`.")


def _observe_passes(answer: Callable[..., Any], model: Any, ids: Tensor, mask: Tensor, *rest: Any) -> dict[str, Any]:
    with props.recording(model, most=25) as fed:
        return {"result": answer(model, ids, mask, *rest), "forward passes": len(fed)}


# choose_pad_id


def _observe_choice(answer: Callable[..., Any], tokenizer: SpecialIds, vocab_size: int) -> dict[str, Any]:
    lent = replace(tokenizer)
    return {"result": answer(lent, vocab_size), "tokenizer afterwards": lent}


def _draw_special_ids(rng: random.Random) -> Case:
    size = rng.randint(10, 99)
    pad, eos = (rng.choice([None, 0, rng.randrange(size), size - 1, size]) for _ in range(2))
    return SpecialIds(pad, eos), size


CHOOSE_PAD_ID = Exercise(
    reference=choose_pad_id,
    examples=[
        (SpecialIds(pad, eos), 10)
        for pad, eos in [(3, 2), (None, 2), (0, 2), (10, 2), (None, None), (9, 2), (None, 10)]
    ],
    draw=_draw_special_ids,
    draws=40,
    run=_observe_choice,
    mistakes=mistakes.for_choose_pad_id,
)


# left_pad


def _observe_padding(answer: Callable[..., Any], prompts: list[list[int]], pad_id: int) -> dict[str, Any]:
    result = answer(prompts, pad_id)
    require(isinstance(result, tuple | list) and len(result) == 2, "Return two things: the ids, and then the mask.")
    ids, mask = result
    _require_indices(ids, "ids")
    _require_indices(mask, "mask")
    return {"ids": ids, "mask": mask}


def _draw_padding(rng: random.Random) -> Case:
    prompts = _draw_prompts(rng)
    return prompts, rng.choice([0, 31, prompts[0][0], prompts[-1][-1]])


LEFT_PAD = Exercise(
    reference=left_pad,
    examples=[([[5], [6, 7]], 9), ([[5, 2], [6, 2, 7]], 2), ([[4, 5, 6], [7], [8, 9]], 1), ([[5, 6]], 0)],
    draw=_draw_padding,
    run=_observe_padding,
    mistakes=mistakes.for_left_pad,
    forbids=["PreTrainedTokenizerBase.pad"],
)


# position_ids


def _observe_positions(answer: Callable[..., Any], mask: Tensor) -> list[list[Any]]:
    positions = require_tensor(answer(mask.clone()), mask.shape)
    _require_indices(positions, "positions")
    outside = positions[(mask == 0) & ((positions < 0) | (positions >= mask.shape[-1]))].tolist()
    require(not outside, f"Padding has the position {outside[:1]}. GPT-2 has no such position, and would crash.")
    rows = zip(positions.tolist(), mask.tolist(), strict=True)
    return [[position if real else ANY for position, real in zip(*row, strict=True)] for row in rows]


def _draw_mask(rng: random.Random) -> Case:
    _, mask = left_pad(_draw_prompts(rng), 0)
    return (mask if rng.random() < 0.7 else mask.flip(-1),)


POSITION_IDS = Exercise(
    reference=position_ids,
    examples=[
        (torch.tensor(mask),) for mask in ([[0, 0, 1, 1, 1]], [[1, 1, 1], [0, 1, 1]], [[1, 1, 0], [1, 1, 1]], [[1]])
    ],
    draw=_draw_mask,
    run=_observe_positions,
    note="(. = padding, which may have any position from 0 to seq - 1)",
    mistakes=mistakes.for_position_ids,
)


# batch_logits

BATCH_LOGITS = Exercise(
    reference=batch_logits,
    examples=[
        (model, *left_pad(prompts, 0)) for prompts in ([[5], [6, 7]], [[4, 0, 6], [7]]) for model in (GPT2, LLAMA)
    ],
    draw=lambda rng: (props.any_model(rng), *left_pad(*_draw_padding(rng))),
    run=_observe_passes,
    mistakes=mistakes.for_batch_logits,
    uses=["position_ids"],
    forbids=["GenerationMixin.generate"],
)


# greedy_batch


def _show_batch(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> dict[str, Any]:
    return {"model": model, "ids": ids, "mask": mask, "max_new_tokens": limit, "stop_ids": stop_ids, "pad_id": pad_id}


def _finishing(steps: Sequence[int], model: Any, prompts: list[list[int]], limit: int, pad_id: int = 0) -> Case:
    """A case in which each row says a stop id at its step, or sooner. A step of `limit` means that it need not."""
    ids, mask = left_pad(prompts, pad_id)
    said = greedy_batch(model, ids, mask, limit, set(), pad_id)[:, ids.shape[1] :].tolist()
    return model, ids, mask, limit, {row[step] for row, step in zip(said, steps, strict=True) if step < limit}, pad_id


def _draw_finishing(rng: random.Random) -> Case:
    prompts, limit = _draw_prompts(rng), rng.randint(1, 5)
    steps = [rng.randint(0, limit) for _ in prompts]
    return _finishing(steps, props.any_model(rng), prompts, limit, rng.randrange(props.VOCAB))


GREEDY_BATCH = Exercise(
    reference=greedy_batch,
    examples=[
        _finishing([2, 2], GPT2, [[5], [6, 7]], 2),
        _finishing([0, 3], LLAMA, [[5], [6, 7]], 3),
        _finishing([3, 0], GPT2, [[5], [6, 7]], 5, pad_id=1),
        _finishing([0, 1], LLAMA, [[4, 2], [3]], 4, pad_id=2),
        (LLAMA, *left_pad([[5], [6, 7]], 7), 2, {7}, 7),
    ],
    draw=_draw_finishing,
    run=_observe_passes,
    shown=_show_batch,
    mistakes=mistakes.for_greedy_batch,
    uses=["position_ids", "batch_logits"],
    forbids=["GenerationMixin.generate"],
)


# cut_replies


def _draw_output(rng: random.Random) -> Case:
    width, steps = rng.randint(1, 4), rng.randint(1, 5)
    output = torch.randint(7, (rng.randint(1, 3), width + steps), generator=props.generator(rng))
    return output, width, set(rng.sample(range(7), rng.randint(0, 2)))


CUT_REPLIES = Exercise(
    reference=cut_replies,
    examples=[
        (torch.tensor([[5, 6, 2, 0, 0]]), 1, {2}),
        (torch.tensor([[2, 5, 6, 2], [4, 5, 6, 7]]), 2, {2}),
        (torch.tensor([[5, 3, 0, 0], [5, 6, 2, 3], [5, 0, 6, 7]]), 1, {2, 3}),
        (torch.tensor([[5, 6, 3, 2]]), 1, {2, 3}),
    ],
    draw=_draw_output,
    mistakes=mistakes.for_cut_replies,
)


# bucket_by_length


def _observe_buckets(answer: Callable[..., Any], lengths: list[int], batch_size: int) -> dict[str, Any]:
    buckets = answer(list(lengths), batch_size)
    is_nested = isinstance(buckets, list | tuple) and all(isinstance(bucket, list | tuple) for bucket in buckets)
    require(is_nested, f"Return a list of batches, each a list of indices. Yours is {buckets}.")
    used = sorted(int(index) for bucket in buckets for index in bucket)
    require(set(used) <= set(range(len(lengths))), f"Some of these are not indices into `lengths`: {buckets}.")
    require(len(used) <= len(lengths), f"Your batches overlap, so some prompts would be answered twice: {buckets}.")
    grouped = [sorted((lengths[index] for index in bucket), reverse=True) for bucket in buckets]
    return {"lengths, by batch": grouped, "indices, sorted": used}


BUCKET_BY_LENGTH = Exercise(
    reference=bucket_by_length,
    examples=[([5, 90, 7, 80], 2), ([5, 90, 7], 2), ([6, 6, 9, 6], 3), ([4], 8), ([], 2)],
    draw=lambda rng: ([rng.randint(10, 19) for _ in range(rng.randint(1, 9))], rng.randint(1, 4)),
    run=_observe_buckets,
    mistakes=mistakes.for_bucket_by_length,
)

EXERCISES = strictly(CHOOSE_PAD_ID, LEFT_PAD, POSITION_IDS, BATCH_LOGITS, GREEDY_BATCH, CUT_REPLIES, BUCKET_BY_LENGTH)
