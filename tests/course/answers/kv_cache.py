import math

import torch


def rotate(x, positions, frequencies):
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
    half = x.size(-1) // 2
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


def rotate_as_complex_numbers(x, positions, frequencies):
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * positions[:, None] * frequencies.double())
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def causal_mask(cached, new):
    return torch.ones(new, cached + new).tril(diagonal=cached).bool()


def mask_by_lists(cached, new):
    return torch.tensor([[key <= cached + row for key in range(cached + new)] for row in range(new)])


def attend(queries, keys, values, mask):
    group = queries.size(1) // keys.size(1)
    scores = torch.einsum("bhqd,bhkd->bhqk", queries, keys.repeat_interleave(group, 1)) * queries.size(-1) ** -0.5
    return torch.where(mask, scores, -1e9).softmax(-1) @ values.repeat_interleave(group, 1)


def attend_head_by_head(queries, keys, values, mask):
    result = torch.empty_like(queries)
    for head in range(queries.shape[1]):
        shared = head * keys.shape[1] // queries.shape[1]
        weights = (queries[:, head] @ keys[:, shared].mT / math.sqrt(keys.shape[-1])).exp() * mask
        result[:, head] = weights / weights.sum(-1, keepdim=True) @ values[:, shared]
    return result


def cached_with_own_parts(queries, keys, values, cache, frequencies):
    start, new = cache.values.size(-2), keys.size(-2)
    queries, keys = (rotate(x, start + torch.arange(new), frequencies) for x in (queries, keys))
    cache.keys, cache.values = torch.cat((cache.keys, keys), -2), torch.cat((cache.values, values), -2)
    return attend(queries, cache.keys, cache.values, causal_mask(start, new))


def cached_token_by_token(queries, keys, values, cache, frequencies):
    results = []
    for query, key, value in zip(*(x.split(1, dim=2) for x in (queries, keys, values)), strict=True):
        position = torch.tensor([cache.keys.shape[2]])
        cache.keys = torch.cat([cache.keys, rotate(key, position, frequencies)], 2)
        cache.values = torch.cat([cache.values, value], 2)
        query = rotate(query, position, frequencies)
        results.append(
            torch.nn.functional.scaled_dot_product_attention(query, cache.keys, cache.values, enable_gqa=True)
        )
    return torch.cat(results, 2)


def prefill_then_decode(decoder, prompt, max_new_tokens):
    cache = decoder.new_cache()
    reply = [decoder(torch.tensor([prompt]), cache)[0].argmax().item()]
    for _ in range(max_new_tokens - 1):
        reply.append(decoder(torch.tensor([[reply[-1]]]), cache)[0].argmax().item())
    return reply


@torch.inference_mode()
def generate_on_tensors(decoder, prompt, max_new_tokens):
    cache, pieces = decoder.new_cache(batch=1), [torch.tensor(prompt)[None]]
    while len(pieces) <= max_new_tokens:
        pieces.append(decoder.forward(pieces[-1], cache=cache).argmax(-1, keepdim=True))
    return torch.cat(pieces[1:], 1)[0].tolist()


def bytes_by_share(config, tokens, batch, dtype):
    heads = config["num_attention_heads"]
    kv_heads = int(config.get("multi_query", False)) or config.get("num_key_value_heads") or heads
    width = config["hidden_size"] / heads * kv_heads
    return int(width * 2 * config["num_hidden_layers"] * tokens * batch * torch.empty(0, dtype=dtype).element_size())


def bytes_of_a_meta_tensor(config, tokens, batch, dtype):
    kv_heads = heads = config["num_attention_heads"]
    if "num_key_value_heads" in config:
        kv_heads = config["num_key_value_heads"]
    if config.get("multi_query"):
        kv_heads = 1
    shape = (config["num_hidden_layers"], 2, batch, kv_heads, tokens, config["hidden_size"] // heads)
    return torch.empty(shape, dtype=dtype, device="meta").nbytes


RIGHT = {
    "rotate": [rotate, rotate_as_complex_numbers],
    "causal_mask": [causal_mask, mask_by_lists],
    "attend": [attend, attend_head_by_head],
    "cached_attention": [cached_with_own_parts, cached_token_by_token],
    "generate_cached": [prefill_then_decode, generate_on_tensors],
    "cache_bytes": [bytes_by_share, bytes_of_a_meta_tensor],
}
