"""Lesson 09's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import statistics
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.checking import Mistakes
from helpers.course.checks.speed_limit.reference import (
    Action,
    bytes_read,
    decode_step,
    median_seconds,
    speed_limit,
    static_attention,
)
from helpers.course.short_decoder import attend, rotate
from helpers.course.static_cache import Cache, StaticLayer

# median_seconds

for_median_seconds = Mistakes()


def _samples(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> list[float]:
    samples = []
    for _ in range(repeats):
        start = clock()
        action()
        wait()
        samples.append(clock() - start)
    return samples


@for_median_seconds("no warm-up")
def _cold(*arguments: Any) -> float:
    """You timed the first call, which pays for setting up. For a compiled model you would be timing the compiler."""
    return statistics.median(_samples(*arguments))


@for_median_seconds("no waiting")
def _unwaited(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """You read the clock with the work still queued. On a GPU, any model would seem to beat the speed limit."""
    return median_seconds(action, repeats, clock, lambda: None)


@for_median_seconds("warm-up not waited for")
def _leaked(action: Action, *rest: Any) -> float:
    """The warm-up was still queued when you started the clock, so the first sample pays for it too."""
    action()
    return statistics.median(_samples(action, *rest))


@for_median_seconds("mean for median")
def _mean(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """You took the mean. One pause for another program would then decide which of two models is faster."""
    action()
    wait()
    return statistics.mean(_samples(action, repeats, clock, wait))


@for_median_seconds("clock started once")
def _started_once(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """Each of your samples includes all those before it, so the more you repeated, the slower the model would seem.
    Read the start anew for each call."""
    action()
    wait()
    return statistics.median(accumulate(_samples(action, repeats, clock, wait)))


@for_median_seconds("upper middle for median")
def _upper_middle(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """An even number of samples has two in the middle, and the median is halfway between them. Of two runs, you would
    report the one that was interrupted. Use `statistics.median`."""
    action()
    wait()
    return statistics.median_high(_samples(action, repeats, clock, wait))


# bytes_read

for_bytes_read = Mistakes()


@for_bytes_read("four bytes a weight")
def _always_fp32(model: Any) -> int:
    """You assumed fp32. Most checkpoints are in 16 bits, and their limit is twice what you would predict."""
    return bytes_read(model) // model.dtype.itemsize * 4


@for_bytes_read("weights counted, not bytes")
def _counted(model: Any) -> int:
    """That is the number of weights. Memory delivers bytes, and the difference is all that quantizing gains."""
    return bytes_read(model) // model.dtype.itemsize


@for_bytes_read("one table too many")
def _whole_table(model: Any) -> int:
    """An untied model comes out one table too large, which adds a gigabyte to Llama-3.1-8B. Either you count the
    embedding table, of which a step looks up one row, or you add the head, which `parameters()` has already."""
    return sum(weight.nbytes for weight in model.parameters())


@for_bytes_read("tied head left out")
def _no_head(model: Any) -> int:
    """A tied table is also the head, which reads all of it. In SmolLM2-135M that is a fifth of the bytes."""
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes


@for_bytes_read("tied table counted twice")
def _tied_twice(model: Any) -> int:
    """A tied table counts once, though `state_dict()` lists it under both of its names. You would add a fifth to
    SmolLM2-135M."""
    head = model.get_output_embeddings().weight
    return bytes_read(model) + head.nbytes * (head is model.get_input_embeddings().weight)


@for_bytes_read("tied and untied swapped")
def _tie_backwards(model: Any) -> int:
    """You leave the table out when it is tied, and count it when it isn't. It is the tied one that a step reads in
    full, as the head. Every model would be off by a whole table."""
    return _whole_table.function(model) + _no_head.function(model) - bytes_read(model)


# speed_limit

for_speed_limit = Mistakes()


@for_speed_limit("weights read for every token")
def _read_each(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The tokens of a step share one reading of the weights. By your count, batching would gain nothing."""
    return speed_limit(weights, step_bytes, 1, bandwidth, flops)


@for_speed_limit("no roof")
def _memory_only(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You left out the arithmetic, so a prompt of any length would seem to take as long as one token."""
    return tokens * bandwidth / step_bytes


@for_speed_limit("one operation a weight")
def _one_flop(weights: float, *rest: Any) -> float:
    """Each weight is multiplied and then added, which makes two. Your limit for prefill is twice too high."""
    return speed_limit(weights / 2, *rest)


@for_speed_limit("times added")
def _added(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """Reading and arithmetic overlap, so only the slower counts. A good kernel would beat your limit."""
    return tokens / (step_bytes / bandwidth + 2 * weights * tokens / flops)


@for_speed_limit("arithmetic for one token only")
def _one_token(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The tokens of a step share the reading, but each needs its own arithmetic. By your count, a prompt of any length
    would take as long as one token."""
    return tokens * speed_limit(weights, step_bytes, 1, bandwidth, flops)


@for_speed_limit("the quicker of the two")
def _quicker(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """A step must wait for both, so it takes the *larger* time. You would promise decoding the speed of prefill."""
    return tokens / min(step_bytes / bandwidth, 2 * weights * tokens / flops)


@for_speed_limit("steps counted, not tokens")
def _steps(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """That is steps a second, and each step feeds `tokens`. Prefill would seem slower than decoding."""
    return speed_limit(weights, step_bytes, tokens, bandwidth, flops) / tokens


# static_attention

for_static_attention = Mistakes()


@for_static_attention("cache replaced, not written")
def _replaced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """The caller's cache stays empty, so each token would forget all before it. Do you make new tensors, as
    `index_copy` does without its underscore?"""
    copy = StaticLayer(layer.keys.clone(), layer.values.clone(), layer.positions)
    return static_attention(queries, keys, values, copy, frequencies)


@for_static_attention("unused slots seen")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Nothing hides the later slots. Even a key of zeros gets a share of the softmax, so the larger the cache, the
    more the real tokens would be drowned."""
    static_attention(queries, keys, values, layer, frequencies)
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, torch.tensor(True))


@for_static_attention("nothing rotated")
def _unrotated(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """A slot's place tells attention nothing. Without `rotate` the model would lose the order of the words."""
    return static_attention(queries, keys, values, layer, frequencies * 0)


@for_static_attention("position read by Python")
def _sliced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """You cut the cache at a position, so a shape depends on a value. No one graph could serve every step. Attend
    to every slot, and let the mask hide the rest."""
    end = int(layer.positions[-1]) + 1
    used = StaticLayer(layer.keys[:, :, :end], layer.values[:, :, :end], layer.positions)
    return static_attention(queries, keys, values, used, frequencies)


@for_static_attention("keys not rotated")
def _keys_unrotated(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """You rotate the queries, but store the keys as they came. The model would take every earlier token to stand at
    position 0."""
    return static_attention(queries, rotate(keys, -layer.positions, frequencies), values, layer, frequencies)


@for_static_attention("one mask for every query")
def _last_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Every query sees up to the last new token. Decoding would be right, but in prefill each token would read those
    after it. The mask needs a row for each position."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[-1]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


@for_static_attention("mask of floats")
def _float_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """A mask of floats is added to the scores, so its zeros hide nothing, and the model would attend to junk. Leave
    it as booleans."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[:, None]
    queries = rotate(queries, layer.positions, frequencies)
    return F.scaled_dot_product_attention(queries, layer.keys, layer.values, mask.float(), enable_gqa=True)


@for_static_attention("mask backwards")
def _later_slots(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Each query sees the slots from its own onwards, so the model would read junk in place of the prompt. `True`
    means "may see", which holds where the slot is `<=` the position."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) >= layer.positions[:, None]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


# decode_step

for_decode_step = Mistakes()


@for_decode_step("a branch on a value")
def _branched(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """An `if` on a tensor needs its value, so the graph ends there and a GPU is waited for. Use `torch.where`."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    for row in range(len(tokens)):
        if tokens[row] == end_id:
            chosen[row] = end_id
    return chosen, position


@for_decode_step("a trip through Python")
def _listed(*arguments: Any) -> Any:
    """`item()`, `int()` and `tolist()` hand a number to Python. A GPU would stand idle at every token, and the step
    couldn't be recorded as a CUDA graph."""
    chosen, position = decode_step(*arguments)
    return torch.tensor([[row.item()] for row in chosen]), position


@for_decode_step("finished rows go on")
def _never_ends(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """The branch is gone, and so is what it did. A row that has ended would go on to write the user's next turn."""
    return decode_step(decoder, tokens, position, cache, -1)


@for_decode_step("position stands still")
def _stuck(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """Every token is written to the same slot, so the model would remember only the last word of its reply."""
    return decode_step(decoder, tokens, position, cache, end_id)[0], position


@for_decode_step("branches swapped")
def _swapped(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """`torch.where(condition, a, b)` takes `a` where the condition is true. Your running rows would repeat one token
    for ever, and only those that had ended would go on."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    return torch.where(tokens == end_id, chosen, tokens), position


@for_decode_step("running rows ended")
def _all_ended(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """You give `end_id` to the rows that have *not* ended, so every reply would stop at once.
    `torch.where(condition, a, b)` takes `a` where the condition is true."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    return torch.where(tokens == end_id, chosen, end_id), position
