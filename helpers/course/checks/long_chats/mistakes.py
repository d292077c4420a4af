"""Lesson 05's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.long_chats.reference import (
    Cache,
    catch_up,
    chat_reply,
    continue_reply,
    feed,
    reusable_prefix,
)
from helpers.course.short_decoder import ShortDecoder

# reusable_prefix

for_reusable_prefix = Mistakes()


@for_reusable_prefix("nothing left to feed")
def _whole_prompt(cached: list[int], prompt: list[int]) -> int:
    """When the cache holds the whole prompt, your count reuses all of it, and no token is left to feed. A cache holds
    no logits, so the next token can't be chosen. Asking for a reply again would crash the chat."""
    return reusable_prefix(cached, [*prompt, -1])


@for_reusable_prefix("lengths compared, not ids")
def _by_length(cached: list[int], prompt: list[int]) -> int:
    """Your result depends only on the two lengths, as if the prompt always continued the cached ids. If a user changed
    "France" to "Italy" in a question, the model would still answer about France."""
    return min(len(cached), len(prompt) - 1)


@for_reusable_prefix("matches counted past a difference")
def _all_matches(cached: list[int], prompt: list[int]) -> int:
    """Your count includes ids that agree after the first difference. The keys and values of those tokens were computed
    from the old text, so the model would go on seeing words that were edited out."""
    return sum(old == new for old, new in zip(cached, prompt[:-1], strict=False))


@for_reusable_prefix("last cached token never reused")
def _cache_one_short(cached: list[int], prompt: list[int]) -> int:
    """The last cached token is never reused. The token that must always be computed is the last token of the prompt,
    and not of the cache. Each decode step would feed two tokens in place of one."""
    return reusable_prefix(cached[:-1], prompt)


# crop_cache

for_crop_cache = Mistakes()


@for_crop_cache("cache left as it was")
def _unchanged(cache: Cache, length: int) -> None:
    """The caller's cache is unchanged, so the model would go on seeing text that was edited out. A slice is a new
    tensor: assign it to `layer.keys` or `layer.values`."""


@for_crop_cache("wrong axis")
def _wrong_axis(cache: Cache, length: int) -> None:
    """You cut along axis 1, which is `kv_head`. The tokens lie along axis 2. A real model has fewer kv heads than a
    chat has tokens, so nothing would be cut, and there would be no error."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :length], layer.values[:, :length]


@for_crop_cache("last axis cut")
def _last_axis(cache: Cache, length: int) -> None:
    """You cut along the last axis, which is `head_dim`. The tokens lie along axis 2. A short chat would crash, and a
    long chat would not be cut at all."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[..., :length], layer.values[..., :length]


@for_crop_cache("cut by a count")
def _by_count(cache: Cache, length: int) -> None:
    """You count the first layer's extra tokens, and cut that many from the end of every layer. When the count is 0,
    `[:-0]` keeps nothing, so an ordinary turn would empty the cache. Layers can also differ in length. Slice each layer
    up to `length`."""
    surplus = cache[0].keys.shape[2] - length
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :, :-surplus], layer.values[:, :, :-surplus]


# catch_up

for_catch_up = Mistakes()


@for_catch_up("caller's cached_ids unchanged")
def _record_lost(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """The caller's list still describes the old cache, so nothing would ever be reused. `cached_ids = ...` only gives
    your own variable a new list. `del` and `extend` change the caller's list."""
    return catch_up(decoder, cache, list(cached_ids), ids)


@for_catch_up("ids recorded too soon")
def _recorded_early(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """`cached_ids` lists the new ids before the decoder has computed them. After a Ctrl-C, the list claims tokens that
    the later layers never got. The next call would skip those tokens, and its logits would be wrong."""
    before = list(cached_ids)
    cached_ids[:] = ids
    return catch_up(decoder, cache, before, ids)


@for_catch_up("old ids forgotten too late")
def _forgotten_late(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """`cached_ids` changes only after the decoder has returned. After a Ctrl-C, the list still claims the tokens that
    you cropped. If the user then undid the edit, the next call would rely on keys that are gone. Shorten the list
    before you crop."""
    logits = catch_up(decoder, cache, list(cached_ids), ids)
    cached_ids[:] = ids
    return logits


@for_catch_up("cropped only after an edit")
def _cropped_sometimes(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """The cache is not cropped when all of `cached_ids` can be reused. But a Ctrl-C leaves extra tokens in the first
    layers, which the list doesn't mention. Those layers would then hold the same tokens twice. Crop in every call."""
    if reusable_prefix(cached_ids, ids) < len(cached_ids):
        return catch_up(decoder, cache, cached_ids, ids)
    logits = feed(decoder, cache, ids[len(cached_ids) :])
    cached_ids[:] = ids
    return logits


# chat_reply

for_chat_reply = Mistakes()


@for_chat_reply("new text tokenized alone")
def _tokenized_apart(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """The new text is tokenized alone, and its ids are appended to the cached ids. One token can cover the end of the
    old text and the start of the new text, so the model would get other tokens than it saw in training. Tokenize the
    whole prompt."""
    old = tokenizer.decode(cached_ids)
    ids = cached_ids + tokenizer.encode(prompt[len(old) :]) if prompt.startswith(old) else tokenizer.encode(prompt)
    return continue_reply(decoder, tokenizer, cache, cached_ids, ids, limit, stop).partition(stop)[0]


@for_chat_reply("tokens decoded one by one")
def _decoded_apart(decoder: ShortDecoder, tokenizer: Any, *rest: Any) -> str:
    """Each token is decoded alone. One character can be spread over several tokens, and each of those alone decodes to
    the replacement character, U+FFFD. Accents, emoji and Chinese would be garbled. Decode all of the reply's ids
    together."""
    one_by_one = SimpleNamespace(
        encode=tokenizer.encode,
        decode=lambda ids: "".join(map(tokenizer.decode, ids)),
        eos_token_id=tokenizer.eos_token_id,
    )
    return chat_reply(decoder, one_by_one, *rest)


@for_chat_reply("stop string missed")
def _stop_missed(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """Your reply runs past the stop string, so the bot would write the user's lines too. A stop string can start inside
    one token and end inside another: look for it in the decoded text of the whole reply."""
    return continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), limit, "never said")


@for_chat_reply("stop string sought only at the end")
def _only_at_end(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """Your loop ends only if the reply ends with the stop string. But a stop string can end in the middle of a token,
    and the bot would then run on to the limit. Look for the stop string anywhere in the reply."""
    reply = continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), limit, stop, str.endswith)
    return reply.partition(stop)[0]


@for_chat_reply("only the newest token passed")
def _newest_only(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """After the first step, the model sees only the newest token, and forgets the question. `catch_up` needs the whole
    sequence, and finds the new tokens by itself. Given one token, it treats that token as the whole of a new chat."""
    reply: list[int] = []
    while len(reply) < limit and stop not in tokenizer.decode(reply) and tokenizer.eos_token_id not in reply:
        reply.append(int(catch_up(decoder, cache, cached_ids, reply[-1:] or tokenizer.encode(prompt)).argmax()))
    return tokenizer.decode(reply, skip_special_tokens=True).partition(stop)[0]


# first_kept_turn

for_first_kept_turn = Mistakes()


def _replay(lengths: list[int], budget: int, room: Callable[[int], int]) -> int:
    """`first_kept_turn`, given how many earlier tokens may stay beside a new turn of some length."""
    start = 0
    for new, length in enumerate(lengths):
        if sum(lengths[start : new + 1]) > budget:
            start = next((first for first in range(start, new) if sum(lengths[first:new]) <= room(length)), new)
    return start


@for_first_kept_turn("fewest turns dropped")
def _fewest(lengths: list[int], budget: int) -> int:
    """You drop just enough turns for the new turn to fit. The window is then nearly full again, so its start moves at
    almost every turn, and each move means computing the whole window again."""
    return _replay(lengths, budget, lambda length: budget - length)


@for_first_kept_turn("no replay")
def _no_replay(lengths: list[int], budget: int) -> int:
    """Your window is cut once, counting back from the newest turn. Its start then moves with every new turn, so the
    window is still computed again each time. Go through the turns from the first, and cut only when the window
    overflows."""
    if sum(lengths) <= budget:
        return 0
    earlier, room = lengths[:-1], min(budget // 2, budget - lengths[-1])
    return next((first for first in range(len(earlier)) if sum(earlier[first:]) <= room), len(earlier))


@for_first_kept_turn("a long turn still overflows")
def _half_only(lengths: list[int], budget: int) -> int:
    """The earlier turns are cut only to half the budget, even when the new turn needs more than the other half. The
    prompt would then leave too little room for the reply, or would not fit in the context at all."""
    return _replay(lengths, budget, lambda _: budget // 2)


@for_first_kept_turn("one condition is enough")
def _either(lengths: list[int], budget: int) -> int:
    """Your cut ends when the earlier turns fit in half the budget, or when they leave room for the new turn. Both
    conditions must hold. The window would stay nearly full, and would be computed again at almost every turn."""
    return _replay(lengths, budget, lambda length: max(budget // 2, budget - length))


@for_first_kept_turn("new turn counted in the half")
def _half_with_new(lengths: list[int], budget: int) -> int:
    """Your cut goes on until the earlier turns and the new turn together fit in half the budget. Only the earlier turns
    must fit in that half. After one long message, the model would see none of the earlier turns."""
    return _replay(lengths, budget, lambda length: budget // 2 - length)
