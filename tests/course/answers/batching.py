import itertools

import numpy
import torch
from torch.nn.utils.rnn import pad_sequence


def pad_id_by_branches(tokenizer, vocab_size):
    if tokenizer.pad_token_id in range(vocab_size):
        return tokenizer.pad_token_id
    if tokenizer.eos_token_id in range(vocab_size):
        return tokenizer.eos_token_id
    return 0


def pad_id_by_overwriting(tokenizer, vocab_size):
    choice = 0
    for name in ("eos_token_id", "pad_token_id"):
        if isinstance(token := getattr(tokenizer, name), int) and token < vocab_size:
            choice = token
    return choice


def pad_by_filling(prompts, pad_id):
    ids = torch.full((len(prompts), max(map(len, prompts))), pad_id)
    mask = torch.zeros_like(ids, dtype=torch.int32)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = torch.tensor(prompt), 1
    return ids, mask


def pad_with_torch(prompts, pad_id):
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id, padding_side="left")
    return ids, pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")


def position_ids(mask):
    return (mask.long().cumsum(1) - 1).masked_fill(mask == 0, mask.shape[1] - 1)


def positions_by_loop(mask):
    positions = mask.clone()
    for row in positions:
        row[row == 1] = torch.arange(int(row.sum()))
    return positions


def batch_logits(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, position_ids=position_ids(mask), logits_to_keep=1).logits[:, 0]


@torch.inference_mode()
def logits_with_own_positions(model, ids, mask):
    positions = mask.cumsum(-1) - mask
    return model.forward(ids, attention_mask=mask.bool(), position_ids=positions, use_cache=False)[0][:, -1, :]


def batch_with_lists(model, ids, mask, max_new_tokens, stop_ids, pad_id):
    done = [False] * len(ids)
    while max_new_tokens and not all(done):
        best = batch_logits(model, ids, mask).argmax(-1).tolist()
        tokens = [pad_id if over else token for over, token in zip(done, best, strict=True)]
        mask = torch.hstack([mask, torch.tensor([[int(not over)] for over in done])])
        ids = torch.hstack([ids, torch.tensor(tokens)[:, None]])
        done = [over or token in stop_ids for over, token in zip(done, tokens, strict=True)]
        max_new_tokens -= 1
    return ids


def batch_dropping_rows(model, ids, mask, max_new_tokens, stop_ids, pad_id):
    live = list(range(len(ids)))
    for _ in range(max_new_tokens):
        column = torch.full((len(ids), 1), pad_id)
        column[live, 0] = batch_logits(model, ids[live], mask[live]).argmax(-1)
        ids, mask = torch.cat([ids, column], 1), torch.nn.functional.pad(mask, (0, 1), value=1)
        if not (live := [row for row in live if column[row].item() not in stop_ids]):
            break
    return ids


def cut_with_takewhile(output, width, stop_ids):
    return [list(itertools.takewhile(lambda token: token not in stop_ids, row[width:])) for row in output.tolist()]


def cut_with_cumsum(output, width, stop_ids):
    replies = output[:, width:]
    ended = torch.isin(replies, torch.tensor(sorted(stop_ids))).cumsum(1) > 0
    return [reply[~over].tolist() for reply, over in zip(replies, ended, strict=True)]


def buckets_with_numpy(lengths, batch_size):
    order = numpy.argsort(lengths)[::-1]
    return [list(order[start : start + batch_size]) for start in range(0, len(order), batch_size)]


def buckets_one_by_one(lengths, batch_size):
    buckets = []
    for _, index in sorted(((length, index) for index, length in enumerate(lengths)), reverse=True):
        if not buckets or len(buckets[-1]) == batch_size:
            buckets.append([])
        buckets[-1].insert(0, index)
    return buckets


RIGHT = {
    "choose_pad_id": [pad_id_by_branches, pad_id_by_overwriting],
    "left_pad": [pad_by_filling, pad_with_torch],
    "position_ids": [position_ids, positions_by_loop],
    "batch_logits": [batch_logits, logits_with_own_positions],
    "greedy_batch": [batch_with_lists, batch_dropping_rows],
    "cut_replies": [cut_with_takewhile, cut_with_cumsum],
    "bucket_by_length": [buckets_with_numpy, buckets_one_by_one],
}
