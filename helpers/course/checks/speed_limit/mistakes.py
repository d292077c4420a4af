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
    """You time the first call, which pays for setting up. For a compiled model you would be timing the compiler."""
    return statistics.median(_samples(*arguments))


@for_median_seconds("no waiting")
def _unwaited(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """No work finishes between your two readings of the clock. A GPU only queues work, so any model would seem to beat
    the speed limit. Call `action()` and then `wait()` between the readings."""
    return right.median_seconds(action, repeats, clock, lambda: None)


@for_median_seconds("warm-up not waited for")
def _leaked(action: Action, *rest: Any) -> float:
    """The warm-up is still queued when you start the clock, so the first sample pays for the warm-up too."""
    action()
    return statistics.median(_samples(action, *rest))


@for_median_seconds("upper middle for median")
def _upper_middle(action: Action, repeats: int, *rest: Any) -> float:
    """An even number of samples has two in the middle, and the median is halfway between them. Of two runs, you would
    report the one that was interrupted. Use `statistics.median`."""
    return statistics.median_high(_samples(action, repeats + 1, *rest)[1:])


for_bytes_read = Mistakes()


@for_bytes_read("four bytes a weight")
def _always_fp32(model: Any) -> int:
    """You assume fp32. Most checkpoints are in 16 bits, and their speed limit is twice what you would predict."""
    return right.bytes_read(model) // model.dtype.itemsize * 4


@for_bytes_read("weights counted, not bytes")
def _counted(model: Any) -> int:
    """That is the number of weights. Memory delivers bytes, and by your count quantizing would gain nothing."""
    return right.bytes_read(model) // model.dtype.itemsize


@for_bytes_read("one table too many")
def _whole_table(model: Any) -> int:
    """An untied model comes out one table too large, which adds a gigabyte to Llama-3.1-8B. A step reads all of the
    output head, but looks up only one row of the embedding table."""
    return sum(weight.nbytes for weight in model.parameters())


@for_bytes_read("tied head left out")
def _no_head(model: Any) -> int:
    """You leave out the table of a tied model, where it is also the head, which reads all of it. In SmolLM2-135M that
    is a fifth of the bytes. A tied model has two modules that share one `weight`, and `parameters()` lists it once."""
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes


for_speed_limit = Mistakes()


@for_speed_limit("weights read for every token")
def _read_each(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The tokens of a step share one reading of the weights. By your count, batching would gain nothing."""
    return right.speed_limit(weights, step_bytes, 1, bandwidth, flops)


@for_speed_limit("no roof")
def _memory_only(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The arithmetic never limits your result, so a prompt of any length would seem to take as long as one token."""
    return tokens * bandwidth / step_bytes


@for_speed_limit("times added")
def _added(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """Reading and arithmetic overlap, so only the slower counts. A good kernel would beat your limit."""
    return tokens / (step_bytes / bandwidth + 2 * weights * tokens / flops)


@for_speed_limit("steps counted, not tokens")
def _steps(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """That is steps a second, and each step feeds `tokens`. Prefill would seem slower than decoding."""
    return right.speed_limit(weights, step_bytes, tokens, bandwidth, flops) / tokens


for_static_attention = Mistakes()


@for_static_attention("unused slots seen")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Nothing hides the later slots. Even a key of zeros gets a share of the softmax, so the larger the cache, the
    more the real tokens would be drowned."""
    right.static_attention(queries, keys, values, layer, frequencies)
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, torch.tensor(True))


@for_static_attention("one mask for every query")
def _last_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Every query sees up to the last new token. Decoding would be right, but in prefill each token would read those
    after it. The mask needs a row for each position."""
    right.static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[-1]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


@for_static_attention("position read by Python")
def _sliced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Your code needs a tensor's value as a Python number, as `int(position)` or a slice of the cache does. One graph
    can't then serve every step. Index with the tensor of positions, and let the mask hide the unused slots."""
    end = int(layer.positions[-1]) + 1
    used = StaticLayer(layer.keys[:, :, :end], layer.values[:, :, :end], layer.positions)
    return right.static_attention(queries, keys, values, used, frequencies)


for_decode_step = Mistakes()


@for_decode_step("a branch on a value")
def _branched(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """An `if` on a tensor needs its value, so the graph ends there and Python waits for the GPU. Use `torch.where`."""
    chosen, position = right.decode_step(decoder, tokens, position, cache, -1)
    for row in range(len(tokens)):
        if tokens[row] == end_id:
            chosen[row] = end_id
    return chosen, position


@for_decode_step("a trip through Python")
def _listed(*arguments: Any) -> Any:
    """`item()`, `int()` and `tolist()` hand a number to Python. A GPU would stand idle at every token, and the step
    couldn't be recorded as a CUDA graph."""
    chosen, position = right.decode_step(*arguments)
    return torch.tensor([[row.item()] for row in chosen]), position


@for_decode_step("finished rows go on")
def _never_ends(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """A row whose token is `end_id` should repeat that token. Yours goes on, and would write the user's next turn."""
    return right.decode_step(decoder, tokens, position, cache, -1)
