"""Lesson 05's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.long_chats.reference import (
    Cache,
    catch_up,
    chat_reply,
    continue_reply,
    crop_cache,
    feed,
    first_kept_turn,
    reusable_prefix,
)
from helpers.course.short_decoder import ShortDecoder

# reusable_prefix

for_reusable_prefix = Mistakes()


def _common_prefix(cached: Sequence[int], prompt: Sequence[int]) -> int:
    return reusable_prefix(cached, [*prompt, -1])


@for_reusable_prefix("nothing left to feed")
def _whole_prompt(cached: list[int], prompt: list[int]) -> int:
    """The cache covers the whole prompt, and you reuse all of it. It holds no logits, so there is nothing to choose
    the next token from: pressing "regenerate" would crash the chat."""
    return _common_prefix(cached, prompt)


@for_reusable_prefix("lengths compared, not ids")
def _by_length(cached: list[int], prompt: list[int]) -> int:
    """You take it that the prompt continues what is cached. Change "France" to "Italy" in a question, and the model
    would still answer "Paris"."""
    return min(len(cached), len(prompt) - 1)


@for_reusable_prefix("matches counted past a difference")
def _all_matches(cached: list[int], prompt: list[int]) -> int:
    """You counted every place where the ids agree. Stop at the first difference: each later key was computed from
    the old text, so the model would go on seeing words that were edited out."""
    return sum(old == new for old, new in zip(cached, prompt[:-1], strict=False))


@for_reusable_prefix("all or nothing")
def _all_or_nothing(cached: list[int], prompt: list[int]) -> int:
    """You give up the whole cache when any of it differs. That is safe, but a typo mended in the last message would
    cost as much as the whole chat."""
    return reusable_prefix(cached, prompt) if prompt[: len(cached)] == cached[: len(prompt)] else 0


@for_reusable_prefix("always one short")
def _one_short(cached: list[int], prompt: list[int]) -> int:
    """You always hold one token back. That is needed only when the cache covers the whole prompt. With nothing in
    common it gives -1, which as a slice keeps nearly all of a cache that is wrong."""
    return _common_prefix(cached, prompt) - 1


@for_reusable_prefix("last cached token never reused")
def _cache_one_short(cached: list[int], prompt: list[int]) -> int:
    """It is the prompt's last token that must be computed again, and not the cache's. Every call would feed one token
    more than it needs, which for a step of decode is two in place of one."""
    return reusable_prefix(cached[:-1], prompt)


@for_reusable_prefix("last index for the count")
def _last_index(cached: list[int], prompt: list[int]) -> int:
    """When nothing differs you are one short. A `for` loop that runs to its end leaves its variable at the last index,
    and not at the count. Every call would compute a token that the cache has already."""
    return reusable_prefix(cached[:-1], prompt[:-1] or prompt)


@for_reusable_prefix("no difference taken for no match")
def _argmin_of_nothing(cached: list[int], prompt: list[int]) -> int:
    """When nothing differs you return 0, as `argmin` and `argmax` do when all entries are alike. An ordinary turn would
    compute the whole chat again."""
    shared = reusable_prefix(cached, prompt)
    return shared if shared < _by_length.function(cached, prompt) else 0


# crop_cache

for_crop_cache = Mistakes()


@for_crop_cache("cache left as it was")
def _unchanged(cache: Cache, length: int) -> None:
    """The caller's cache has not changed. A slice is a new tensor, which you must assign to `layer.keys`; and a new
    list is lost when the function returns. The model would go on seeing text that was edited out."""


@for_crop_cache("wrong axis")
def _wrong_axis(cache: Cache, length: int) -> None:
    """You cut axis 1, which here is `kv_head`. Tokens lie along axis 2. A real model has fewer kv heads than a chat
    has tokens, so nothing would be cut, and there would be no error."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :length], layer.values[:, :length]


@for_crop_cache("values forgotten")
def _keys_only(cache: Cache, length: int) -> None:
    """You cropped the keys alone. The next call would find more values than keys, and crash."""
    for layer in cache:
        layer.keys = layer.keys[:, :, :length]


@for_crop_cache("newest tokens kept")
def _wrong_end(cache: Cache, length: int) -> None:
    """You kept the end. It is the start that two prompts share: the model would lose its system message, and keep
    the very text that was edited out."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :, -length:], layer.values[:, :, -length:]


@for_crop_cache("cut by a count")
def _by_count(cache: Cache, length: int) -> None:
    """You worked out how many tokens to remove, and sliced with minus that. But `[:-0]` is empty, and layers need
    not be equally long. An ordinary turn, which removes nothing, would wipe the cache. Slice to `length`."""
    surplus = cache[0].keys.shape[2] - length
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :, :-surplus], layer.values[:, :, :-surplus]


@for_crop_cache("last axis cut")
def _last_axis(cache: Cache, length: int) -> None:
    """`[..., :length]` cuts the last axis, which is `head_dim`. Tokens lie along axis 2. A short chat would crash, and
    a long one would not be cut at all."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[..., :length], layer.values[..., :length]


@for_crop_cache("prefix removed")
def _prefix_removed(cache: Cache, length: int) -> None:
    """You removed the first `length` tokens, and those are the ones to keep. The model would see nothing but the text
    that was edited out."""
    for layer in cache:
        layer.keys, layer.values = layer.keys[:, :, length:], layer.values[:, :, length:]


@for_crop_cache("keys stored as values")
def _keys_twice(cache: Cache, length: int) -> None:
    """`layer.values` now holds a slice of the keys. The shapes agree, so there would be no error, only nonsense."""
    for layer in cache:
        layer.keys = layer.values = layer.keys[:, :, :length]


# catch_up

for_catch_up = Mistakes()


@for_catch_up("right, but saves nothing")
def _saves_nothing(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """The logits are right, but you emptied the cache and fed every token. Each turn would cost as much as the whole
    chat, as it did at the top of this lesson."""
    cached_ids.clear()
    return catch_up(decoder, cache, cached_ids, ids)


@for_catch_up("never cropped")
def _never_cropped(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """You feed the right tokens, but on top of the ones that they replace. After an edit the model would see the old
    question and the new one run together."""
    del cached_ids[reusable_prefix(cached_ids, ids) :]
    logits = feed(decoder, cache, ids[len(cached_ids) :])
    cached_ids[:] = ids
    return logits


@for_catch_up("caller's cached_ids unchanged")
def _record_lost(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """The caller's list still describes the old cache. `cached_ids = ...` only rebinds your own name: use `del` and
    `extend`. In a chat the list would stay empty, and nothing would ever be reused."""
    return catch_up(decoder, cache, list(cached_ids), ids)


@for_catch_up("ids recorded too soon")
def _recorded_early(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """You recorded the new ids before the decoder had computed them. After a Ctrl-C the list claims tokens that
    the later layers never got, and the chat would go on with a hole in its memory."""
    before = list(cached_ids)
    cached_ids[:] = ids
    return catch_up(decoder, cache, before, ids)


@for_catch_up("old ids forgotten too late")
def _forgotten_late(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """You changed `cached_ids` only after the decoder had returned. After a Ctrl-C it still lists the tokens that
    you cropped, and undoing the edit would reuse keys that are gone. Shorten it before you crop."""
    logits = catch_up(decoder, cache, list(cached_ids), ids)
    cached_ids[:] = ids
    return logits


@for_catch_up("cropped only after an edit")
def _cropped_sometimes(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """You skip the crop when `cached_ids` has nothing to lose. But a Ctrl-C leaves tokens in the first layers that
    the list doesn't mention, and those layers would read them twice. Always crop."""
    if reusable_prefix(cached_ids, ids) < len(cached_ids):
        return catch_up(decoder, cache, cached_ids, ids)
    logits = feed(decoder, cache, ids[len(cached_ids) :])
    cached_ids[:] = ids
    return logits


@for_catch_up("prefix recorded twice")
def _recorded_twice(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """You added all of `ids` to a list that still held their prefix. It no longer describes the cache, so the next
    call would throw this one's work away. Add only the ids that you fed."""
    shared = reusable_prefix(cached_ids, ids)
    logits = catch_up(decoder, cache, cached_ids, ids)
    cached_ids[shared:] = ids
    return logits


@for_catch_up("arguments swapped")
def _swapped(decoder: ShortDecoder, cache: Cache, cached_ids: list[int], ids: list[int]) -> Tensor:
    """`reusable_prefix` takes the cached ids first. The other way round it holds back the cache's last token, and not
    the prompt's: each step of decode would feed two tokens, and "regenerate" none."""
    shared = reusable_prefix(ids, cached_ids)
    del cached_ids[shared:]
    crop_cache(cache, shared)
    logits = feed(decoder, cache, ids[shared:])
    cached_ids[:] = ids
    return logits


# chat_reply

for_chat_reply = Mistakes()


@for_chat_reply("right, but saves nothing")
def _own_cache(decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], *rest: Any) -> str:
    """The reply is right, but you made a cache of your own and left the caller's alone. That is what
    `model.generate` does, and why each turn is slower than the last."""
    return chat_reply(decoder, tokenizer, decoder.new_cache(), [], *rest)


@for_chat_reply("new text tokenized alone")
def _tokenized_apart(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """You tokenized only the text that is new, and joined its ids to the cached ones. A token can span the join, so
    the model would read a split that it never met in training, and answer differently from a fresh run."""
    old = tokenizer.decode(cached_ids)
    ids = cached_ids + tokenizer.encode(prompt[len(old) :]) if prompt.startswith(old) else tokenizer.encode(prompt)
    return continue_reply(decoder, tokenizer, cache, cached_ids, ids, limit, stop).partition(stop)[0]


@for_chat_reply("stop string kept")
def _stop_kept(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, *rest: Any
) -> str:
    """You stop at the right time, but return the stop string too. It would go into the history, and the next prompt
    would have two "< user>:" in a row."""
    return continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), *rest)


@for_chat_reply("stop string missed")
def _stop_missed(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """You ran past the stop string. It can start inside one token and end inside another, so look for it in the
    decoded text of the whole reply. The bot would go on to write the user's lines too, up to the limit."""
    return continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), limit, "never said")


@for_chat_reply("cut afterwards")
def _cut_afterwards(*arguments: Any) -> str:
    """The reply is right, but you ran to the limit and cut it afterwards. A one-word answer would take as long as
    an essay."""
    return _stop_missed.function(*arguments).partition(arguments[-1])[0]


@for_chat_reply("end token ignored")
def _end_ignored(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """You went on past `tokenizer.eos_token_id`. After its end token a model starts on some unrelated text, which
    would be shown as part of the reply."""
    reply: list[int] = []
    while len(reply) < limit and stop not in tokenizer.decode(reply):
        reply.append(int(catch_up(decoder, cache, cached_ids, tokenizer.encode(prompt) + reply).argmax()))
    return tokenizer.decode(reply).partition(stop)[0]


@for_chat_reply("stop string sought only at the end")
def _only_at_end(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """A stop string can end in the middle of a token, and then the reply never ends with it. The bot would run on to
    the limit. Use `in`, and not `endswith`."""
    reply = continue_reply(decoder, tokenizer, cache, cached_ids, tokenizer.encode(prompt), limit, stop, str.endswith)
    return reply.partition(stop)[0]


@for_chat_reply("only the newest token passed")
def _newest_only(
    decoder: ShortDecoder, tokenizer: Any, cache: Cache, cached_ids: list[int], prompt: str, limit: int, stop: str
) -> str:
    """`catch_up` takes the whole sequence, and finds what is new by itself. It takes one token alone for a new chat,
    and empties the cache, so the model would forget the question after one word."""
    reply: list[int] = []
    while len(reply) < limit and stop not in tokenizer.decode(reply) and tokenizer.eos_token_id not in reply:
        reply.append(int(catch_up(decoder, cache, cached_ids, reply[-1:] or tokenizer.encode(prompt)).argmax()))
    return tokenizer.decode(reply, skip_special_tokens=True).partition(stop)[0]


# first_kept_turn

for_first_kept_turn = Mistakes()


def _replay(lengths: list[int], overflows: Callable[[int], bool], room: Callable[[int], int]) -> int:
    """`first_kept_turn`, given when to cut, and how many earlier tokens may stay beside a new turn."""
    start = 0
    for new, length in enumerate(lengths):
        if overflows(sum(lengths[start : new + 1])):
            start = next((first for first in range(start, new) if sum(lengths[first:new]) <= room(length)), new)
    return start


@for_first_kept_turn("fewest turns dropped")
def _fewest(lengths: list[int], budget: int) -> int:
    """You drop just enough to fit. The window is then full again at once, so its start moves on every turn, and
    every turn computes all of it again."""
    return _replay(lengths, lambda total: total > budget, lambda length: budget - length)


@for_first_kept_turn("no replay")
def _no_replay(lengths: list[int], budget: int) -> int:
    """You cut once, counting back from the newest turn. That start moves along with every new turn, so the cache is
    still lost each time. Go through the turns from the first, and let `start` stay put while they fit."""
    if sum(lengths) <= budget:
        return 0
    earlier, room = lengths[:-1], min(budget // 2, budget - lengths[-1])
    return next((first for first in range(len(earlier)) if sum(earlier[first:]) <= room), len(earlier))


@for_first_kept_turn("a long turn still overflows")
def _half_only(lengths: list[int], budget: int) -> int:
    """You cut the earlier turns to half the budget, and this new turn is longer than the other half. The prompt
    would eat into the room for the reply, or pass the end of the context."""
    return _replay(lengths, lambda total: total > budget, lambda _: budget // 2)


@for_first_kept_turn("new turn counted in the half")
def _half_with_new(lengths: list[int], budget: int) -> int:
    """You cut until the new turn fits into half the budget too. The half is for the earlier turns alone: after one
    long message, the model would remember nothing that came before it."""
    return _replay(lengths, lambda total: total > budget, lambda length: budget // 2 - length)


@for_first_kept_turn("cut when exactly full")
def _cut_early(lengths: list[int], budget: int) -> int:
    """A window of exactly `budget` tokens fits. You would forget half of the chat, and lose the cache, a turn before
    there is any need."""
    return _replay(lengths, lambda total: total >= budget, lambda length: min(budget // 2, budget - length))


@for_first_kept_turn("new turn dropped")
def _newest_dropped(lengths: list[int], budget: int) -> int:
    """The newest turn is too long for the budget, and you dropped it too. The model would be asked to reply to
    nothing. Keep it, so that the caller can say that it is too long."""
    start = first_kept_turn(lengths, budget)
    return start + (lengths[-1] > budget)


@for_first_kept_turn("cut at every turn")
def _always_cut(lengths: list[int], budget: int) -> int:
    """You cut to half even when the new turn fits. The window's start would move on every turn, and half of the
    context would go unused. Cut only on an overflow."""
    return _replay(lengths, lambda _: True, lambda length: min(budget // 2, budget - length))


@for_first_kept_turn("one turn dropped at a time")
def _if_for_while(lengths: list[int], budget: int) -> int:
    """On an overflow you drop a single turn, as an `if` does where a `while` is needed. The window would stay full, or
    too full, and lose its cache at every turn."""
    start = 0
    for new in range(1, len(lengths)):
        start += sum(lengths[start : new + 1]) > budget
    return start


@for_first_kept_turn("newest turns dropped")
def _wrong_turns(lengths: list[int], budget: int) -> int:
    """You drop from the end of the window, as `pop()` does, and the oldest turn is at index 0. The model would forget
    what was said a moment ago."""
    window: list[int] = []
    for length in lengths:
        room = min(budget // 2, budget - length) if sum(window) + length > budget else budget
        window = [kept for index, kept in enumerate(window) if sum(window[: index + 1]) <= room] + [length]
    return len(lengths) - len(window)
