"""Lesson 14: your engine."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.course.checking import Case, Exercise, mistake, require
from helpers.course.checks import props
from helpers.course.checks.kv_cache import DECODER, generate_cached, is_clear_cut, noise
from helpers.course.engine import (
    Request,
    cached_attention,
    crop_cache,
    cut_at_stop,
    first_kept_turn,
    greedy,
    reusable_prefix,
    safe_to_show,
)
from helpers.course.packed_decoder import Rows, packed_attention
from helpers.course.short_decoder import LayerCache, ShortDecoder
from helpers.course.tiny import plain_tokenizer

Messages = list[dict[str, str]]
LENT = [LayerCache, Request, ShortDecoder]
Joining = functools.partial(
    Exercise,
    borrows=[cached_attention, reusable_prefix, crop_cache, first_kept_turn, cut_at_stop, safe_to_show],
    lends=LENT,
)


def _request(prompt: list[int], cached: int, reply: Sequence[int] = ()) -> Request:
    """A request whose first `cached` tokens have been fed."""
    request = Request(prompt, 9, reply=list(reply), cache=DECODER.new_cache())
    request.cached_ids = request.tokens[:cached]
    if cached:
        DECODER(torch.tensor([request.cached_ids]), request.cache)
    return request


def _lengths(cache: list[LayerCache]) -> list[int]:
    return [layer.keys.shape[2] for layer in cache]


def _pulled(stream: Any, most: int) -> Iterator[Any]:
    require(isinstance(stream, Iterator), "It should be a generator, so that the caller needn't wait: use `yield`.")
    yield from islice(stream, most)
    require(not list(islice(stream, 1)), f"It has yielded {most} times, and was stopped. Does the loop end?")


# packed_attention


def _observe_packing(answer: Callable[..., Any], cached: list[int], counts: list[int], heads: int) -> dict[str, Any]:
    rng, kv_heads = random.Random(str(cached + counts)), max(1, heads // 2)
    queries, keys, values = (noise(rng, 1, number, sum(counts), 2) for number in (heads, kv_heads, kv_heads))
    caches = [LayerCache(noise(rng, 1, kv_heads, held, 2), noise(rng, 1, kv_heads, held, 2)) for held in cached]
    result = answer(queries, keys, values, list(zip(caches, counts, strict=True)), torch.tensor([0.5]))
    return {"result": result, "tokens in each cache afterwards": _lengths(caches)}


def _draw_packing(rng: random.Random) -> Case:
    rows = range(rng.randint(1, 4))
    return [rng.randint(0, 4) for _ in rows], [rng.randint(1, 3) for _ in rows], rng.choice([1, 2, 4])


def _attend_to(places: Iterable[slice], queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, turn: Tensor) -> Any:
    return [
        cached_attention(queries[:, :, place], keys[:, :, place], values[:, :, place], cache, turn)
        for place, (cache, _) in zip(places, rows, strict=True)
    ]


@mistake("rows not separated")
def _one_text(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You treated the whole pack as one text. Each request would read the tokens of those packed before it, so one
    user's question would leak into another's answer."""
    return cached_attention(queries, keys, values, rows[0][0], frequencies)


@mistake("every row starts at 0")
def _no_offset(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You gave every row the first tokens of the pack. A row starts where the one before it ends. Only the first
    request would get a sensible reply."""
    return torch.cat(_attend_to([slice(count) for _, count in rows], queries, keys, values, rows, frequencies), dim=2)


@mistake("starts not added up")
def _last_count_only(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You start each row at the count of the row before, and not at the total of all before. Two requests would
    work, and a third would be handed its neighbour's tokens."""
    counts = [count for _, count in rows]
    places = [slice(start, start + count) for start, count in zip([0, *counts], counts, strict=False)]
    return torch.cat(_attend_to(places, queries, keys, values, rows, frequencies), dim=2)


@mistake("equal pieces")
def _equal_pieces(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You cut the pack into equal pieces. That holds while every request decodes, and fails at the first step in
    which a prompt is packed beside them."""
    sizes = [piece.shape[2] for piece in queries.chunk(len(rows), dim=2)]
    resized = [(cache, size) for (cache, _), size in zip(rows, sizes, strict=False)]
    return packed_attention(queries, keys, values, resized, frequencies)


@mistake("joined on the wrong axis")
def _joined_as_batch(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You joined the results along the batch's axis or the heads'. The rest of the model expects the pack as it came,
    one text long: join along axis 2."""
    counts = [count for _, count in rows]
    return torch.cat(packed_attention(queries, keys, values, rows, frequencies).split(counts, dim=2))


@mistake("cut on the wrong axis")
def _cut_by_head(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You sliced axis 1, which counts heads. Tokens lie along axis 2: `queries[:, :, start:end]`."""
    ends = accumulate(count for _, count in rows)
    pieces = [
        ([x[:, end - n : end] for x in (queries, keys, values)], c) for (c, n), end in zip(rows, ends, strict=True)
    ]
    return torch.cat([cached_attention(q, k, v, cache, frequencies) for (q, k, v), cache in pieces], dim=2)


@mistake("only the queries cut")
def _whole_keys(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """You gave each row the keys and values of the whole pack. Its cache would take in other requests' tokens: cut
    all three alike."""
    pieces = zip(queries.split([count for _, count in rows], dim=2), rows, strict=True)
    return torch.cat([cached_attention(q, keys, values, cache, frequencies) for q, (cache, _) in pieces], dim=2)


@mistake("count taken for an end")
def _count_as_end(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """A row's number is how many tokens it has, and not where they end. Its part is `start : start + count`."""
    counts = [count for _, count in rows]
    return torch.cat(
        _attend_to(map(slice, accumulate([0, *counts]), counts), queries, keys, values, rows, frequencies), dim=2
    )


PACKED_ATTENTION = Joining(
    reference=packed_attention,
    examples=[([2, 1], [1, 1], 1), ([2, 0], [1, 3], 1), ([1, 3, 0], [1, 1, 2], 1), ([0], [2], 4)],
    draw=_draw_packing,
    run=_observe_packing,
    shown=lambda cached, counts, heads: {"tokens in each cache": cached, "counts": counts, "heads": heads},
    mistakes=[
        *(_one_text, _no_offset, _last_count_only, _equal_pieces, _joined_as_batch),
        *(_cut_by_head, _whole_keys, _count_as_end),
    ],
)


def _checked_attention(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """Say what is wrong with a pack, before it fails deep inside the decoder."""
    require(
        queries.ndim == 4 and len(queries) == 1, "`ids` should have shape [1, pack]: one row, with every token in it."
    )
    form = "`layers[i]` should list a pair for each request: its `cache[i]`, and the number of its unfed tokens."
    require(isinstance(rows, Sequence), form)
    require(all(isinstance(row, tuple | list) and isinstance(row[0], LayerCache) for row in rows), form)
    counts, pack = [int(count) for _, count in rows], queries.shape[2]
    require(sum(counts) == pack, f"{form} Your counts are {counts}, for a pack of {pack}.")
    require(all(counts), "A request was run with nothing to feed. At each step, every one must get a token or retire.")
    return packed_attention(queries, keys, values, rows, frequencies)


PACKED = ShortDecoder(DECODER.model, _checked_attention)


# packed_logits


def packed_logits(decoder: ShortDecoder, requests: list[Request]) -> Float[Tensor, "request vocab"]:
    ends = accumulate(len(request.unfed) for request in requests)
    logits = _feed(decoder, requests, [end - 1 for end in ends])
    for request in requests:
        request.cached_ids = request.tokens
    return logits


def _feed(decoder: ShortDecoder, requests: list[Request], after: list[int]) -> Float[Tensor, "request vocab"]:
    ids, counts = [token for request in requests for token in request.unfed], [len(r.unfed) for r in requests]
    layers = [list(zip(caches, counts, strict=True)) for caches in zip(*(r.cache for r in requests), strict=True)]
    return decoder(torch.tensor([ids]), layers, after)[0]


class _CtrlC(KeyboardInterrupt):
    """Ours, so that a learner's real Ctrl-C still stops a check."""


def _observe_pass(answer: Callable[..., Any], specs: list[Case], interrupted: bool) -> dict[str, Any]:
    def press_ctrl_c(*_: Any) -> None:
        raise _CtrlC

    requests = [_request(*spec) for spec in specs]
    if interrupted:
        with PACKED.model.model.layers[-1].input_layernorm.register_forward_pre_hook(press_ctrl_c), suppress(_CtrlC):
            answer(PACKED, list(requests))
        return {"cached_ids after the Ctrl-C": [request.cached_ids for request in requests]}
    with props.recording(PACKED.model) as fed:
        logits = answer(PACKED, list(requests))
    return {
        "logits": logits,
        "tokens fed in each pass": [shape[-1] for shape in fed],
        "cached_ids afterwards": [request.cached_ids for request in requests],
        "tokens in each cache": [_lengths(request.cache) for request in requests],
    }


def _show_pass(specs: list[Case], interrupted: bool) -> dict[str, Any]:
    tokens = [prompt + reply for prompt, _, reply in specs]
    inputs = {"tokens": tokens, "cached_ids": [ids[: spec[1]] for ids, spec in zip(tokens, specs, strict=True)]}
    return inputs | ({"(the decoder)": "is cut short by Ctrl-C"} if interrupted else {})


def _draw_pass(rng: random.Random) -> Case:
    specs = []
    for _ in range(rng.randint(1, 4)):
        prompt, reply = props.token_ids(rng, 1, 5), props.token_ids(rng, 0, 2)
        specs.append((prompt, len(prompt + reply) - 1 if reply else rng.randrange(len(prompt)), reply))
    return specs, rng.random() < 0.15


def _reading_after(places: Callable[[list[int]], Iterable[int]], decoder: ShortDecoder, requests: list[Request]) -> Any:
    logits = _feed(decoder, requests, list(places([len(request.unfed) for request in requests])))
    for request in requests:
        request.cached_ids = request.tokens
    return logits


@mistake("right, but saves nothing")
def _pass_each(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The logits are right, but you made a pass for each request. Every pass reads all the weights, and sharing that
    reading is the whole gain of a batch."""
    return torch.cat([packed_logits(decoder, [request]) for request in requests])


@mistake("places counted within each request")
def _not_accumulated(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """Your `after` counts from the start of each request, and the decoder counts from the start of the pack. Every
    request would go on with the first one's text."""
    return _reading_after(lambda counts: [count - 1 for count in counts], decoder, requests)


@mistake("first token read, not last")
def _at_starts(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You read the logits after each request's first new token. In decode that is the last too, but after a prompt
    the reply would open with a guess at the prompt's second word."""
    return _reading_after(lambda counts: accumulate(counts[:-1], initial=0), decoder, requests)


@mistake("one place too far")
def _past_the_end(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """A running total of the counts is where the next request starts. The last token is one place before that."""
    return _reading_after(accumulate, decoder, requests)


@mistake("cached_ids not updated")
def _unrecorded(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The caches have grown, and `cached_ids` doesn't say so. The next step would feed the same tokens again, and the
    model would read its prompt twice."""
    return packed_logits(decoder, [Request(r.tokens, 1, cache=r.cache, cached_ids=r.cached_ids) for r in requests])


@mistake("ids recorded too soon")
def _recorded_early(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You recorded the ids before the decoder had computed them. After a Ctrl-C, a later request would borrow keys
    that were never made."""
    copies = [Request(r.tokens, 1, cache=r.cache, cached_ids=r.cached_ids) for r in requests]
    for request in requests:
        request.cached_ids = request.tokens
    return packed_logits(decoder, copies)


def _recording(ids: list[list[int]], decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    logits = packed_logits(decoder, requests)
    for request, recorded in zip(requests, ids, strict=True):
        request.cached_ids = list(recorded)
    return logits


@mistake("only the new ids recorded")
def _new_ids_only(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """You replaced `cached_ids` with the tokens just fed. The cache still holds the earlier ones too, and the next
    step would feed them again."""
    return _recording([request.unfed for request in requests], decoder, requests)


@mistake("only the prompt recorded")
def _prompt_only(decoder: ShortDecoder, requests: list[Request]) -> Tensor:
    """The cache holds the reply so far as well as the prompt, and your `cached_ids` doesn't. Every step would feed
    the whole reply again."""
    return _recording([request.prompt for request in requests], decoder, requests)


PACKED_LOGITS = Joining(
    reference=packed_logits,
    examples=[
        ([([3, 7], 2, [5]), ([4, 1, 9], 0, [])], False),
        ([([3, 7, 2], 1, []), ([4], 1, [6]), ([8, 8], 0, [])], False),
        ([([3, 7], 0, [])], False),
        ([([3, 7], 2, [5]), ([4, 1], 0, [])], True),
    ],
    draw=_draw_pass,
    run=_observe_pass,
    shown=_show_pass,
    mistakes=[
        *(_pass_each, _not_accumulated, _at_starts, _past_the_end, _unrecorded),
        *(_recorded_early, _new_ids_only, _prompt_only),
    ],
)


# borrow_cache


def borrow_cache(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    lender, shared = _best_lender(decoder, request, kept)
    _take(request, [LayerCache(layer.keys, layer.values) for layer in lender.cache], shared)


def _best_lender(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> tuple[Request, int]:
    nobody = Request([], 0, cache=decoder.new_cache())
    offers = [(other, reusable_prefix(other.cached_ids, request.prompt)) for other in (nobody, *kept)]
    return max(offers, key=lambda offer: offer[1])


def _take(request: Request, cache: list[LayerCache], shared: int) -> None:
    crop_cache(cache, shared)
    request.cache, request.cached_ids = cache, request.prompt[:shared]


def _observe_borrowing(answer: Callable[..., Any], prompt: list[int], specs: list[Case]) -> dict[str, Any]:
    request, kept = Request(prompt, 9), deque(_request(*spec) for spec in specs)
    lenders = list(kept)
    answer(PACKED, request, kept)
    require(request.cache is not None, "`request.cache` is None. `crop_cache` changes its list, and returns nothing.")
    require(len(request.cache) == 2, "`request.cache` should have an entry for each layer, even with nothing borrowed.")
    seen = {"cached_ids": list(request.cached_ids), "tokens in each layer": _lengths(request.cache)}
    logits = DECODER(torch.tensor([prompt[request.cache[0].keys.shape[2] :] or prompt[-1:]]), request.cache)
    request.cached_ids += request.unfed
    return seen | {
        "logits, once the rest is fed": logits[0],
        "kept cached_ids, after that": [other.cached_ids for other in lenders],
        "tokens in the kept caches, after that": [_lengths(other.cache) for other in lenders],
    }


def _show_borrowing(prompt: list[int], specs: list[Case]) -> dict[str, Any]:
    kept = [_request(*spec) for spec in specs]
    return {"prompt": prompt, "kept tokens": [r.tokens for r in kept], "kept cached_ids": [r.cached_ids for r in kept]}


def _draw_borrowing(rng: random.Random) -> Case:
    prompt, specs = props.token_ids(rng, 2, 7), []
    for _ in range(rng.randint(0, 3)):
        tokens = prompt[: rng.randint(0, len(prompt))] + props.token_ids(rng, 2, 3)
        split = rng.randint(1, len(tokens) - 1)
        specs.append((tokens[:split], rng.choice([len(tokens) - 1, rng.randint(0, split)]), tokens[split:]))
    return prompt, specs


@mistake("cache taken, not borrowed")
def _same_layers(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """The two requests hold the same `LayerCache` objects; a new list is not enough. Cropping yours crops the
    lender's, and from then on both would write into one cache. Make a new `LayerCache` for each layer."""
    lender, shared = _best_lender(decoder, request, kept)
    _take(request, list(lender.cache), shared)


@mistake("never cropped")
def _uncropped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You took all of the lender's cache, with the part that differs. The model would read somebody else's question
    before this one."""
    lender, shared = _best_lender(decoder, request, kept)
    request.cache = [LayerCache(layer.keys, layer.values) for layer in lender.cache]
    request.cached_ids = request.prompt[:shared]


@mistake("cached_ids not set")
def _not_listed(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """The cache is right, but `cached_ids` is still empty. The whole prompt would be fed on top of its own start."""
    borrow_cache(decoder, request, kept)
    request.cached_ids = []


@mistake("first lender, not the best")
def _first_offer(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You borrow from the first request that shares anything. All chats share their first few tokens, so a long chat
    would get its system message back, and compute its whole history again."""
    borrow_cache(decoder, request, [r for r in kept if reusable_prefix(r.cached_ids, request.prompt)][:1])


@mistake("newest lender, not the best")
def _last_offer(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You borrow from the last request that shares anything. With two users taking turns, each would be offered the
    other's cache, and compute their own history again."""
    borrow_cache(decoder, request, [r for r in kept if reusable_prefix(r.cached_ids, request.prompt)][-1:])


@mistake("tokens compared, not cached_ids")
def _by_tokens(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You compared with all of the lender's tokens. Its last was chosen and never fed, so the cache lacks it. A
    chat's next turn would skip that token, and read a reply with its last word missing."""
    borrow_cache(decoder, request, [Request([], 0, cache=other.cache, cached_ids=other.tokens) for other in kept])


@mistake("prompts compared, not cached_ids")
def _by_prompts(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You compared with the lender's prompt. Its cache holds its reply too, which the next turn of a chat repeats,
    so every reply would be computed twice."""
    borrow_cache(decoder, request, [Request([], 0, cache=other.cache, cached_ids=other.prompt) for other in kept])


@mistake("arguments swapped")
def _swapped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """`reusable_prefix` takes the cached ids first, and the prompt second. It leaves out the last token of the
    second, so a prompt that was all cached would have nothing left to feed."""
    offers = [(reusable_prefix(request.prompt, other.cached_ids), other.cache) for other in kept if other.cached_ids]
    shared, cache = max([(0, decoder.new_cache()), *offers], key=lambda offer: offer[0])
    _take(request, [LayerCache(layer.keys, layer.values) for layer in cache], shared)


@mistake("cached_ids not cropped")
def _all_ids(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You cropped the cache, and took all of the lender's ids. `unfed` would skip tokens that the cache lacks."""
    borrow_cache(decoder, request, kept)
    request.cached_ids = list(_best_lender(decoder, request, kept)[0].cached_ids)


@mistake("lender cropped")
def _lender_cropped(decoder: ShortDecoder, request: Request, kept: Iterable[Request]) -> None:
    """You cropped the lender's cache, which may still be running and would lose its latest tokens. Make the new
    `LayerCache` objects first, and crop those."""
    lender, shared = _best_lender(decoder, request, kept)
    crop_cache(lender.cache, shared)
    borrow_cache(decoder, request, [lender])


BORROW_CACHE = Joining(
    reference=borrow_cache,
    examples=[
        ([1, 2, 9], [([1, 2, 3], 3, [4])]),
        ([1, 2, 3, 4, 5], [([1, 2], 3, [3, 4])]),
        ([1, 2, 3, 4], [([1, 8], 2, [8]), ([1, 2, 3], 3, [7]), ([1, 2], 2, [9])]),
        ([1, 2], [([1, 2], 2, [3])]),
        ([1, 2], [([7, 2], 2, [3])]),
        ([1, 2], []),
    ],
    draw=_draw_borrowing,
    run=_observe_borrowing,
    shown=_show_borrowing,
    mistakes=[
        *(_same_layers, _uncropped, _not_listed, _first_offer, _last_offer),
        *(_by_tokens, _by_prompts, _swapped, _all_ids, _lender_cropped),
    ],
)


# serve


def serve(
    decoder: ShortDecoder, requests: list[Request], kept: MutableSequence[Request], batch_size: int, stop_ids: set[int]
) -> Iterator[tuple[Request, int]]:
    waiting: list[Request] = list(requests)
    running: list[Request] = []
    while waiting or running:
        if waiting and len(running) < batch_size:
            running.append(waiting.pop(0))
            borrow_cache(decoder, running[-1], kept)
            kept.append(running[-1])
        for request, logits in zip(list(running), packed_logits(decoder, running), strict=True):
            token = request.choose(logits)
            if token not in stop_ids:
                request.reply.append(token)
                yield request, token
            if token in stop_ids or len(request.reply) == request.max_new_tokens:
                running.remove(request)


def _slipping(
    slip: str,
    decoder: ShortDecoder,
    requests: list[Request],
    kept: MutableSequence[Request],
    batch_size: int,
    stop_ids: set[int],
) -> Iterator[tuple[Request, int]]:
    """`serve`, with one thing wrong."""
    waiting: list[Request] = list(requests[::-1] if slip == "backwards" else requests)
    running: list[Request] = []
    while waiting or (running and slip != "abandoned"):
        room = 0 if slip == "static" and running else batch_size + (slip == "crowded") - len(running)
        for request in waiting[: room if slip in ("static", "flood") else min(room, 1)]:
            running.append(waiting.pop(0))
            kept.extend([request] if slip == "kept early" else [])
            borrow_cache(decoder, request, kept)
            kept.extend([] if slip in ("unkept", "kept late", "kept early") else [request])
        rows = running if slip == "skipping" else list(running)
        for request, logits in zip(rows, packed_logits(decoder, running), strict=False):
            token = int(logits.argmax()) if slip == "greedy" else request.choose(logits)
            if token not in stop_ids or slip == "end token":
                request.reply.append(token)
                yield request, token
            length = len(request.tokens if slip == "prompt counted" else request.reply)
            if (token in stop_ids and slip != "unretired") or length >= request.max_new_tokens + (slip == "long"):
                running.remove(request)
                kept.extend([request] if slip == "kept late" else [])
            if token in stop_ids and slip == "break":
                break


def _worst(logits: Tensor) -> int:
    return int(logits.argmin())


def _observe_serving(
    answer: Callable[..., Any], queue: list[Case], earlier: list[list[int]], batch_size: int, stop_ids: set[int]
) -> dict[str, Any]:
    def choosing(choose: Callable[[Tensor], int] = greedy) -> Callable[[Tensor], int]:
        def checked(logits: Tensor) -> int:
            require(logits.numel() == logits.shape[-1], "`choose` takes its own request's row of the logits, not all.")
            return choose(logits)

        return checked

    requests = [Request(prompt, limit, choosing(*choose)) for prompt, limit, *choose in queue]
    kept = deque((_request(ids, len(ids)) for ids in earlier), maxlen=len(queue))
    given, names, said = list(requests), dict(zip(requests, "ABCDEFGH", strict=False)), []
    with props.recording(PACKED.model, most=60) as fed:
        for item in _pulled(answer(PACKED, given, kept, batch_size, stop_ids), most=100):
            is_pair = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Request)
            require(is_pair, f"It should yield pairs of a request and a token, and yielded {item!r:.60}.")
            said.append(f"{names.get(item[0], '?')}{int(item[1])}@{len(fed)}")
            is_recorded = (
                len(item[0].reply) >= sum(entry[0] == said[-1][0] for entry in said) or int(item[1]) in stop_ids
            )
            require(is_recorded, "Append a token to `reply` before you yield it: the caller may never ask for more.")
    require(given == requests, "It changed the caller's list of requests. Work on a copy.")
    return {
        "replies": [request.reply for request in requests],
        "yields": " ".join(said),
        "tokens fed in each pass": [shape[-1] for shape in fed],
        "requests added to kept": "".join(names.get(request, "") for request in kept),
    }


def _show_serving(queue: list[Case], earlier: list[list[int]], batch_size: int, stop_ids: set[int]) -> dict[str, Any]:
    described = {
        f"request {name}": f"prompt {prompt}, at most {limit}" + ", chooses the worst token" * len(choose)
        for name, (prompt, limit, *choose) in zip("ABCDEFGH", queue, strict=False)
    }
    kept = {"kept": earlier, "kept.maxlen": len(queue)} if earlier else {}
    return described | kept | {"batch_size": batch_size, "stop_ids": stop_ids}


def _draw_serving(rng: random.Random) -> Case:
    opening = props.token_ids(rng, 0, 3)
    queue = [(opening + props.token_ids(rng, 1, 3), rng.randint(1, 4)) for _ in range(rng.randint(1, 5))]
    if not all(is_clear_cut(DECODER, *spec) for spec in queue):
        return _draw_serving(rng)
    said = [token for spec in queue for token in generate_cached(DECODER, *spec)]
    return queue, [queue[0][0]] * rng.randint(0, 1), rng.randint(1, 3), set(rng.choices(said, k=rng.randint(0, 2)))


@mistake("static batches")
def _static(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit nobody until the whole batch has finished. The replies are right, but a short one leaves its place
    empty for as long as the longest takes."""
    return _slipping("static", *arguments)


@mistake("several admitted in a step")
def _flood(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You fill the batch at once. A request that has not had its first step has nothing to lend, so each of them
    would compute the shared system message for itself."""
    return _slipping("flood", *arguments)


@mistake("nothing kept")
def _unkept(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You add nothing to the caller's `kept`, so there is never a cache to borrow. Each turn of a chat would compute
    its whole history."""
    return _slipping("unkept", *arguments)


@mistake("kept only when finished")
def _kept_late(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You add a request to `kept` when it finishes. Until then nobody can borrow from it, and a reply that its reader
    cuts short never finishes, so its chat would lose its cache."""
    return _slipping("kept late", *arguments)


@mistake("removed while looping")
def _skipping(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You remove from the list that you are looping over. Python then skips the next request, which gets no token
    and has nothing to feed at the next step. Loop over a copy."""
    return _slipping("skipping", *arguments)


@mistake("end token in the reply")
def _end_token_said(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You record or yield the end token. Users would see `<|im_end|>` after every answer."""
    return _slipping("end token", *arguments)


@mistake("one token too many")
def _too_long(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """A request goes on for a step after it has `max_new_tokens` tokens."""
    return _slipping("long", *arguments)


@mistake("always greedy")
def _always_greedy(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You take the best token yourself. Call `request.choose`, or a request that asked for sampling would never get
    it."""
    return _slipping("greedy", *arguments)


@mistake("nothing yielded until the end")
def _all_at_once(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You run every step, and then yield. Nobody would see a word until the whole queue was done, and a stop string
    could stop nothing."""
    yield from list(serve(*arguments))


@mistake("ends when nobody waits")
def _abandoned(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """Your loop ends once the last request is admitted. Those still running would be cut off in mid-sentence."""
    return _slipping("abandoned", *arguments)


@mistake("prompt counted in the limit")
def _prompt_counted(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """`max_new_tokens` limits the reply alone. A long prompt would get a reply of one token."""
    return _slipping("prompt counted", *arguments)


@mistake("batch one too large")
def _crowded(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit a request when `batch_size` are already running."""
    return _slipping("crowded", *arguments)


@mistake("last come, first served")
def _backwards(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You admit from the end of `requests`. Whoever asked first would wait longest."""
    return _slipping("backwards", *arguments)


@mistake("not retired at its end token")
def _unretired(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """A request that says an end token stays in your batch, with nothing to feed at the next step."""
    return _slipping("unretired", *arguments)


@mistake("step cut short by an end token")
def _broken_off(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """At an end token you leave the loop over the requests. Those after it get no token, and have nothing to feed at
    the next step. Use `continue`, and not `break`."""
    return _slipping("break", *arguments)


@mistake("kept before it borrows")
def _kept_early(*arguments: Any) -> Iterator[tuple[Request, int]]:
    """You append to `kept` before borrowing. When it is full, that pushes out a cache that this request could have
    used."""
    return _slipping("kept early", *arguments)


SERVE = Joining(
    reference=serve,
    examples=[
        ([([3, 7], 2)], [], 1, set()),
        ([([3, 7], 4)], [], 1, set(generate_cached(DECODER, [3, 7], 2)[1:])),
        ([([3, 7], 2, _worst)], [], 1, set()),
        ([([1, 2, 3], 3), ([1, 2, 4], 3)], [], 2, set()),
        ([([3, 7], 5), ([4], 1), ([8, 2], 2)], [], 2, set()),
        ([([3, 7], 3), ([4], 4), ([8, 2], 3)], [], 3, set()),
        ([([3, 7], 4), ([4], 3)], [], 2, set(generate_cached(DECODER, [3, 7], 2)[1:])),
        ([([3, 7], 2), ([4], 1)], [], 1, set()),
        ([([1, 2, 3], 1)], [[1, 2]], 1, set()),
        ([], [], 1, set()),
    ],
    draw=_draw_serving,
    run=_observe_serving,
    shown=_show_serving,
    note="In the yields, B7@2 means that request B got the token 7, when there had been 2 passes.",
    mistakes=[
        *(_static, _flood, _unkept, _kept_late, _skipping),
        *(_end_token_said, _too_long, _always_greedy, _all_at_once),
        *(_abandoned, _prompt_counted, _crowded, _backwards, _unretired, _broken_off, _kept_early),
    ],
    uses=["packed_logits", "borrow_cache"],
    lends=[*LENT, greedy, _worst],
)


# stream_text

HALF = "\ufffd"
_tokenizer = functools.cache(plain_tokenizer)


def stream_text(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text.rstrip(HALF), stops))


def _stream(
    tokenizer: Any, tokens: Iterable[int], stops: list[str], safe_part: Callable[[str], str], flush: bool = True
) -> Iterator[str]:
    reply, text, shown = [], "", ""
    for token in tokens:
        reply.append(token)
        text, stopped = cut_at_stop(tokenizer.decode(reply), stops)
        if stopped:
            flush = True
            break
        before, shown = shown, safe_part(text)
        yield shown[len(before) :]
    if flush:
        yield text[len(shown) :]


def _observe_stream(answer: Callable[..., Any], ids: list[int], stops: list[str]) -> dict[str, Any]:
    screens: list[str] = []
    pieces: list[str] = []

    def arriving() -> Iterator[int]:
        for token in ids:
            yield token
            screens.append("".join(pieces))

    for piece in _pulled(answer(_tokenizer(), arriving(), stops), most=200):
        require(isinstance(piece, str), f"It should yield strings, and yielded {piece!r:.60}.")
        pieces.append(piece)
    return {"screen, each time that you ask for more": screens, "screen at the end": "".join(pieces)}


def _says(text: str, *stops: str, short_by: int = 0) -> Case:
    ids = _tokenizer().encode(text)
    return ids[: len(ids) - short_by], list(stops)


def _draw_stream(rng: random.Random) -> Case:
    text = "".join(rng.choices([" Monday", " Friday", ",", " é", "日", " the", "."], k=rng.randint(2, 6)))
    stops = [text[start : start + 3] + rng.choice(["", "", "!"]) for start in rng.sample(range(len(text)), 2)]
    return _says(text, *stops[: rng.randint(0, 2)])


@mistake("whole text each time")
def _repeating(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You yield all of the text so far, and not only what is new. The screen would read "The The capital The
    capital of"."""
    yield from accumulate(stream_text(tokenizer, tokens, stops))


@mistake("nothing held back")
def _hasty(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You show text that may yet become a stop string. A stream can't take it back, so replies would end in half of
    one."""
    return _stream(tokenizer, tokens, stops, lambda text: text.rstrip(HALF))


@mistake("half a character shown")
def _halves(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You showed a character before its last token had arrived. Japanese, emoji and accents would turn into rows of
    question marks."""
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops))


@mistake("held text never shown")
def _no_flush(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """When the tokens run out, what you held back is no stop string after all, and is owed to the reader. Replies
    would lose their last few letters."""
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text.rstrip(HALF), stops), flush=False)


@mistake("tokens read to the end")
def _drained(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You take all the tokens before you yield. Each costs a forward pass, so the reader would wait for the whole
    reply, and for all that follows the stop string too."""
    yield from stream_text(tokenizer, list(tokens), stops)


@mistake("last piece lost")
def _lost_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You end at the stop string without showing the text before it that came in the same token."""
    reply: list[int] = []

    def noted(token: int) -> int:
        reply.append(token)
        return token

    for piece in stream_text(tokenizer, map(noted, tokens), stops):
        if not cut_at_stop(tokenizer.decode(reply), stops)[1]:
            yield piece


def _slipping_stream(slip: str, tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """`stream_text`, with one thing wrong."""
    reply, text, shown = [], "", 0
    for token in tokens:
        reply.append(token)
        text = text + tokenizer.decode([token]) if slip == "alone" else tokenizer.decode(reply)
        cut, stopped = cut_at_stop(text, stops)
        if stopped:
            yield cut[0 if slip == "again at stop" else shown :]
            if slip == "break":
                break
            return
        safe = safe_to_show(text.rstrip(HALF), stops)
        yield safe[0 if slip == "again" else shown :]
        shown = len(text if slip == "held" else safe) + (shown if slip == "summed" else 0)
    yield (text.rstrip(HALF) if slip == "stripped" else text)[shown:]


@mistake("tokens decoded one by one")
def _one_by_one(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You decode each token alone. Two halves of a character then never join: decode the whole reply each time."""
    return _slipping_stream("alone", tokenizer, tokens, stops)


@mistake("stop string shown after all")
def _flushed_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """After a stop string you go on to yield what was held back, which is the stop string itself. Use `return`, and
    not `break`."""
    return _slipping_stream("break", tokenizer, tokens, stops)


@mistake("safe text shown again")
def _safe_again(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """`safe_to_show` returns all of the safe text. Yield only the part that is not yet on the screen."""
    return _slipping_stream("again", tokenizer, tokens, stops)


@mistake("text shown again at the stop")
def _again_at_stop(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """At the stop string you yield all that comes before it. Most of that is on the screen already."""
    return _slipping_stream("again at stop", tokenizer, tokens, stops)


@mistake("held text counted as shown")
def _held_as_shown(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You count all of the text as shown, with the part that you held back. Those letters would never appear."""
    return _slipping_stream("held", tokenizer, tokens, stops)


@mistake("shown text counted twice")
def _summed(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """You add the length of all the safe text to your count, and it includes what you had counted. Replies would
    lose more letters at every token."""
    return _slipping_stream("summed", tokenizer, tokens, stops)


@mistake("last half character lost")
def _stripped_at_end(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """When the tokens run out, yield all that you held back, with any replacement character that you stripped."""
    return _slipping_stream("stripped", tokenizer, tokens, stops)


@mistake("stripped after holding back")
def _stripped_late(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """Strip the replacement character first. While it is there, it hides the start of a stop string before it."""
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text, stops).rstrip(HALF))


@mistake("stripped from the middle too")
def _stripped_everywhere(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """Strip replacement characters only from the end. One with text after it will never be mended, and is part of
    the reply."""
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text.replace(HALF, ""), stops))


@mistake("only one half character stripped")
def _stripped_once(tokenizer: Any, tokens: Iterable[int], stops: list[str]) -> Iterator[str]:
    """The text can end in several replacement characters. `rstrip` takes them all."""
    return _stream(tokenizer, tokens, stops, lambda text: safe_to_show(text.removesuffix(HALF), stops))


STREAM_TEXT = Joining(
    reference=stream_text,
    examples=[
        _says(" Monday, Tuesday"),
        _says(" Thursday, Friday. Rome.", "day, Fri"),
        _says(" Monday, Thursday", "day, Fri"),
        _says(" Monday, Friday.", "rid"),
        _says(" the é."),
        _says(" the é.", " é"),
        _says(" the é", short_by=1),
        (_says(" the é", short_by=1)[0] + _says("é", short_by=1)[0] + _says(".")[0], []),
        _says(""),
    ],
    draw=_draw_stream,
    run=_observe_stream,
    shown=lambda ids, stops: {"tokens, each decoded alone": [_tokenizer().decode(i) for i in ids], "stops": stops},
    mistakes=[
        *(_repeating, _hasty, _halves, _no_flush, _drained, _lost_at_stop),
        *(_one_by_one, _flushed_at_stop, _safe_again, _again_at_stop, _held_as_shown, _summed),
        *(_stripped_at_end, _stripped_late, _stripped_everywhere, _stripped_once),
    ],
)


# send

Encode = Callable[[Messages], list[int]]
Complete = Callable[[list[int]], str]


def send(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    question = {"role": "user", "content": text}
    reply = complete(encode(_window([*messages, question], encode, budget)))
    messages += [question, {"role": "assistant", "content": reply}]
    return reply


def _window(messages: Messages, encode: Encode, budget: int) -> Messages:
    turns = [messages[start : start + 2] for start in range(1, len(messages), 2)]
    first = first_kept_turn([len(encode(turn)) for turn in turns], budget)
    return messages[:1] + messages[1 + 2 * first :]


def _chat(contents: list[str]) -> Messages:
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def _observe_sending(answer: Callable[..., Any], contents: list[str], text: str, budget: int, interrupted: bool) -> Any:
    messages, prompts = _chat(contents), []

    def encode(conversation: Messages) -> list[int]:
        fits = isinstance(conversation, list | tuple) and all(isinstance(m, dict) for m in conversation)
        require(fits, f"`encode` takes a flat list of messages, and got {conversation!r:.80}.")
        return [ord(letter) for message in conversation for letter in message["role"][0].upper() + message["content"]]

    def complete(prompt: list[int]) -> str:
        require(all(isinstance(token, int) for token in prompt), "`complete` takes ids: encode the messages first.")
        prompts.append("".join(map(chr, prompt)))
        require(prompts[-1].count("S") < 2, "The prompt has the system message twice. Turn 0 starts at `messages[1]`.")
        if interrupted:
            raise _CtrlC
        return "ok"

    result = None
    with suppress(_CtrlC):
        result = answer(messages, text, encode, complete, budget)
    return {"result": result, "prompts": prompts, "messages afterwards": messages}


def _show_sending(contents: list[str], text: str, budget: int, interrupted: bool) -> dict[str, Any]:
    outcome = "is cut short by Ctrl-C" if interrupted else "returns ok"
    return {"messages": _chat(contents), "text": text, "budget": budget, "(complete)": outcome}


def _draw_sending(rng: random.Random) -> Case:
    *contents, text = (letter * rng.randint(1, 4) for letter in "sabcdefghijk"[: 2 * rng.randint(1, 6)])
    return contents, text, rng.randint(8, 30), rng.random() < 0.15


def _sent_with(view: Callable[[Messages], Messages], messages: Messages, text: str, *rest: Any) -> str:
    """`send`, with `view` choosing what the model sees."""
    encode, complete, _ = rest
    prompt = encode(view([*messages, {"role": "user", "content": text}]))
    return send(messages, text, encode, lambda _: complete(prompt), 0)


@mistake("no window")
def _everything(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You send every turn, however many. One day the chat outgrows the context, and can never be used again."""
    return send(messages, text, encode, complete, 10**6)


@mistake("system message dropped")
def _no_system(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The prompt has lost its system message. The bot would forget its instructions."""
    return _sent_with(lambda chat: _window(chat, encode, budget)[1:], messages, text, encode, complete, budget)


@mistake("turn taken for a message")
def _half_turns(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """`first_kept_turn` counts turns, and you used its result to count messages. Half as much is dropped as should
    be, and the window may open with an answer to nothing."""

    def view(chat: Messages) -> Messages:
        return chat[:1] + chat[1 + (len(chat) - len(_window(chat, encode, budget))) // 2 :]

    return _sent_with(view, messages, text, encode, complete, budget)


@mistake("new message not counted")
def _uncounted(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You chose the window before adding the user's message, which is a turn too. A long question would overflow
    the context."""
    return _sent_with(lambda chat: _window(chat[:-1], encode, budget) + chat[-1:], messages, text, encode, complete, 0)


@mistake("question recorded too soon")
def _orphan(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You add the question before there is a reply. After a Ctrl-C the chat has two user messages in a row, and
    every later turn pairs a reply with the wrong question."""
    messages.append({"role": "user", "content": text})
    reply = complete(encode(_window(messages, encode, budget)))
    messages.append({"role": "assistant", "content": reply})
    return reply


@mistake("caller's messages unchanged")
def _forgetful(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """The caller's list has not grown. `messages = ...` only rebinds your own name: use `append` or `+=`. The bot
    would remember nothing."""
    return send(list(messages), text, encode, complete, budget)


@mistake("history thrown away")
def _trimmed(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You removed the old turns from `messages`. They should leave only the prompt: the user would lose the start
    of their chat."""
    kept = _window([*messages, {"role": "user", "content": text}], encode, budget)[:-1]
    reply = send(messages, text, encode, complete, budget)
    messages[:-2] = kept
    return reply


@mistake("messages counted, not tokens")
def _by_messages(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You measure a turn by its number of messages. The budget is in tokens: use `len(encode(turn))`."""
    return _sent_with(lambda chat: _window(chat, lambda t: [0] * len(t), budget), messages, text, encode, complete, 0)


@mistake("system message counted")
def _system_counted(messages: Messages, text: str, encode: Encode, complete: Complete, budget: int) -> str:
    """You charge the system message to the budget. Here `budget` is for the turns alone, so you drop them too soon."""
    return send(messages, text, encode, complete, budget - len(encode(messages[:1])))


SEND = Joining(
    reference=send,
    examples=[
        (["s"], "a", 10, False),
        (["s", "a", "b"], "c", 10, False),
        (["s", "a", "b", "c", "d"], "ee", 10, False),
        (["s", "a", "b", "c", "d"], "e", 10, False),
        (["s", "a", "b", "c", "d", "e", "f"], "g", 9, False),
        (["s", "a", "b", "c", "d"], "e", 4, False),
        (["s"], "a", 10, True),
    ],
    draw=_draw_sending,
    run=_observe_sending,
    shown=_show_sending,
    note="Here `encode` makes a token of each role's initial, S, U or A, and of each letter of content.",
    mistakes=[
        *(_everything, _no_system, _half_turns, _uncounted, _orphan),
        *(_forgetful, _trimmed, _by_messages, _system_counted),
    ],
)

EXERCISES = [PACKED_ATTENTION, PACKED_LOGITS, BORROW_CACHE, SERVE, STREAM_TEXT, SEND]
