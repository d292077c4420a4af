import torch

from helpers.course.short_decoder import LayerCache


def reusable_prefix(cached, prompt):
    return [*(old == new for old, new in zip(cached, prompt[:-1], strict=False)), False].index(False)


def prefix_by_shrinking(cached, prompt):
    prefix = prompt[:-1]
    while cached[: len(prefix)] != prefix:
        prefix.pop()
    return len(prefix)


def crop_cache(cache, length):
    for layer in cache:
        layer.keys = layer.keys[..., :length, :].clone()
        layer.values = layer.values[..., :length, :].clone()


def crop_by_replacing(cache, length):
    cache[:] = [LayerCache(layer.keys.narrow(2, 0, length), layer.values.narrow(2, 0, length)) for layer in cache]


def catch_up(decoder, cache, cached_ids, ids):
    cached_ids[:] = ids[: reusable_prefix(cached_ids, ids)]
    crop_cache(cache, len(cached_ids))
    logits = decoder(torch.tensor(ids)[None, len(cached_ids) :], cache)
    cached_ids[:] = ids
    return logits.squeeze(0)


def catch_up_or_start_afresh(decoder, cache, cached_ids, ids):
    keep = reusable_prefix(cached_ids, ids)
    crop_cache(cache, keep)
    cached_ids[:] = ids
    try:
        return decoder(torch.tensor([ids[keep:]]), cache)[-1]
    except BaseException:
        cached_ids.clear()
        raise


def reply_by_catching_up(decoder, tokenizer, cache, cached_ids, prompt, max_new_tokens, stop):
    ids = tokenizer(prompt)["input_ids"]
    start, text = len(ids), ""
    for _ in range(max_new_tokens):
        ids.append(catch_up(decoder, cache, cached_ids, ids).argmax().item())
        text = tokenizer.decode(ids[start:], skip_special_tokens=True)
        if stop in text or ids[-1] == tokenizer.eos_token_id:
            break
    return text.split(stop)[0]


def reply_by_prefill_and_decode(decoder, tokenizer, cache, cached_ids, prompt, max_new_tokens, stop):
    logits, reply = catch_up(decoder, cache, cached_ids, tokenizer.encode(prompt)), []
    while (token := int(logits.argmax())) != tokenizer.eos_token_id:
        reply.append(token)
        text = tokenizer.decode(reply)
        if stop in text:
            return text[: text.index(stop)]
        if len(reply) == max_new_tokens:
            break
        logits = decoder(torch.tensor([[token]]), cache)
        cached_ids.append(token)
    return tokenizer.decode(reply)


def first_kept_by_queue(lengths, budget):
    window = []
    for length in lengths:
        if sum(window) + length > budget:
            while window and (sum(window) > budget / 2 or sum(window) + length > budget):
                window.pop(0)
        window.append(length)
    return len(lengths) - len(window)


def first_kept_by_recursion(lengths, budget):
    if len(lengths) == 1:
        return 0
    start, newest = first_kept_by_recursion(lengths[:-1], budget), len(lengths) - 1
    if sum(lengths[start:]) <= budget:
        return start
    fits = (i for i in range(start, newest) if 2 * sum(lengths[i:-1]) <= budget and sum(lengths[i:]) <= budget)
    return min(fits, default=newest)


RIGHT = {
    "reusable_prefix": [reusable_prefix, prefix_by_shrinking],
    "crop_cache": [crop_cache, crop_by_replacing],
    "catch_up": [catch_up, catch_up_or_start_afresh],
    "chat_reply": [reply_by_catching_up, reply_by_prefill_and_decode],
    "first_kept_turn": [first_kept_by_queue, first_kept_by_recursion],
}
