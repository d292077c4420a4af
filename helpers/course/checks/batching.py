"""Lesson 02: batching with padding."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.course.checking import ANY, Case, Exercise, mistake, require, require_tensor
from helpers.course.checks import props
from helpers.decoding.padding import bucket_by_length, left_pad, position_ids

LLAMA, GPT2 = props.model("llama"), props.model("gpt2")


def _draw_prompts(rng: random.Random) -> list[list[int]]:
    return [props.token_ids(rng, longest=6) for _ in range(rng.randint(1, 4))]


# choose_pad_id


@dataclass
class SpecialIds:
    """As much of a tokenizer as choosing a pad id needs."""

    pad_token_id: int | None
    eos_token_id: int | None


def choose_pad_id(tokenizer: Any, vocab_size: int) -> int:
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token for token in candidates if token is not None and token < vocab_size), 0)


def _observe_choice(answer: Callable[..., Any], tokenizer: SpecialIds, vocab_size: int) -> dict[str, Any]:
    lent = replace(tokenizer)
    return {"result": answer(lent, vocab_size), "tokenizer afterwards": lent}


def _draw_special_ids(rng: random.Random) -> Case:
    size = rng.randint(10, 99)
    pad, eos = (rng.choice([None, 0, rng.randrange(size), size - 1, size]) for _ in range(2))
    return SpecialIds(pad, eos), size


@mistake("id 0 taken for missing")
def _zero_is_false(tokenizer: Any, vocab_size: int) -> int:
    """0 is a valid id, and it is false, so `or` and a bare `if` pass over it. Gemma's pad token has id 0.
    Test with `is not None`."""
    return choose_pad_id(SpecialIds(tokenizer.pad_token_id or None, tokenizer.eos_token_id), vocab_size)


@mistake("id past the embedding")
def _past_embedding(tokenizer: Any, vocab_size: int) -> int:
    """The model has rows for ids 0 to vocab_size - 1 only. A token added to the tokenizer afterwards has none: looking
    it up is an IndexError on a CPU, and on a GPU a device-side assert that ruins the process."""
    return choose_pad_id(tokenizer, vocab_size + 1)


@mistake("tokenizer changed")
def _tokenizer_changed(tokenizer: Any, vocab_size: int) -> int:
    """You wrote to the caller's tokenizer. If they go on to train with it, a collator that ignores padding will
    ignore every end token, and the model will unlearn how to stop."""
    pad_id = choose_pad_id(tokenizer, vocab_size)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id
    return pad_id


@mistake("no last resort")
def _no_last_resort(tokenizer: Any, vocab_size: int) -> Any:
    """With neither token usable you return None, and no tensor can be padded with that. Fall back on id 0."""
    usable = [token for token in vars(tokenizer).values() if token is not None and token < vocab_size]
    return usable[0] if usable else None


@mistake("end token's id not tested")
def _end_trusted(tokenizer: Any, vocab_size: int) -> int:
    """You test the pad token against `vocab_size`, and take the end token on trust. That can be added to a tokenizer
    afterwards too, and the first padded batch would crash."""
    pad = tokenizer.pad_token_id
    return pad if pad is not None and pad < vocab_size else tokenizer.eos_token_id or 0


CHOOSE_PAD_ID = Exercise(
    reference=choose_pad_id,
    examples=[
        (SpecialIds(pad, eos), 10)
        for pad, eos in [(3, 2), (None, 2), (0, 2), (10, 2), (None, None), (9, 2), (None, 10)]
    ],
    draw=_draw_special_ids,
    draws=40,
    run=_observe_choice,
    mistakes=[_zero_is_false, _past_embedding, _tokenizer_changed, _no_last_resort, _end_trusted],
)


# left_pad


def _observe_padding(answer: Callable[..., Any], prompts: list[list[int]], pad_id: int) -> dict[str, Any]:
    result = answer(prompts, pad_id)
    require(isinstance(result, tuple | list) and len(result) == 2, "Return two things: the ids, and then the mask.")
    return {"ids": result[0], "mask": result[1]}


def _draw_padding(rng: random.Random) -> Case:
    prompts = _draw_prompts(rng)
    return prompts, rng.choice([0, 31, prompts[0][0], prompts[-1][-1]])


@mistake("padded on the right")
def _on_the_right(prompts: list[list[int]], pad_id: int) -> Any:
    """The next token is read from the last column, and in your short rows that column is padding. The model would
    continue the padding, and not the prompt."""
    ids, mask = left_pad([prompt[::-1] for prompt in prompts], pad_id)
    return ids.flip(-1), mask.flip(-1)


@mistake("mask guessed from the ids")
def _mask_from_ids(prompts: list[list[int]], pad_id: int) -> Any:
    """You masked every token that equals the pad id, and some of those are real. SmolLM2 pads with the token that
    ends a turn, so it would no longer see where any message ends. Build the mask from the lengths."""
    ids, _ = left_pad(prompts, pad_id)
    return ids, (ids != pad_id).long()


@mistake("mask inverted")
def _inverted(prompts: list[list[int]], pad_id: int) -> Any:
    """transformers wants 1 for a real token and 0 for padding. Yours would show the model the padding alone."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, 1 - mask


@mistake("pad id ignored")
def _zeros(prompts: list[list[int]], pad_id: int) -> Any:
    """You padded with 0 whatever `pad_id` is. The mask hides that from the model, but in GPT-2 id 0 is "!", and it
    would show when the rows are decoded."""
    return left_pad(prompts, 0)


@mistake("float tensors")
def _floats(prompts: list[list[int]], pad_id: int) -> Any:
    """`torch.zeros` and `torch.ones` make floats unless told otherwise. Ids and positions are used as indices, so they
    and the mask that positions come from must be integers: pass `dtype=torch.long`."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, mask.float()


@mistake("mask padded on the right")
def _mask_flipped(prompts: list[list[int]], pad_id: int) -> Any:
    """The ids are padded on the left, and the mask on the right. The model would read the padding, and not the end
    of the question."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, mask.flip(-1)


LEFT_PAD = Exercise(
    reference=left_pad,
    examples=[([[5], [6, 7]], 9), ([[5, 2], [6, 2, 7]], 2), ([[4, 5, 6], [7], [8, 9]], 1), ([[5, 6]], 0)],
    draw=_draw_padding,
    run=_observe_padding,
    mistakes=[_on_the_right, _mask_from_ids, _inverted, _zeros, _floats, _mask_flipped],
    forbids=["PreTrainedTokenizerBase.pad"],
)


# position_ids


def _observe_positions(answer: Callable[..., Any], mask: Tensor) -> list[list[Any]]:
    positions = require_tensor(answer(mask.clone()), mask.shape)
    require(not positions.is_floating_point(), f"Positions are indices, so {positions.dtype} won't do: use integers.")
    outside = positions[(mask == 0) & ((positions < 0) | (positions >= mask.shape[-1]))].tolist()
    require(not outside, f"Padding was given a position that doesn't exist: {outside[:1]}.")
    rows = zip(positions.tolist(), mask.tolist(), strict=True)
    return [[position if real else ANY for position, real in zip(*row, strict=True)] for row in rows]


def _draw_mask(rng: random.Random) -> Case:
    _, mask = left_pad(_draw_prompts(rng), 0)
    return (mask if rng.random() < 0.7 else mask.flip(-1),)


@mistake("columns numbered")
def _columns(mask: Tensor) -> Tensor:
    """You numbered the columns, not the tokens. GPT-2 would read a padded prompt as starting in the middle of a text,
    and answer differently in a batch than alone."""
    return torch.arange(mask.shape[-1]).expand_as(mask)


@mistake("counted from 1")
def _from_one(mask: Tensor) -> Tensor:
    """Positions start at 0. GPT-2 treats position 0 specially, and every reply would change without it."""
    return mask.cumsum(-1) * mask


@mistake("negative positions")
def _negative(mask: Tensor) -> Tensor:
    """Padding gets position -1. It is masked later, but GPT-2 looks it up in a table first, and crashes."""
    return mask.cumsum(-1) - 1


@mistake("counted down the batch")
def _down_the_batch(mask: Tensor) -> Tensor:
    """You summed along the batch axis, so a token's position depends on the rows above it. Use `dim=-1`."""
    return position_ids(mask.T).T.clamp(max=mask.shape[-1] - 1)


@mistake("padding taken to be on the left")
def _left_only(mask: Tensor) -> Tensor:
    """You shift each row by its amount of padding, wherever that is. In a row that is padded on the right, as in
    training, several tokens would share position 0. Count the real tokens so far."""
    return position_ids(mask.sort().values)


POSITION_IDS = Exercise(
    reference=position_ids,
    examples=[
        (torch.tensor(mask),) for mask in ([[0, 0, 1, 1, 1]], [[1, 1, 1], [0, 1, 1]], [[1, 1, 0], [1, 1, 1]], [[1]])
    ],
    draw=_draw_mask,
    run=_observe_positions,
    note="(. = padding, which may have any position from 0 to seq - 1)",
    mistakes=[_columns, _from_one, _negative, _down_the_batch, _left_only],
)


# batch_logits


def batch_logits(
    model: Any, ids: Int[Tensor, "batch seq"], mask: Int[Tensor, "batch seq"]
) -> Float[Tensor, "batch vocab"]:
    with torch.no_grad():
        return model(ids, attention_mask=mask, position_ids=position_ids(mask)).logits[:, -1]


def _observe_one_pass(answer: Callable[..., Any], model: Any, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    with props.recording(model, most=25) as fed:
        return {"logits": answer(model, ids, mask), "forward passes": len(fed)}


@mistake("mask not passed")
def _no_mask(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The model never got the mask, so it read the padding as part of the prompt. The shorter a prompt is than its
    neighbours, the more its answer would change."""
    return model(ids, position_ids=position_ids(mask), attention_mask=torch.ones_like(mask)).logits[:, -1]


@mistake("positions not passed")
def _no_positions(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """Given no positions, the model numbers the columns. Llama uses only the distances between positions, and hides
    this bug. GPT-2 doesn't, and answers differently in a batch than alone."""
    return model(ids, attention_mask=mask).logits[:, -1]


@mistake("neither mask nor positions")
def _ids_only(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You passed the ids alone. To the model, the padding is now the opening of the prompt."""
    return model(ids).logits[:, -1]


@mistake("one pass a row")
def _row_by_row(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The logits are right, but you ran each row by itself. The weights are read once for every row, so the batch
    saves nothing."""
    return torch.cat([batch_logits(model, ids[None, row], mask[None, row]) for row in range(len(ids))])


@mistake("positions made from the ids")
def _positions_of_ids(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You gave `position_ids` the ids, and it takes the mask. With real ids the positions would run into the
    thousands, past the end of GPT-2's table."""
    return model(ids, attention_mask=mask, position_ids=position_ids(ids)).logits[:, -1]


@mistake("column found by length")
def _column_by_length(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You read each row at its length minus 1, which suits padding on the right. Here every prompt ends in the last
    column, so a short one would be continued from its middle, or from its padding."""
    logits = model(ids, attention_mask=mask, position_ids=position_ids(mask)).logits
    return logits[torch.arange(len(ids)), mask.sum(-1) - 1]


BATCH_LOGITS = Exercise(
    reference=batch_logits,
    examples=[
        (model, *left_pad(prompts, 0)) for prompts in ([[5], [6, 7]], [[4, 0, 6], [7]]) for model in (GPT2, LLAMA)
    ],
    draw=lambda rng: (props.any_model(rng), *left_pad(*_draw_padding(rng))),
    run=_observe_one_pass,
    mistakes=[_no_mask, _no_positions, _ids_only, _row_by_row, _positions_of_ids, _column_by_length],
    uses=["position_ids"],
    forbids=["GenerationMixin.generate"],
)


# greedy_batch


def greedy_batch(
    model: Any,
    ids: Int[Tensor, "batch seq"],
    mask: Int[Tensor, "batch seq"],
    max_new_tokens: int,
    stop_ids: set[int],
    pad_id: int,
) -> Int[Tensor, "batch longer"]:
    finished = torch.zeros(len(ids), dtype=torch.bool)
    for _ in range(max_new_tokens):
        tokens = batch_logits(model, ids, mask).argmax(dim=-1).masked_fill(finished, pad_id)
        ids, mask = _append(ids, tokens), _append(mask, torch.ones_like(tokens))
        finished |= _among(tokens, stop_ids)
        if finished.all():
            break
    return ids


def _append(grid: Tensor, column: Tensor) -> Tensor:
    return torch.cat([grid, column[:, None]], dim=1)


def _among(tokens: Tensor, stop_ids: set[int]) -> Tensor:
    return torch.isin(tokens, torch.tensor(list(stop_ids), dtype=torch.long))


def _observe_batch(answer: Callable[..., Any], model: Any, *rest: Any) -> dict[str, Any]:
    with props.recording(model, most=25) as fed:
        return {"result": answer(model, *rest), "forward passes": len(fed)}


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


@mistake("first to finish stops everyone")
def _any_stops_all(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You ended the loop when *any* row finished. One short answer would cut off all the others."""
    for _ in range(limit):
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), _append(mask, torch.ones_like(ids[:, 0]))
        if _among(ids[:, -1], stop_ids).any():
            break
    return ids


@mistake("finished rows go on talking")
def _go_on_talking(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """A finished row kept generating while it waited for the others. A chat model would go on to invent the user's
    next message. Write `pad_id` there."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), _append(mask, torch.ones_like(ids[:, 0]))
        finished, limit = finished | _among(ids[:, -1], stop_ids), limit - 1
    return ids


@mistake("finishing forgotten")
def _forgotten(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You work out `finished` afresh from the newest token, so after one pad token a finished row wakes up again.
    Accumulate it: `finished |= ...`."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        tokens = batch_logits(model, ids, mask).argmax(-1).masked_fill(finished, pad_id)
        ids, mask = _append(ids, tokens), _append(mask, torch.ones_like(tokens))
        finished, limit = _among(tokens, stop_ids), limit - 1
    return ids


@mistake("runs on when all have finished")
def _runs_on(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """Every row had finished, and you went on to the limit. A batch of one-word answers would take as long as a
    batch of essays."""
    output = greedy_batch(model, ids, mask, limit, stop_ids, pad_id)
    while output.shape[1] < ids.shape[1] + limit:
        batch_logits(model, ids, mask)
        output = _append(output, torch.full((len(ids),), pad_id))
    return output


@mistake("end token replaced by padding")
def _end_replaced(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You marked the row finished before writing its end token, so padding took its place. Nothing would show where
    the reply ends, since the pad id can be a real token."""
    reply = greedy_batch(model, ids, mask, limit, stop_ids, pad_id)[:, ids.shape[1] :]
    return torch.cat([ids, reply.masked_fill(_among(reply, stop_ids), pad_id)], dim=1)


@mistake("mask guessed from the ids")
def _mask_rebuilt(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You rebuild the mask from the pad id at each step, and a real token can have that id. A chat model would lose
    sight of where its messages end. Add a column of ones to the mask that you were given."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        ids = _append(ids, batch_logits(model, ids, mask).argmax(-1).masked_fill(finished, pad_id))
        mask, finished, limit = (ids != pad_id).long(), finished | _among(ids[:, -1], stop_ids), limit - 1
    return ids


@mistake("never stops")
def _never_stops(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """No stop id is ever noticed. If your token is a tensor, `token in stop_ids` is always False, because a set
    finds tensors by identity. Every row would run to the limit."""
    return greedy_batch(model, ids, mask, limit, set(), pad_id)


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
    run=_observe_batch,
    shown=_show_batch,
    mistakes=[_any_stops_all, _go_on_talking, _forgotten, _runs_on, _end_replaced, _mask_rebuilt, _never_stops],
    uses=["position_ids", "batch_logits"],
    forbids=["GenerationMixin.generate"],
)


# cut_replies


def cut_replies(output: Int[Tensor, "batch longer"], width: int, stop_ids: set[int]) -> list[list[int]]:
    rows = output[:, width:].tolist()
    return [row[: next((i for i, token in enumerate(row) if token in stop_ids), len(row))] for row in rows]


def _draw_output(rng: random.Random) -> Case:
    width, steps = rng.randint(1, 4), rng.randint(1, 5)
    output = torch.randint(7, (rng.randint(1, 3), width + steps), generator=props.generator(rng))
    return output, width, set(rng.sample(range(7), rng.randint(0, 2)))


@mistake("stop id found in the prompt")
def _stop_in_prompt(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You looked for the end token in the whole row. A chat's prompt is full of them, and so is its padding, so every
    reply would come back empty. Drop the first `width` columns first."""
    return [row[width:] for row in cut_replies(output, 0, stop_ids)]


@mistake("end tokens filtered out")
def _filtered(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You removed the end tokens, and kept what follows them. That is padding, and it would be decoded into the
    reply. Cut at the first one."""
    return [[token for token in row if token not in stop_ids] for row in output[:, width:].tolist()]


@mistake("end token kept")
def _end_kept(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You cut after the end token, and not before it. Users would see `<|im_end|>` after every answer."""
    replies = cut_replies(output, width, stop_ids)
    return [output[row, width : width + len(reply) + 1].tolist() for row, reply in enumerate(replies)]


@mistake("unfinished rows emptied")
def _argmax_of_nothing(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """A row with no end token came back empty: the argmax of all False is 0. The longest answers, which ran to the
    limit, would be the ones lost."""
    return [row[: _among(row, stop_ids).int().argmax()].tolist() for row in output[:, width:]]


@mistake("first in the set, not first in the row")
def _set_order(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You cut at the first stop id of the set that occurs. If that one is also the padding, the end token that the
    model really said stays in the reply."""
    rows = output[:, width:].tolist()
    return [row[: next((row.index(stop) for stop in stop_ids if stop in row), len(row))] for row in rows]


@mistake("never cut")
def _never_cut(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """No stop id is ever noticed. If your token is a tensor, `token in stop_ids` is always False, because a set
    finds tensors by identity. Every reply would trail its end token and padding. Call `tolist` first."""
    return cut_replies(output, width, set())


CUT_REPLIES = Exercise(
    reference=cut_replies,
    examples=[
        (torch.tensor([[5, 6, 2, 0, 0]]), 1, {2}),
        (torch.tensor([[2, 5, 6, 2], [4, 5, 6, 7]]), 2, {2}),
        (torch.tensor([[5, 3, 0, 0], [5, 6, 2, 3], [5, 0, 6, 7]]), 1, {2, 3}),
        (torch.tensor([[5, 6, 3, 2]]), 1, {2, 3}),
    ],
    draw=_draw_output,
    mistakes=[_stop_in_prompt, _filtered, _end_kept, _argmax_of_nothing, _set_order, _never_cut],
)


# bucket_by_length


def _observe_buckets(answer: Callable[..., Any], lengths: list[int], batch_size: int) -> dict[str, Any]:
    buckets = answer(list(lengths), batch_size)
    require(isinstance(buckets, list | tuple), "Return a list of batches, each a list of indices.")
    used = sorted(int(index) for bucket in buckets for index in bucket)
    require(set(used) <= set(range(len(lengths))), f"Some of these are not indices into `lengths`: {buckets}.")
    require(len(used) <= len(lengths), f"Your batches overlap: {buckets}. Does your `range` step by `batch_size`?")
    grouped = [sorted((lengths[index] for index in bucket), reverse=True) for bucket in buckets]
    return {"lengths, by batch": grouped, "indices, sorted": used}


def _chunks(order: list[int], size: int) -> list[list[int]]:
    return [order[start : start + size] for start in range(0, len(order), size)]


@mistake("not sorted")
def _as_they_came(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You batched the prompts as they came. Every short prompt is padded to its longest neighbour."""
    return _chunks(list(range(len(lengths))), batch_size)


@mistake("shortest first")
def _shortest_first(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You put the shortest first. If the longest batch doesn't fit in memory, you would find out at the very end."""
    return _chunks(sorted(range(len(lengths)), key=lengths.__getitem__), batch_size)


@mistake("last batch dropped")
def _remainder_dropped(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You kept only full batches. Training can afford that; here some prompts would never get an answer."""
    return [bucket for bucket in bucket_by_length(lengths, batch_size) if len(bucket) == batch_size]


@mistake("equal lengths confused")
def _looked_up(lengths: list[int], batch_size: int) -> list[list[int]]:
    """`lengths.index` finds the first prompt of a length every time, so it is answered twice and its twin never.
    Sort the indices themselves."""
    return _chunks([lengths.index(length) for length in sorted(lengths, reverse=True)], batch_size)


@mistake("batches evened out")
def _evened(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You shared the prompts out evenly, as `array_split` does. Every batch but the last should be full."""
    buckets = bucket_by_length(lengths, batch_size)
    order = torch.tensor([index for bucket in buckets for index in bucket])
    return [part.tolist() for part in order.tensor_split(len(buckets))] if buckets else []


BUCKET_BY_LENGTH = Exercise(
    reference=bucket_by_length,
    examples=[([5, 90, 7, 80], 2), ([5, 90, 7], 2), ([6, 6, 9, 6], 3), ([4], 8), ([], 2)],
    draw=lambda rng: ([rng.randint(10, 19) for _ in range(rng.randint(1, 9))], rng.randint(1, 4)),
    run=_observe_buckets,
    mistakes=[_as_they_came, _shortest_first, _remainder_dropped, _looked_up, _evened],
)

EXERCISES = [CHOOSE_PAD_ID, LEFT_PAD, POSITION_IDS, BATCH_LOGITS, GREEDY_BATCH, CUT_REPLIES, BUCKET_BY_LENGTH]
