"""Lesson 09's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.course.checking import Mistakes
from helpers.course.checks.speed_limit import reference as right
from helpers.course.checks.speed_limit.reference import Action
from helpers.course.short_decoder import attend, rotate
from helpers.course.static_cache import Cache, StaticLayer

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
    """You time the first call, which does extra work to set things up. For a compiled model, that sample would measure
    the compiler."""
    return statistics.median(_samples(*arguments))


@for_median_seconds("no waiting")
def _unwaited(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """No work finishes between your two readings of the clock. On a GPU, `action()` only puts its work in a queue, so
    any model would seem to beat the speed limit. Wait for the work before you read the clock again."""
    return right.median_seconds(action, repeats, clock, lambda: None)


@for_median_seconds("warm-up not waited for")
def _leaked(action: Action, *rest: Any) -> float:
    """The warm-up's work is still in the queue when you start the clock, so the first sample includes the time of the
    warm-up."""
    action()
    return statistics.median(_samples(action, *rest))


@for_median_seconds("upper middle for median")
def _upper_middle(action: Action, repeats: int, *rest: Any) -> float:
    """An even number of samples has two samples in the middle, and the median is halfway between them. You take the
    larger one, so of two runs you would report the run that was interrupted. Use `statistics.median`."""
    return statistics.median_high(_samples(action, repeats + 1, *rest)[1:])


for_bytes_read = Mistakes()


@for_bytes_read("four bytes a weight")
def _always_fp32(model: Any) -> int:
    """You count 4 bytes for every weight, which is right only for fp32. Most models are published in 16 bits, and their
    speed limit is twice what you would predict."""
    return right.bytes_read(model) // model.dtype.itemsize * 4


@for_bytes_read("weights counted, not bytes")
def _counted(model: Any) -> int:
    """You return the number of weights, not the number of bytes. Bandwidth is measured in bytes, and by your count a
    quantized model would be no faster."""
    return right.bytes_read(model) // model.dtype.itemsize


@for_bytes_read("one table too many")
def _whole_table(model: Any) -> int:
    """You count the embedding table of an untied model. A step reads all of the output head, but looks up only one row
    of the embedding table. For Llama-3.1-8B, your result would be a gigabyte too large."""
    return sum(weight.nbytes for weight in model.parameters())


@for_bytes_read("tied head left out")
def _no_head(model: Any) -> int:
    """You leave out the embedding table of a tied model. That table is also the output head, so a step reads all of it.
    In SmolLM2-135M the table is a fifth of the bytes. A tied model has two modules that share one `weight`, and
    `parameters()` lists that weight once."""
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes


for_speed_limit = Mistakes()


@for_speed_limit("weights read for every token")
def _read_each(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You count one reading of the weights for each token. All the tokens of a step share one reading. By your count, a
    batch would be no faster than a single text."""
    return right.speed_limit(weights, step_bytes, 1, bandwidth, flops)


@for_speed_limit("no roof")
def _memory_only(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You count only the time to read the weights. A step of many tokens is limited by its arithmetic. By your count, a
    prompt of any length would take as long as one token."""
    return tokens * bandwidth / step_bytes


@for_speed_limit("times added")
def _added(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You add the two times. The machine reads and does arithmetic at the same time, so a step takes only as long as
    the slower job. Well-written code would run faster than your limit."""
    return tokens / (step_bytes / bandwidth + 2 * weights * tokens / flops)


@for_speed_limit("steps counted, not tokens")
def _steps(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You return steps a second, but each step feeds `tokens` tokens. By your count, prefill would be slower than
    decode."""
    return right.speed_limit(weights, step_bytes, tokens, bandwidth, flops) / tokens


for_static_attention = Mistakes()


@for_static_attention("unused slots seen")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Your queries see every slot, including the slots that are not in use. Even a key of zeros gets a share of the
    attention weights. The larger the cache, the less weight the real tokens would get."""
    right.static_attention(queries, keys, values, layer, frequencies)
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, torch.tensor(True))


@for_static_attention("one mask for every query")
def _last_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Every query sees all the slots up to the last new token. Decode would be right, but in prefill each token would
    see the tokens after it. The mask needs one row for each position."""
    right.static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[-1]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


@for_static_attention("position read by Python")
def _sliced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Your code needs a tensor's value as a Python number, as `int(position)` or a slice of the cache does. Then one
    graph can't serve every step. Index with the tensor of positions, and let the mask hide the unused slots."""
    end = int(layer.positions[-1]) + 1
    used = StaticLayer(layer.keys[:, :, :end], layer.values[:, :, :end], layer.positions)
    return right.static_attention(queries, keys, values, used, frequencies)


for_decode_step = Mistakes()


@for_decode_step("a branch on a value")
def _branched(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """An `if` on a tensor needs the tensor's value. The graph must end at the `if`, and Python must wait for the GPU.
    Let a tensor operation make the choice, as `torch.where` does."""
    chosen, position = right.decode_step(decoder, tokens, position, cache, -1)
    for row in range(len(tokens)):
        if tokens[row] == end_id:
            chosen[row] = end_id
    return chosen, position


@for_decode_step("a trip through Python")
def _listed(*arguments: Any) -> Any:
    """`item()`, `int()` and `tolist()` hand a tensor's value to Python. A GPU would stand idle at every token, and the
    step couldn't be recorded as a CUDA graph."""
    chosen, position = right.decode_step(*arguments)
    return torch.tensor([[row.item()] for row in chosen]), position


@for_decode_step("finished rows go on")
def _never_ends(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """A row whose token is `end_id` is finished, and should repeat that token. Your step chooses a new token for that
    row, so a chat model would go on to write the user's next turn."""
    return right.decode_step(decoder, tokens, position, cache, -1)
