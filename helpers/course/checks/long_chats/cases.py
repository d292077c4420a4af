"""Lesson 05's exercises: what an answer is run on, and how it is observed."""

import functools
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from helpers.course.checking import Case, Exercise, strictly
from helpers.course.checks import props
from helpers.course.checks.kv_cache.props import DECODER, is_clear_cut, noise
from helpers.course.checks.kv_cache.reference import generate_cached
from helpers.course.checks.long_chats import mistakes
from helpers.course.checks.long_chats.reference import (
    Cache,
    catch_up,
    chat_reply,
    crop_cache,
    feed,
    first_kept_turn,
    reusable_prefix,
)
from helpers.course.short_decoder import LayerCache

# reusable_prefix


def _edited(rng: random.Random, ids: list[int]) -> list[int]:
    """What a chat may send next: the same, less, more, or the same with one token changed or gone."""
    at, more = rng.randrange(len(ids)), props.token_ids(rng, 2, 4)
    changed, shortened = [*ids[:at], (ids[at] + 1) % props.VOCAB, *ids[at + 1 :]], ids[:at] + ids[at + 1 :]
    return rng.choice([ids, ids[: at + 1], ids + more, changed, changed + more, shortened + more])


def _draw_prompts(rng: random.Random) -> Case:
    cached = props.token_ids(rng, 2, 10)
    return cached, _edited(rng, cached)


REUSABLE_PREFIX = Exercise(
    reference=reusable_prefix,
    examples=[
        ([1, 2, 3], [1, 2, 3, 4, 5]),
        ([1, 2, 3, 4], [1, 2, 9, 4, 5]),
        ([1, 2, 3], [1, 2, 3]),
        ([1, 2, 3, 4], [1, 2]),
        ([1, 2, 3], [9, 2, 3]),
        ([], [1, 2]),
        ([1], [1]),
        ([1], [1, 2]),
    ],
    draw=_draw_prompts,
    draws=40,
    mistakes=mistakes.for_reusable_prefix,
)


# crop_cache


def _layers(rng: random.Random, lengths: list[int], kv_heads: int = 1) -> list[tuple[Tensor, Tensor]]:
    return [(noise(rng, 1, kv_heads, length, 2), noise(rng, 1, kv_heads, length, 2)) for length in lengths]


def _draw_crop(rng: random.Random) -> Case:
    held = rng.randint(1, 6)
    lengths = [held + rng.choice([0, 0, 2]), *[held] * rng.randint(1, 2)]
    rng.shuffle(lengths)
    return _layers(rng, lengths, kv_heads=rng.randint(1, 3)), rng.randint(0, held)


def _named(cache: Cache) -> dict[str, Tensor]:
    return {f"cache[{i}].{name}": getattr(layer, name) for i, layer in enumerate(cache) for name in ("keys", "values")}


def _observe_crop(answer: Callable[..., Any], layers: list[tuple[Tensor, Tensor]], length: int) -> dict[str, Tensor]:
    cache = [LayerCache(*layer) for layer in layers]
    answer(cache, length)
    return _named(cache)


CROP_CACHE = Exercise(
    reference=crop_cache,
    examples=[
        (_layers(random.Random(0), [3]), 2),
        (_layers(random.Random(1), [2]), 2),
        (_layers(random.Random(2), [2]), 0),
        (_layers(random.Random(3), [3, 2]), 1),
        (_layers(random.Random(5), [2, 3]), 2),
        (_layers(random.Random(4), [5, 5], kv_heads=3), 2),
    ],
    draw=_draw_crop,
    run=_observe_crop,
    shown=lambda layers, length: {**_named([LayerCache(*layer) for layer in layers]), "length": length},
    note="Each row of a grid is one token.",
    mistakes=mistakes.for_crop_cache,
    lends=[LayerCache],
)


# catch_up


def _cache_of(ids: list[int]) -> Cache:
    cache = DECODER.new_cache()
    if ids:
        feed(DECODER, cache, ids)
    return cache


class _CtrlC(KeyboardInterrupt):
    """Ours, so that a learner's real Ctrl-C still stops a check."""


def _observe_catching_up(
    answer: Callable[..., Any], cached_ids: list[int], interrupted: list[int] | None, ids: list[int]
) -> dict[str, Any]:
    def press_ctrl_c(*_: Any) -> None:
        raise _CtrlC

    cache = _cache_of(cached_ids)
    if interrupted:
        last_norm = DECODER.model.model.layers[-1].input_layernorm
        with last_norm.register_forward_pre_hook(press_ctrl_c), suppress(_CtrlC):
            answer(DECODER, cache, cached_ids, interrupted)
    with props.recording(DECODER.model) as fed:
        logits = answer(DECODER, cache, cached_ids, ids)
    lengths = [layer.keys.shape[2] for layer in cache]
    work = {} if interrupted else {"tokens fed in each call": [shape[-1] for shape in fed]}
    return {"logits": logits, "cached_ids afterwards": cached_ids, "tokens in each layer": lengths, **work}


def _show_catching_up(cached_ids: list[int], interrupted: list[int] | None, ids: list[int]) -> dict[str, Any]:
    earlier = {"ids of a call that Ctrl-C cut short": interrupted} if interrupted else {}
    return {"cached_ids at first": cached_ids, **earlier, "ids": ids}


def _draw_catching_up(rng: random.Random) -> Case:
    cached, ids = _draw_prompts(rng)
    return cached, rng.choice([None, None, ids, _edited(rng, cached)]), ids


CATCH_UP = Exercise(
    reference=catch_up,
    examples=[
        ([1, 2, 3], None, [1, 2, 3, 4, 5]),
        ([1, 2, 3, 4], None, [1, 2, 9, 4, 5]),
        ([1, 2, 3], None, [1, 2, 3]),
        ([], None, [1, 2]),
        ([1, 2], [1, 2, 3, 4], [1, 2, 3, 4]),
        ([1, 2, 3, 4], [1, 9, 9], [1, 2, 3, 4, 5]),
    ],
    draw=_draw_catching_up,
    run=_observe_catching_up,
    shown=_show_catching_up,
    mistakes=mistakes.for_catch_up,
    uses=["reusable_prefix", "crop_cache"],
)


# chat_reply

_WORDS = ["note", "book", "notebook", "the", "hi", "ok", " ", "."]
_MERGES = "n+o no+t not+e b+o bo+o boo+k note+book t+h th+e h+i o+k i+n a+n e+r e+s"
_E_ACUTE = ["<0xC3>", "<0xA9>"]  # One character, as two tokens of one byte each.


@functools.cache
def toy_tokenizer() -> Any:
    """A readable piece of text for each of the tiny model's ids. "note" and "book" join into one, as in GPT-2."""
    merges = [(first, second) for first, second in (merge.split("+") for merge in _MERGES.split())]
    pieces = [*"abehiknorst .", *map("".join, merges), *_E_ACUTE, "or", "<end>"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", clean_up_tokenization_spaces=False)


def _observe_reply(answer: Callable[..., Any], earlier: str, prompt: str, limit: int, stop: str) -> dict[str, Any]:
    cached_ids = toy_tokenizer().encode(earlier)
    cache = _cache_of(cached_ids)
    with props.recording(DECODER.model) as fed:
        result = answer(DECODER, toy_tokenizer(), cache, cached_ids, prompt, limit, stop)
    work = [shape[-1] for shape in fed]
    return {"result": result, "tokens fed in each call": work, "cached_ids afterwards": cached_ids}


def _pieces(ids: list[int]) -> list[str]:
    return toy_tokenizer().convert_ids_to_tokens(ids)


def _show_reply(earlier: str, prompt: str, limit: int, stop: str) -> dict[str, Any]:
    encode = toy_tokenizer().encode
    return {
        "(the cache holds)": _pieces(encode(earlier)),
        "prompt": prompt,
        "(as tokens)": _pieces(encode(prompt)),
        "max_new_tokens": limit,
        "stop": stop,
        "(the model would say)": _pieces(generate_cached(DECODER, encode(prompt), limit)),
    }


def _draw_reply(rng: random.Random) -> Case:
    words, limit = rng.choices(_WORDS, k=rng.randint(3, 7)), rng.randint(2, 6)
    prompt = "".join(words)
    ids = toy_tokenizer().encode(prompt)
    said = toy_tokenizer().decode(generate_cached(DECODER, ids, limit)).partition("<end>")[0]
    has_half_a_character = "\ufffd" in said
    if has_half_a_character or not is_clear_cut(DECODER, ids, limit):
        return _draw_reply(rng)
    earlier = "".join(words[: rng.randrange(len(words))]) + rng.choice(["", "", "hi."])
    return earlier, prompt, limit, said[rng.randint(0, len(said)) :][:3] or "hi."


CHAT_REPLY = Exercise(
    reference=chat_reply,
    examples=[
        ("hi. ", "hi. ok.", 3, "hi."),
        ("hi. ", "hi. ok.", 5, "sk"),
        ("hi. ", "hi. book", 5, "kno"),
        ("ok. ", "ok. ok.", 4, "hi."),
        ("hi. note", "hi. notebook", 2, "hi."),
        ("the note.", "the note ok.", 2, "hi."),
        ("", "the book.", 2, "hi."),
        ("", "book. book.", 3, "hi."),
    ],
    draw=_draw_reply,
    run=_observe_reply,
    shown=_show_reply,
    mistakes=mistakes.for_chat_reply,
    uses=["reusable_prefix", "crop_cache", "catch_up"],
    forbids=["GenerationMixin.generate"],
)


# first_kept_turn


def _draw_turns(rng: random.Random) -> Case:
    budget = rng.randint(10, 21)
    return [rng.choice([1, 2, 2, 3, 3, 4, 5, 8, 12]) for _ in range(rng.randint(3, 14))], budget


FIRST_KEPT_TURN = Exercise(
    reference=first_kept_turn,
    examples=[
        ([3, 3, 3], 10),
        *(([3] * turns, 10) for turns in (4, 5, 6)),
        ([3, 3, 4], 10),
        ([2, 2, 8], 10),
        ([3, 2, 3, 4], 10),
        ([4, 3, 3, 2], 11),
        ([3, 12], 10),
        ([3, 12, 2], 10),
        ([4], 10),
    ],
    draw=_draw_turns,
    draws=40,
    mistakes=mistakes.for_first_kept_turn,
)

EXERCISES = strictly(REUSABLE_PREFIX, CROP_CACHE, CATCH_UP, CHAT_REPLY, FIRST_KEPT_TURN)
