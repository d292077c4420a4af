import statistics

import torch

from helpers.course.short_decoder import attend, rotate
from helpers.course.static_cache import StaticLayer


def seconds_by_ticks(action, repeats, clock, wait):
    ticks = []
    for _ in range(repeats + 1):
        action()
        wait()
        ticks.append(clock())
    return torch.tensor(ticks).diff().quantile(0.5).item()


def seconds_dropping_the_first(action, repeats, clock, wait):
    def once():
        start = clock()
        action()
        wait()
        return clock() - start

    return statistics.median([once() for _ in range(repeats + 1)][1:])


def bytes_by_name(model):
    named = model.named_parameters(remove_duplicate=False)
    return sum(weight.numel() * weight.element_size() for name, weight in named if "embed" not in name)


def bytes_by_config(model):
    return model.num_parameters(exclude_embeddings=not model.config.tie_word_embeddings) * model.dtype.itemsize


def limit_by_rates(weights, step_bytes, tokens, bandwidth, flops):
    return min(tokens * bandwidth / step_bytes, flops / weights / 2)


def limit_by_intensity(weights, step_bytes, tokens, bandwidth, flops):
    return min(flops, 2 * weights * tokens / step_bytes * bandwidth) / (2 * weights)


def attention_by_indexing(queries, keys, values, layer, frequencies):
    at = layer.positions
    layer.keys[:, :, at], layer.values[:, :, at] = rotate(keys, at, frequencies), values
    mask = at.unsqueeze(1) >= torch.arange(layer.keys.size(2))
    return attend(rotate(queries, at, frequencies), layer.keys, layer.values, mask)


def attention_by_scatter(queries, keys, values, layer, frequencies):
    at, slots = layer.positions, layer.keys.shape[2]
    layer.keys.scatter_(2, at[:, None].expand_as(keys), rotate(keys, at, frequencies))
    layer.values.scatter_(2, at[:, None].expand_as(keys), values)
    mask = torch.ones(slots, slots, dtype=torch.bool).tril()[at]
    return attend(rotate(queries, at, frequencies), layer.keys, layer.values, mask)


def step_by_filling(decoder, tokens, position, cache, end_id):
    chosen = decoder(tokens, [StaticLayer(*pair, position) for pair in cache]).argmax(-1)[:, None]
    return chosen.masked_fill(tokens == end_id, end_id), position + 1


def step_by_arithmetic(decoder, tokens, position, cache, end_id):
    chosen = decoder(tokens, [StaticLayer(*pair, position) for pair in cache]).topk(1).indices
    return end_id + (tokens != end_id) * (chosen - end_id), position.add(1)


RIGHT = {
    "median_seconds": [seconds_by_ticks, seconds_dropping_the_first],
    "bytes_read": [bytes_by_name, bytes_by_config],
    "speed_limit": [limit_by_rates, limit_by_intensity],
    "static_attention": [attention_by_indexing, attention_by_scatter],
    "decode_step": [step_by_filling, step_by_arithmetic],
}
