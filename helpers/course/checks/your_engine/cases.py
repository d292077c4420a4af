"""Lesson 14's exercises: what an answer is run on, and how it is observed."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Case, Exercise, require, strictly
from helpers.course.checks import props
from helpers.course.checks.kv_cache.props import DECODER, is_clear_cut, noise
from helpers.course.checks.kv_cache.reference import generate_cached
from helpers.course.checks.your_engine import mistakes
from helpers.course.checks.your_engine.reference import (
    Messages,
    borrow_cache,
    packed_attention,
    packed_logits,
    send,
    serve,
    stream_text,
)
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
from helpers.course.packed_decoder import Rows
from helpers.course.short_decoder import LayerCache, ShortDecoder
from helpers.course.tiny import plain_tokenizer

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


PACKED_ATTENTION = Joining(
    reference=packed_attention,
    examples=[([2, 1], [1, 1], 1), ([2, 0], [1, 3], 1), ([1, 3, 0], [1, 1, 2], 1), ([0], [2], 4)],
    draw=_draw_packing,
    run=_observe_packing,
    shown=lambda cached, counts, heads: {"tokens in each cache": cached, "counts": counts, "heads": heads},
    mistakes=mistakes.for_packed_attention,
)


def _checked_attention(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, frequencies: Tensor) -> Tensor:
    """Say what is wrong with a pack, before it fails deep inside the decoder."""
    require(
        queries.ndim == 4 and len(queries) == 1,
        "`ids` should have shape [1, pack]: one sequence, with every token in it.",
    )
    form = "`layers[i]` should list a pair for each request: its `cache[i]`, and the number of its unfed tokens."
    require(isinstance(rows, Sequence), form)
    require(all(isinstance(row, tuple | list) and isinstance(row[0], LayerCache) for row in rows), form)
    counts, pack = [int(count) for _, count in rows], queries.shape[2]
    require(sum(counts) == pack, f"{form} Your counts are {counts}, for a pack of {pack}.")
    require(all(counts), "A request was run with nothing to feed. In each step, a request must get a token or retire.")
    return packed_attention(queries, keys, values, rows, frequencies)


PACKED = ShortDecoder(DECODER.model, _checked_attention)


# packed_logits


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
    mistakes=mistakes.for_packed_logits,
)


# borrow_cache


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
    mistakes=mistakes.for_borrow_cache,
)


# serve


Earlier = list[list[int]] | None
"""The ids that each kept request has cached, or None for a `kept` with no room at all."""


def _room(queue: list[Case], earlier: Earlier) -> int:
    return 0 if earlier is None else len(queue)


def _worst(logits: Tensor) -> int:
    return int(logits.argmin())


def _observe_serving(
    answer: Callable[..., Any], queue: list[Case], earlier: Earlier, batch_size: int, stop_ids: set[int]
) -> dict[str, Any]:
    def choosing(choose: Callable[[Tensor], int] = greedy) -> Callable[[Tensor], int]:
        def checked(logits: Tensor) -> int:
            require(logits.numel() == logits.shape[-1], "`choose` takes one request's logits, not the whole batch's.")
            return choose(logits)

        return checked

    requests = [Request(prompt, limit, choosing(*choose)) for prompt, limit, *choose in queue]
    kept = deque((_request(ids, len(ids)) for ids in earlier or []), maxlen=_room(queue, earlier))
    given, names, said = list(requests), dict(zip(requests, "ABCDEFGH", strict=False)), []
    with props.recording(PACKED.model, most=60) as fed:
        for item in _pulled(answer(PACKED, given, kept, batch_size, stop_ids), most=100):
            is_pair = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Request)
            require(is_pair, f"It should yield pairs of a request and a token, and yielded {item!r:.60}.")
            name, token = names.get(item[0], "?"), int(item[1])
            require(token not in stop_ids, f"It yielded {token}, which is in `stop_ids`.")
            said.append(f"{name}{token}@{len(fed)}")
            is_recorded = len(item[0].reply) >= sum(entry.startswith(name) for entry in said)
            require(is_recorded, "Append a token to `reply` before you yield it: the caller may never ask for more.")
    require(given == requests, "It changed the caller's list of requests. Work on a copy.")
    return {
        "replies": [request.reply for request in requests],
        "yields": " ".join(said),
        "tokens fed in each pass": [shape[-1] for shape in fed],
        "requests added to kept": "".join(names.get(request, "") for request in kept),
    }


def _show_serving(queue: list[Case], earlier: Earlier, batch_size: int, stop_ids: set[int]) -> dict[str, Any]:
    described = {
        f"request {name}": f"prompt {prompt}, at most {limit}" + ", chooses the worst token" * len(choose)
        for name, (prompt, limit, *choose) in zip("ABCDEFGH", queue, strict=False)
    }
    kept = {} if earlier == [] else {"kept": earlier or [], "kept.maxlen": _room(queue, earlier)}
    return described | kept | {"batch_size": batch_size, "stop_ids": stop_ids}


def _draw_serving(rng: random.Random) -> Case:
    opening = props.token_ids(rng, 0, 3)
    queue = [(opening + props.token_ids(rng, 1, 3), rng.randint(1, 4)) for _ in range(rng.randint(1, 5))]
    if not all(is_clear_cut(DECODER, *spec) for spec in queue):
        return _draw_serving(rng)
    said = [token for spec in queue for token in generate_cached(DECODER, *spec)]
    return queue, [queue[0][0]] * rng.randint(0, 1), rng.randint(1, 3), set(rng.choices(said, k=rng.randint(0, 2)))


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
        ([([3, 7], 2)], None, 1, set()),
        ([], [], 1, set()),
    ],
    draw=_draw_serving,
    run=_observe_serving,
    shown=_show_serving,
    note="In the yields, B7@2 means that request B got the token 7 after the second forward pass.",
    mistakes=mistakes.for_serve,
    uses=["packed_logits", "borrow_cache"],
    lends=[*LENT, greedy, _worst],
)


# stream_text

_tokenizer = functools.cache(plain_tokenizer)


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
    mistakes=mistakes.for_stream_text,
)


# send


def _chat(contents: list[str]) -> Messages:
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def _observe_sending(answer: Callable[..., Any], contents: list[str], text: str, budget: int, interrupted: bool) -> Any:
    messages, encoded, prompts = _chat(contents), [], []

    def encode(conversation: Messages) -> list[int]:
        fits = isinstance(conversation, list | tuple) and all(isinstance(m, dict) for m in conversation)
        require(fits, f"`encode` takes a flat list of messages, and got {conversation!r:.80}.")
        require(conversation, "`encode` got no messages. A real chat template refuses an empty list.")
        letters = "".join(message["role"][0].upper() + message["content"] for message in conversation)
        encoded.append([ord(letter) for letter in letters])
        return list(encoded[-1])

    def complete(prompt: list[int]) -> str:
        require(prompt in encoded, "`complete` takes the ids from one call of `encode` on all the prompt's messages.")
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
    mistakes=mistakes.for_send,
)

EXERCISES = strictly(PACKED_ATTENTION, PACKED_LOGITS, BORROW_CACHE, SERVE, STREAM_TEXT, SEND)
