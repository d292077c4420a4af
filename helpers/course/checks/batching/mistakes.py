"""Lesson 02's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.batching.props import SpecialIds
from helpers.course.checks.batching.reference import (
    among,
    append,
    batch_logits,
    bucket_by_length,
    choose_pad_id,
    cut_replies,
    greedy_batch,
    left_pad,
    position_ids,
)

# choose_pad_id

for_choose_pad_id = Mistakes()


@for_choose_pad_id("id 0 taken for missing")
def _zero_is_false(tokenizer: Any, vocab_size: int) -> int:
    """0 is a valid id, and it is false, so `or` and a bare `if` pass over it. Gemma's pad token has id 0.
    Test with `is not None`."""
    return choose_pad_id(SpecialIds(tokenizer.pad_token_id or None, tokenizer.eos_token_id), vocab_size)


@for_choose_pad_id("id past the embedding")
def _past_embedding(tokenizer: Any, vocab_size: int) -> int:
    """The model has rows for ids 0 to vocab_size - 1 only. A token added to the tokenizer afterwards has none: looking
    it up is an IndexError on a CPU, and on a GPU a device-side assert that ruins the process."""
    return choose_pad_id(tokenizer, vocab_size + 1)


@for_choose_pad_id("tokenizer changed")
def _tokenizer_changed(tokenizer: Any, vocab_size: int) -> int:
    """You wrote to the caller's tokenizer. If they go on to train with it, a collator that ignores padding will
    ignore every end token, and the model will unlearn how to stop."""
    pad_id = choose_pad_id(tokenizer, vocab_size)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id
    return pad_id


@for_choose_pad_id("no last resort")
def _no_last_resort(tokenizer: Any, vocab_size: int) -> Any:
    """With neither token usable you return None, and no tensor can be padded with that. Fall back on id 0."""
    usable = [token for token in vars(tokenizer).values() if token is not None and token < vocab_size]
    return usable[0] if usable else None


@for_choose_pad_id("end token's id not tested")
def _end_trusted(tokenizer: Any, vocab_size: int) -> int:
    """You test the pad token against `vocab_size`, and take the end token on trust. That can be added to a tokenizer
    afterwards too, and the first padded batch would crash."""
    pad = tokenizer.pad_token_id
    return pad if pad is not None and pad < vocab_size else tokenizer.eos_token_id or 0


# left_pad

for_left_pad = Mistakes()


@for_left_pad("padded on the right")
def _on_the_right(prompts: list[list[int]], pad_id: int) -> Any:
    """The next token is read from the last column, and in your short rows that column is padding. The model would
    continue the padding, and not the prompt."""
    ids, mask = left_pad([prompt[::-1] for prompt in prompts], pad_id)
    return ids.flip(-1), mask.flip(-1)


@for_left_pad("mask guessed from the ids")
def _mask_from_ids(prompts: list[list[int]], pad_id: int) -> Any:
    """You masked every token that equals the pad id, and some of those are real. SmolLM2 pads with the token that
    ends a turn, so it would no longer see where any message ends. Build the mask from the lengths."""
    ids, _ = left_pad(prompts, pad_id)
    return ids, (ids != pad_id).long()


@for_left_pad("mask inverted")
def _inverted(prompts: list[list[int]], pad_id: int) -> Any:
    """transformers wants 1 for a real token and 0 for padding. Yours would show the model the padding alone."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, 1 - mask


@for_left_pad("pad id ignored")
def _zeros(prompts: list[list[int]], pad_id: int) -> Any:
    """You padded with 0 whatever `pad_id` is. The mask hides that from the model, but in GPT-2 id 0 is "!", and it
    would show when the rows are decoded."""
    return left_pad(prompts, 0)


@for_left_pad("float tensors")
def _floats(prompts: list[list[int]], pad_id: int) -> Any:
    """`torch.zeros` and `torch.ones` make floats unless told otherwise. Ids and positions are used as indices, so they
    and the mask that positions come from must be integers: pass `dtype=torch.long`."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, mask.float()


@for_left_pad("mask padded on the right")
def _mask_flipped(prompts: list[list[int]], pad_id: int) -> Any:
    """The ids are padded on the left, and the mask on the right. The model would read the padding, and not the end
    of the question."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, mask.flip(-1)


# position_ids

for_position_ids = Mistakes()


@for_position_ids("columns numbered")
def _columns(mask: Tensor) -> Tensor:
    """You numbered the columns, not the tokens. GPT-2 would read a padded prompt as starting in the middle of a text,
    and answer differently in a batch than alone."""
    return torch.arange(mask.shape[-1]).expand_as(mask)


@for_position_ids("counted from 1")
def _from_one(mask: Tensor) -> Tensor:
    """Positions start at 0. GPT-2 treats position 0 specially, and every reply would change without it."""
    return mask.cumsum(-1) * mask


@for_position_ids("negative positions")
def _negative(mask: Tensor) -> Tensor:
    """Padding gets position -1. It is masked later, but GPT-2 looks it up in a table first, and crashes."""
    return mask.cumsum(-1) - 1


@for_position_ids("counted down the batch")
def _down_the_batch(mask: Tensor) -> Tensor:
    """You summed along the batch axis, so a token's position depends on the rows above it. Use `dim=-1`."""
    return position_ids(mask.T).T.clamp(max=mask.shape[-1] - 1)


@for_position_ids("padding taken to be on the left")
def _left_only(mask: Tensor) -> Tensor:
    """You shift each row by its amount of padding, wherever that is. In a row that is padded on the right, as in
    training, several tokens would share position 0. Count the real tokens so far."""
    return position_ids(mask.sort().values)


# batch_logits

for_batch_logits = Mistakes()


@for_batch_logits("mask not passed")
def _no_mask(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The model never got the mask, so it read the padding as part of the prompt. The shorter a prompt is than its
    neighbours, the more its answer would change."""
    return model(ids, position_ids=position_ids(mask), attention_mask=torch.ones_like(mask)).logits[:, -1]


@for_batch_logits("positions not passed")
def _no_positions(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """Given no positions, the model numbers the columns. Llama uses only the distances between positions, and hides
    this bug. GPT-2 doesn't, and answers differently in a batch than alone."""
    return model(ids, attention_mask=mask).logits[:, -1]


@for_batch_logits("neither mask nor positions")
def _ids_only(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You passed the ids alone. To the model, the padding is now the opening of the prompt."""
    return model(ids).logits[:, -1]


@for_batch_logits("one pass a row")
def _row_by_row(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The logits are right, but you ran each row by itself. The weights are read once for every row, so the batch
    saves nothing."""
    return torch.cat([batch_logits(model, ids[None, row], mask[None, row]) for row in range(len(ids))])


@for_batch_logits("positions made from the ids")
def _positions_of_ids(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You gave `position_ids` the ids, and it takes the mask. With real ids the positions would run into the
    thousands, past the end of GPT-2's table."""
    return model(ids, attention_mask=mask, position_ids=position_ids(ids)).logits[:, -1]


@for_batch_logits("column found by length")
def _column_by_length(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You read each row at its length minus 1, which suits padding on the right. Here every prompt ends in the last
    column, so a short one would be continued from its middle, or from its padding."""
    logits = model(ids, attention_mask=mask, position_ids=position_ids(mask)).logits
    return logits[torch.arange(len(ids)), mask.sum(-1) - 1]


# greedy_batch

for_greedy_batch = Mistakes()


@for_greedy_batch("first to finish stops everyone")
def _any_stops_all(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You ended the loop when *any* row finished. One short answer would cut off all the others."""
    for _ in range(limit):
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), append(mask, torch.ones_like(ids[:, 0]))
        if among(ids[:, -1], stop_ids).any():
            break
    return ids


@for_greedy_batch("finished rows go on talking")
def _go_on_talking(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """A finished row kept generating while it waited for the others. A chat model would go on to invent the user's
    next message. Write `pad_id` there."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), append(mask, torch.ones_like(ids[:, 0]))
        finished, limit = finished | among(ids[:, -1], stop_ids), limit - 1
    return ids


@for_greedy_batch("finishing forgotten")
def _forgotten(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You work out `finished` afresh from the newest token, so after one pad token a finished row wakes up again.
    Accumulate it: `finished |= ...`."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        tokens = batch_logits(model, ids, mask).argmax(-1).masked_fill(finished, pad_id)
        ids, mask = append(ids, tokens), append(mask, torch.ones_like(tokens))
        finished, limit = among(tokens, stop_ids), limit - 1
    return ids


@for_greedy_batch("runs on when all have finished")
def _runs_on(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """Every row had finished, and you went on to the limit. A batch of one-word answers would take as long as a
    batch of essays."""
    output = greedy_batch(model, ids, mask, limit, stop_ids, pad_id)
    while output.shape[1] < ids.shape[1] + limit:
        batch_logits(model, ids, mask)
        output = append(output, torch.full((len(ids),), pad_id))
    return output


@for_greedy_batch("end token replaced by padding")
def _end_replaced(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You marked the row finished before writing its end token, so padding took its place. Nothing would show where
    the reply ends, since the pad id can be a real token."""
    reply = greedy_batch(model, ids, mask, limit, stop_ids, pad_id)[:, ids.shape[1] :]
    return torch.cat([ids, reply.masked_fill(among(reply, stop_ids), pad_id)], dim=1)


@for_greedy_batch("mask guessed from the ids")
def _mask_rebuilt(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You rebuild the mask from the pad id at each step, and a real token can have that id. A chat model would lose
    sight of where its messages end. Add a column of ones to the mask that you were given."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        ids = append(ids, batch_logits(model, ids, mask).argmax(-1).masked_fill(finished, pad_id))
        mask, finished, limit = (ids != pad_id).long(), finished | among(ids[:, -1], stop_ids), limit - 1
    return ids


@for_greedy_batch("never stops")
def _never_stops(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """No stop id is ever noticed. If your token is a tensor, `token in stop_ids` is always False, because a set
    finds tensors by identity. Every row would run to the limit."""
    return greedy_batch(model, ids, mask, limit, set(), pad_id)


# cut_replies

for_cut_replies = Mistakes()


@for_cut_replies("stop id found in the prompt")
def _stop_in_prompt(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You looked for the end token in the whole row. A chat's prompt is full of them, and so is its padding, so every
    reply would come back empty. Drop the first `width` columns first."""
    return [row[width:] for row in cut_replies(output, 0, stop_ids)]


@for_cut_replies("end tokens filtered out")
def _filtered(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You removed the end tokens, and kept what follows them. That is padding, and it would be decoded into the
    reply. Cut at the first one."""
    return [[token for token in row if token not in stop_ids] for row in output[:, width:].tolist()]


@for_cut_replies("end token kept")
def _end_kept(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You cut after the end token, and not before it. Users would see `<|im_end|>` after every answer."""
    replies = cut_replies(output, width, stop_ids)
    return [output[row, width : width + len(reply) + 1].tolist() for row, reply in enumerate(replies)]


@for_cut_replies("unfinished rows emptied")
def _argmax_of_nothing(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """A row with no end token came back empty: the argmax of all False is 0. The longest answers, which ran to the
    limit, would be the ones lost."""
    return [row[: among(row, stop_ids).int().argmax()].tolist() for row in output[:, width:]]


@for_cut_replies("first in the set, not first in the row")
def _set_order(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You cut at the first stop id of the set that occurs. If that one is also the padding, the end token that the
    model really said stays in the reply."""
    rows = output[:, width:].tolist()
    return [row[: next((row.index(stop) for stop in stop_ids if stop in row), len(row))] for row in rows]


@for_cut_replies("never cut")
def _never_cut(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """No stop id is ever noticed. If your token is a tensor, `token in stop_ids` is always False, because a set
    finds tensors by identity. Every reply would trail its end token and padding. Call `tolist` first."""
    return cut_replies(output, width, set())


# bucket_by_length

for_bucket_by_length = Mistakes()


def _chunks(order: list[int], size: int) -> list[list[int]]:
    return [order[start : start + size] for start in range(0, len(order), size)]


@for_bucket_by_length("not sorted")
def _as_they_came(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You batched the prompts as they came. Every short prompt is padded to its longest neighbour."""
    return _chunks(list(range(len(lengths))), batch_size)


@for_bucket_by_length("shortest first")
def _shortest_first(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You put the shortest first. If the longest batch doesn't fit in memory, you would find out at the very end."""
    return _chunks(sorted(range(len(lengths)), key=lengths.__getitem__), batch_size)


@for_bucket_by_length("last batch dropped")
def _remainder_dropped(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You kept only full batches. Training can afford that; here some prompts would never get an answer."""
    return [bucket for bucket in bucket_by_length(lengths, batch_size) if len(bucket) == batch_size]


@for_bucket_by_length("equal lengths confused")
def _looked_up(lengths: list[int], batch_size: int) -> list[list[int]]:
    """`lengths.index` finds the first prompt of a length every time, so it is answered twice and its twin never.
    Sort the indices themselves."""
    return _chunks([lengths.index(length) for length in sorted(lengths, reverse=True)], batch_size)


@for_bucket_by_length("batches evened out")
def _evened(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You shared the prompts out evenly, as `array_split` does. Every batch but the last should be full."""
    buckets = bucket_by_length(lengths, batch_size)
    order = torch.tensor([index for bucket in buckets for index in bucket])
    return [part.tolist() for part in order.tensor_split(len(buckets))] if buckets else []
