"""Other right answers to lesson 16."""

import math

import torch
from torch.nn import functional as F

from helpers.quant.gptq.packing import unpack


def softmax_number_by_number(scores, tile_size):
    maximum, total = scores[0], scores.new_zeros(())
    for score in scores:
        higher = max(maximum, score)
        total = total * math.exp(maximum - higher) + math.exp(score - higher)
        maximum = higher
    return maximum, total


def softmax_by_logs_from_the_end(scores, tile_size):
    maximum = log_total = torch.tensor(-math.inf)
    for start in reversed(range(0, len(scores), tile_size)):
        tile = scores[torch.arange(start, min(start + tile_size, len(scores)))]
        print(scores)
        maximum = torch.cat([tile, maximum[None]]).max()
        log_total = torch.logaddexp(log_total, tile.logsumexp(0))
    return maximum, (log_total - maximum).exp()


def attention_as_a_running_average(queries, keys, values, tile_size):
    result, log_total = torch.zeros_like(queries), torch.full((len(queries), 1), -math.inf)
    for k, v in zip(keys.split(tile_size), values.split(tile_size), strict=True):
        own = (queries @ k.T * queries.shape[1] ** -0.5).logsumexp(dim=1, keepdim=True)
        log_total = torch.logaddexp(log_total, own)
        result = result.lerp(
            F.scaled_dot_product_attention(queries[None], k[None], v[None])[0], (own - log_total).exp()
        )
    return result


def attention_by_broadcasting_in_place(queries, keys, values, tile_size):
    maximum, total = keys.new_full((len(queries), 1), -1e30), keys.new_zeros(len(queries), 1)
    weighted, columns = torch.zeros(queries.shape, dtype=torch.float64).type_as(values), keys.T
    for start in range(0, keys.shape[0], tile_size):
        scores = (queries[:, :, None] * columns[:, start : start + tile_size]).sum(1) / math.sqrt(keys.size(1))
        higher = torch.max(maximum, scores.max(1, keepdim=True).values)
        powers = torch.exp(scores - higher)
        total.mul_((maximum - higher).exp()).add_(powers.sum(1, keepdim=True))
        weighted *= (maximum - higher).exp()
        weighted += torch.einsum("ht,td->hd", powers, values[start : start + tile_size])
        maximum = higher
    return weighted / total


def nothing_yet(queries):
    return torch.full([len(queries)], -math.inf), torch.zeros(len(queries)), torch.zeros(queries.shape)


def with_more(summary, scores, values):
    maximum, total, weighted = summary
    higher = maximum.maximum(scores.amax(1))
    old, new = (maximum - higher).exp(), (scores.T - higher).exp()
    return higher, total * old + new.sum(0), (weighted.T * old + values.T @ new).T


def paged_with_masks(queries, key_pool, value_pool, table, length, block_size):
    summary = nothing_yet(queries)
    key_blocks, value_blocks = (pool.view(-1, block_size, pool.shape[1]) for pool in (key_pool, value_pool))
    for entry in range(math.ceil(length / block_size)):
        unused = entry * block_size + torch.arange(block_size) >= length
        scores = (queries @ key_blocks[table[entry]].T / math.sqrt(queries.shape[1])).masked_fill(unused, -math.inf)
        summary = with_more(summary, scores, value_blocks[table[entry]].masked_fill(unused[:, None], 0))
    return summary


def paged_by_slot_numbers(queries, key_pool, value_pool, table, length, block_size):
    summary, positions = nothing_yet(queries), torch.arange(length)
    slots = torch.tensor(table)[positions // block_size] * block_size + positions % block_size
    for tile in slots.split(block_size) if length else []:
        scores = queries @ key_pool.index_select(0, tile).T / queries.shape[1] ** 0.5
        summary = with_more(summary, scores, value_pool[tile.tolist()])
    return summary


def merge_by_softmax(maxima, totals, weighted):
    shares = maxima.softmax(dim=0)
    return torch.einsum("sh,shd->hd", shares, weighted) / (shares * totals).sum(0).unsqueeze(1)


def merge_the_results(maxima, totals, weighted):
    results = (weighted / totals[..., None]).nan_to_num()
    return (results * (maxima + totals.log()).softmax(dim=0)[..., None]).sum(0)


def product_field_by_field(x, qweight, zeros, scales, group_size):
    result = 0
    for word in range(len(qweight)):
        group = 8 * word // group_size
        for field in range(8):
            codes = (qweight[word] >> 4 * field) & 15
            result = result + torch.outer(x[:, 8 * word + field], (codes - zeros[group]) * scales[group])
    return result


def product_scaled_afterwards(x, qweight, zeros, scales, group_size):
    inputs, words, offsets = x.split(group_size, dim=1), qweight.chunk(len(scales)), zeros.float() * scales
    products = [part @ unpack(tile, 4).float() for part, tile in zip(inputs, words, strict=True)]
    sums = torch.stack([part.sum(1) for part in inputs], dim=1)
    return sum(product * scale for product, scale in zip(products, scales, strict=True)) - sums @ offsets


RIGHT = {
    "online_softmax": [softmax_number_by_number, softmax_by_logs_from_the_end],
    "tiled_attention": [attention_as_a_running_average, attention_by_broadcasting_in_place],
    "paged_attention": [paged_with_masks, paged_by_slot_numbers],
    "merge_splits": [merge_by_softmax, merge_the_results],
    "int4_product": [product_field_by_field, product_scaled_afterwards],
}

# Kernels, as edits to the solutions' cells.

OLD_TOTAL, OLD_SUM = "total = total * correction", "weighted = weighted * correction[:, None]"
HIDE = 'scores = tl.where(is_token[None, :], scores, -float("inf"))'
BLOCK = "block = tl.load(table_ptr + start // BLOCK_SIZE)"
LOAD_VALUES = "tl.load(values_ptr + offsets, mask=is_token[:, None], other=0.0)"
FIELDS = "words[:, None, :] >> shifts[None, :, None]"

RIGHT_KERNELS = {
    "softmax_kernel": [
        {'other=-float("inf")': "other=-1e30"},
        {"start in range(0, seq, TILE)": "turn in range(tl.cdiv(seq, TILE))", "start + tl": "turn * TILE + tl"},
    ],
    "attention_kernel": [
        {HIDE: "scores += tl.where(is_token, 0.0, -1e30)[None, :]"},
        {"tl.dot(queries, tl.trans(keys))": "tl.sum(queries[:, None, :] * keys[None, :, :], axis=2)"},
    ],
    "paged_kernel": [
        {BLOCK: "block = tl.load(table_ptr + (start + tl.arange(0, BLOCK_SIZE)) // BLOCK_SIZE)"},
        {LOAD_VALUES: "tl.where(is_token[:, None], tl.load(values_ptr + offsets), 0.0)"},
    ],
    "merge_kernel": [
        {'other=-float("inf")': "other=-1e30"},
        {"tl.exp(maxima - tl.max(maxima, axis=0))": "tl.exp2((maxima - maxima.max()) * 1.442695)"},
    ],
    "product_kernel": [
        {"result += tl.dot(x, weights)": "result += tl.dot(x, (codes - zeros).to(tl.float32)) * scales"},
        {
            "tl.reshape(fields, [GROUP_SIZE, TILE])": (
                "(tl.load(qweight_ptr + members[:, None] // 8 * outputs + columns) >> members[:, None] % 8 * 4) & 15"
            )
        },
    ],
}

WRONG_KERNELS = {
    "softmax_kernel": {
        "old total not corrected": {OLD_TOTAL: "total = total"},
        "each tile's own maximum": {"tl.maximum(maximum, tl.max(tile, axis=0))": "tl.max(tile, axis=0)"},
        "total is NaN from the first tile on": {"maximum - new_maximum)": "new_maximum - maximum)"},
        "missing scores loaded as 0": {'other=-float("inf")': "other=0.0"},
        "the first tile every time": {"start + tl.arange": "tl.arange"},
        "read out of bounds": {', mask=offsets < seq, other=-float("inf")': ""},
    },
    "attention_kernel": {
        "weighted sum not corrected": {OLD_SUM: "weighted = weighted"},
        "nothing corrected": {OLD_SUM: "weighted = weighted", OLD_TOTAL: "total = total"},
        "scores not scaled": {" * scale": ""},
        "missing keys not hidden": {HIDE: ""},
        "masked load without other": {LOAD_VALUES: "tl.load(values_ptr + offsets, mask=is_token[:, None])"},
    },
    "paged_kernel": {
        "table ignored": {BLOCK: "block = start // BLOCK_SIZE"},
        "block number used as a slot": {"block * BLOCK_SIZE": "block"},
        "unused slots read": {HIDE: "", ", mask=is_token[:, None], other=0.0": ""},
        "short last block dropped": {"range(0, length,": "range(0, length // BLOCK_SIZE * BLOCK_SIZE,"},
        "slots compared with the length": {"start + tl.arange(0, BLOCK_SIZE) < length": "slots < length"},
        "unused values multiplied by 0": {LOAD_VALUES: "tl.load(values_ptr + offsets)"},
        "missing keys not hidden": {HIDE: ""},
    },
    "merge_kernel": {
        "splits not corrected": {"totals * corrections": "totals", " * corrections[:, None]": ""},
        "totals not corrected": {"totals * corrections": "totals"},
        "no maximum subtracted": {" - tl.max(maxima, axis=0)": ""},
        "splits and heads swapped": {"* heads + head": "+ head * splits"},
        "missing maxima loaded as 0": {'other=-float("inf")': "other=0.0"},
    },
    "product_kernel": {
        "zero points ignored": {" - zeros[None, :]": ""},
        "highest field first": {"4 * tl.arange(0, 8)": "28 - 4 * tl.arange(0, 8)"},
        "only the last group counts": {"result += ": "result = "},
        "shifted by fields, and not by bits": {"4 * tl.arange(0, 8)": "tl.arange(0, 8)"},
        "higher fields left in": {" & 15": ""},
        "group 0's scales for every group": {"scales_ptr + group * outputs": "scales_ptr"},
        "group 0's scales and zero points for every group": {" + group * outputs": ""},
        "fields on the wrong axis": {FIELDS: "words[None, :, :] >> shifts[:, None, None]"},
    },
}
