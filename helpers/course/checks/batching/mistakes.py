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
    """You skip a pad token whose id is 0. But 0 is a valid id, and the model Gemma pads with it. Python treats 0 as
    false, so test with `is not None`."""
    return choose_pad_id(SpecialIds(tokenizer.pad_token_id or None, tokenizer.eos_token_id), vocab_size)


@for_choose_pad_id("id past the embedding")
def _past_embedding(tokenizer: Any, vocab_size: int) -> int:
    """You accept an id equal to `vocab_size`, but the embedding's last row is `vocab_size - 1`. A pad token that was
    added to the tokenizer gets exactly that id, and the first padded batch would crash."""
    return choose_pad_id(tokenizer, vocab_size + 1)


@for_choose_pad_id("tokenizer changed")
def _tokenizer_changed(tokenizer: Any, vocab_size: int) -> int:
    """You changed the caller's tokenizer, which now pads with its end token. If the caller trains a model with that
    tokenizer, every end token can be ignored as padding, and the model forgets how to stop."""
    pad_id = choose_pad_id(tokenizer, vocab_size)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id
    return pad_id


@for_choose_pad_id("end token's id not tested")
def _end_trusted(tokenizer: Any, vocab_size: int) -> int:
    """You return the end token's id even when it is not below `vocab_size`. Like a pad token, an end token may have
    been added to the tokenizer and not to the embedding. The first padded batch would then crash."""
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
    """Your mask hides every token that equals the pad id, but some of those tokens are real. SmolLM2 pads with its end
    token, so the model would not see where any message ends. Build the mask from the prompts' lengths."""
    ids, _ = left_pad(prompts, pad_id)
    return ids, (ids != pad_id).long()


@for_left_pad("mask inverted")
def _inverted(prompts: list[list[int]], pad_id: int) -> Any:
    """transformers wants 1 for a real token and 0 for padding. Your mask would show the model only the padding."""
    ids, mask = left_pad(prompts, pad_id)
    return ids, 1 - mask


# position_ids

for_position_ids = Mistakes()


@for_position_ids("columns numbered")
def _columns(mask: Tensor) -> Tensor:
    """Your positions number the columns, and not the real tokens. GPT-2 would read a padded prompt as starting in the
    middle of a text, and answer differently in a batch than alone."""
    return torch.arange(mask.shape[-1]).expand_as(mask)


@for_position_ids("counted from 1")
def _from_one(mask: Tensor) -> Tensor:
    """Your first real token has position 1. GPT-2 was trained on texts that start at 0, so its replies would change."""
    return mask.cumsum(-1) * mask


@for_position_ids("padding taken to be on the left")
def _left_only(mask: Tensor) -> Tensor:
    """Your positions are right only when the padding is on the left. In a row that is padded on the right, as in
    training, several tokens would share position 0. Count the real tokens so far."""
    return position_ids(mask.sort().values)


# batch_logits

for_batch_logits = Mistakes()


@for_batch_logits("mask not passed")
def _no_mask(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The model reads the padding as part of the prompt, as it does when it gets no mask. The more padding a prompt
    has, the more its answer would change."""
    return model(ids, position_ids=position_ids(mask), attention_mask=torch.ones_like(mask)).logits[:, -1]


@for_batch_logits("positions not passed")
def _no_positions(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """Your logits are those that the model gives without `position_ids`, when it uses the column numbers as positions.
    Llama hides this bug, because it uses only the distances between positions. GPT-2 answers differently in a batch
    than alone."""
    return model(ids, attention_mask=mask).logits[:, -1]


@for_batch_logits("column found by length")
def _column_by_length(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """You read each row's logits from the column at its length minus 1. That is right for padding on the right. With
    padding on the left, every prompt ends in the last column, so you would continue a short prompt from its middle or
    from its padding."""
    logits = model(ids, attention_mask=mask, position_ids=position_ids(mask)).logits
    return logits[torch.arange(len(ids)), mask.sum(-1) - 1]


# greedy_batch

for_greedy_batch = Mistakes()


@for_greedy_batch("first to finish stops everyone")
def _any_stops_all(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """Your loop ends as soon as any row has finished. One short answer would cut off all the other answers."""
    for _ in range(limit):
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), append(mask, torch.ones_like(ids[:, 0]))
        if among(ids[:, -1], stop_ids).any():
            break
    return ids


@for_greedy_batch("finished rows go on talking")
def _go_on_talking(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """A finished row goes on generating while it waits for the others. A chat model would invent the user's next
    message. Write `pad_id` after a row's end token."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        ids, mask = greedy_batch(model, ids, mask, 1, set(), pad_id), append(mask, torch.ones_like(ids[:, 0]))
        finished, limit = finished | among(ids[:, -1], stop_ids), limit - 1
    return ids


@for_greedy_batch("finishing forgotten")
def _forgotten(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """A row counts as finished only while its newest token is a stop id, so after one pad token it starts to generate
    again. A row that has finished must stay finished."""
    finished = torch.zeros(len(ids), dtype=torch.bool)
    while limit and not finished.all():
        tokens = batch_logits(model, ids, mask).argmax(-1).masked_fill(finished, pad_id)
        ids, mask = append(ids, tokens), append(mask, torch.ones_like(tokens))
        finished, limit = among(tokens, stop_ids), limit - 1
    return ids


@for_greedy_batch("end token replaced by padding")
def _end_replaced(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """You write padding in place of each row's end token. The pad id can also be a real token, so nothing would show
    where a reply ends. Write the end token first, and then mark the row as finished."""
    reply = greedy_batch(model, ids, mask, limit, stop_ids, pad_id)[:, ids.shape[1] :]
    return torch.cat([ids, reply.masked_fill(among(reply, stop_ids), pad_id)], dim=1)


@for_greedy_batch("never stops")
def _never_stops(model: Any, ids: Tensor, mask: Tensor, limit: int, stop_ids: set[int], pad_id: int) -> Tensor:
    """Your loop never notices a stop id, so every row runs to the limit. One common cause: `token in stop_ids` is
    always False if `token` is a tensor. Convert it with `int`, or use `torch.isin`."""
    return greedy_batch(model, ids, mask, limit, set(), pad_id)


# cut_replies

for_cut_replies = Mistakes()


@for_cut_replies("stop id found in the prompt")
def _stop_in_prompt(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """A stop id in the prompt's columns empties the reply. A chat's prompt and its padding are full of end tokens, so
    every reply would be empty. Drop the first `width` columns before you search."""
    return [row[width:] for row in cut_replies(output, 0, stop_ids)]


@for_cut_replies("end tokens filtered out")
def _filtered(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """The end tokens are removed, and the tokens after them stay. Those tokens are padding, which would be decoded into
    the reply. Cut at the first end token."""
    return [[token for token in row if token not in stop_ids] for row in output[:, width:].tolist()]


@for_cut_replies("first in the set, not first in the row")
def _set_order(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You go through the set, and cut at the first stop id that occurs. Another stop id can come earlier in the row,
    and it then stays in the reply. Cut at the earliest stop id in the row."""
    rows = output[:, width:].tolist()
    return [row[: next((row.index(stop) for stop in stop_ids if stop in row), len(row))] for row in rows]


@for_cut_replies("never cut")
def _never_cut(output: Tensor, width: int, stop_ids: set[int]) -> list[list[int]]:
    """You never notice a stop id, so every reply keeps its end token and its padding. One common cause: `token in
    stop_ids` is always False if `token` is a tensor. Convert the row with `tolist` first."""
    return cut_replies(output, width, set())


# bucket_by_length

for_bucket_by_length = Mistakes()


def _chunks(order: list[int], size: int) -> list[list[int]]:
    return [order[start : start + size] for start in range(0, len(order), size)]


@for_bucket_by_length("not sorted")
def _as_they_came(lengths: list[int], batch_size: int) -> list[list[int]]:
    """You batch the prompts in their original order. A short prompt is then padded to the length of the longest prompt
    in its batch, which wastes work."""
    return _chunks(list(range(len(lengths))), batch_size)


@for_bucket_by_length("shortest first")
def _shortest_first(lengths: list[int], batch_size: int) -> list[list[int]]:
    """The shortest prompts come first. If the longest batch doesn't fit in memory, you would find out only at the end
    of the job."""
    return _chunks(sorted(range(len(lengths)), key=lengths.__getitem__), batch_size)


@for_bucket_by_length("equal lengths confused")
def _looked_up(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Prompts of equal length all get the index of the first such prompt, as they do from `lengths.index`. That prompt
    would be answered more than once, and the others never. Sort the indices themselves."""
    return _chunks([lengths.index(length) for length in sorted(lengths, reverse=True)], batch_size)
