import copy
from collections import deque

import torch

from helpers.course.checks.your_engine.reference import borrow_cache, packed_logits
from helpers.course.engine import (
    cached_attention,
    crop_cache,
    cut_at_stop,
    first_kept_turn,
    reusable_prefix,
    safe_to_show,
)


def attention_by_slices(queries, keys, values, rows, frequencies):
    result, start = torch.empty_like(queries), 0
    for cache, count in rows:
        place = slice(start, start := start + count)
        result[:, :, place] = cached_attention(*(x[:, :, place] for x in (queries, keys, values)), cache, frequencies)
    return result


def attention_by_recursion(queries, keys, values, rows, frequencies):
    if not rows:
        return queries
    (cache, count), *others = rows
    first = cached_attention(*(x[..., :count, :] for x in (queries, keys, values)), cache, frequencies)
    rest = attention_by_recursion(*(x[..., count:, :] for x in (queries, keys, values)), others, frequencies)
    return torch.cat([first, rest], dim=-2)


def logits_by_loop(decoder, requests):
    ids, after, layers = [], [], [[] for _ in requests[0].cache]
    for request in requests:
        ids += request.unfed
        after.append(len(ids) - 1)
        for rows, cache in zip(layers, request.cache, strict=True):
            rows.append((cache, len(request.unfed)))
    logits = decoder(torch.tensor([ids]), layers, after=after)
    for request in requests:
        request.cached_ids.extend(request.unfed)
    return logits.squeeze(0)


def logits_by_tensors(decoder, requests):
    pieces = [torch.tensor(request.tokens[len(request.cached_ids) :]) for request in requests]
    counts = torch.tensor([len(piece) for piece in pieces])
    layers = [
        [(request.cache[layer], len(piece)) for request, piece in zip(requests, pieces, strict=True)]
        for layer in range(len(decoder.new_cache()))
    ]
    logits = decoder(torch.cat(pieces)[None], layers, counts.cumsum(0) - 1)[0]
    for request in requests:
        request.cached_ids[:] = request.prompt + request.reply
    return logits


def borrow_by_copying(decoder, request, kept):
    lender = max(kept, key=lambda other: reusable_prefix(other.cached_ids, request.tokens), default=None)
    request.cache = copy.deepcopy(lender.cache) if lender else decoder.new_cache()
    if lender:
        request.cached_ids = lender.cached_ids[: reusable_prefix(lender.cached_ids, request.tokens)]
        crop_cache(request.cache, len(request.cached_ids))
    return request


def borrow_by_slicing(decoder, request, kept):
    request.cache = decoder.new_cache()
    for other in reversed(kept):
        if (shared := reusable_prefix(other.cached_ids, request.prompt)) >= len(request.cached_ids):
            request.cached_ids[:] = request.prompt[:shared]
            for own, theirs in zip(request.cache, other.cache, strict=True):
                own.keys, own.values = theirs.keys[:, :, :shared], theirs.values[:, :, :shared]


def serve_with_a_queue(decoder, requests, kept, batch_size, stop_ids):
    waiting, running = deque(requests), []
    while waiting or running:
        if waiting and len(running) < batch_size:
            borrow_cache(decoder, waiting[0], kept)
            kept += [waiting[0]]
            running.append(waiting.popleft())
        tokens = [request.choose(row) for request, row in zip(running, packed_logits(decoder, running), strict=True)]
        said = [(request, token) for request, token in zip(running, tokens, strict=True) if token not in stop_ids]
        for request, token in said:
            request.reply = [*request.reply, token]
        yield from said
        running = [request for request, _ in said if len(request.reply) < request.max_new_tokens]


def serve_by_index(decoder, requests, kept, batch_size, stop_ids):
    admitted, done = 0, set()
    while len(done) < len(requests):
        if admitted < len(requests) and admitted - len(done) < batch_size:
            borrow_cache(decoder, requests[admitted], list(kept))
            kept.append(requests[admitted])
            admitted += 1
        running = [request for request in requests[:admitted] if request not in done]
        logits = packed_logits(decoder, running)
        for index, request in enumerate(running):
            if (token := request.choose(logits[index])) not in stop_ids:
                request.reply.append(token)
                yield [request, token]
            if token in stop_ids or len(request.reply) >= request.max_new_tokens:
                done.add(request)


def stream_by_count(tokenizer, tokens, stops):
    ids, sent = [], 0
    for token in tokens:
        ids.append(token)
        text, stopped = cut_at_stop(tokenizer.decode(ids), stops)
        ready = text if stopped else safe_to_show(text.rstrip("\ufffd"), stops)
        if len(ready) > sent:
            yield ready[sent:]
            sent = len(ready)
        if stopped:
            return
    yield tokenizer.decode(ids)[sent:]


def stream_by_letters(tokenizer, tokens, stops):
    ids, screen, text, stopped = [], "", "", False
    while not stopped and (token := next(tokens, None)) is not None:
        text, stopped = cut_at_stop(tokenizer.decode(ids := [*ids, token]), stops)
        for letter in safe_to_show(text.rstrip("\ufffd"), stops)[len(screen) :]:
            screen += letter
            yield letter
    yield from text.removeprefix(screen)


def send_by_turns(messages, text, encode, complete, budget):
    turns = [list(pair) for pair in zip(messages[1::2], messages[2::2], strict=True)]
    turns.append([{"role": "user", "content": text}])
    kept = turns[first_kept_turn([len(encode(turn)) for turn in turns], budget) :]
    reply = complete(encode([messages[0], *(message for turn in kept for message in turn)]))
    messages.extend([*turns[-1], {"role": "assistant", "content": reply}])
    return reply


def send_and_undo(messages, text, encode, complete, budget):
    messages.append({"role": "user", "content": text})
    try:
        lengths = [len(encode(messages[index : index + 2])) for index in range(1, len(messages), 2)]
        reply = complete(encode(messages[:1] + messages[1 + 2 * first_kept_turn(lengths, budget) :]))
    except BaseException:
        messages.pop()
        raise
    messages.append({"role": "assistant", "content": reply})
    return reply


RIGHT = {
    "packed_attention": [attention_by_slices, attention_by_recursion],
    "packed_logits": [logits_by_loop, logits_by_tensors],
    "borrow_cache": [borrow_by_copying, borrow_by_slicing],
    "serve": [serve_with_a_queue, serve_by_index],
    "stream_text": [stream_by_count, stream_by_letters],
    "send": [send_by_turns, send_and_undo],
}
