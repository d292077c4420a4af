"""Lesson 09: the speed limit. Time is a fake clock's, and tracing uses no compiler."""

import inspect
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as memoized
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.checking import Case, Exercise, Unmet, mistake, require, unwatched
from helpers.course.checking.compare import same
from helpers.course.checks import props
from helpers.course.short_decoder import ShortDecoder, attend, rotate
from helpers.course.static_cache import Cache, StaticLayer, cache_shape, empty_cache, static_attention
from helpers.course.tiny import tiny_model

Action = Callable[[], Any]


@contextmanager
def _traced(answer: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Run `answer` as torch.compile traces it, and object to a graph break, a read by Python, or a second graph."""
    function, graphs = inspect.unwrap(answer), []

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    with unwatched(), torch.no_grad():
        compiled = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
        try:
            yield compiled
            reads = any(node.target in ("item", "tolist") for graph in graphs for node in graph.graph.nodes)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise Unmet(f"It runs in Python, but the graph breaks. torch says: {str(error).splitlines()[0]}") from None
        finally:
            torch._dynamo.reset_code(entry.__code__)
    require(not reads, "It runs in Python, but reads a number out of a tensor, which waits for the device.")
    require(len(graphs) == 1, f"It was compiled {len(graphs)} times, where one graph should serve every call.")


def _traced_if_right(observe: Callable[[Any], Any], answer: Callable[..., Any], reference: Callable[..., Any]) -> Any:
    """Tracing is slow, and tells nothing more about an answer that is wrong in Python."""
    in_python = observe(answer)
    if not same(observe(reference), in_python, Exercise.tolerance):
        return in_python
    with _traced(answer) as compiled:
        return observe(compiled)


# median_seconds


def median_seconds(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    action()
    samples = []
    for _ in range(repeats):
        wait()
        start = clock()
        action()
        wait()
        samples.append(clock() - start)
    return statistics.median(samples)


class _Device:
    """Like a GPU, it queues work, and time passes only when someone waits for it."""

    def __init__(self, durations: list[float]) -> None:
        self.durations, self.calls, self.now, self.queued = durations, 0, 100.0, 0.0
        self.clock_read = False

    def action(self) -> None:
        require(self.calls < len(self.durations), "It called `action` more often than once, and then `repeats` times.")
        self.queued += self.durations[self.calls]
        self.calls += 1

    def wait(self) -> None:
        self.now, self.queued = self.now + self.queued, 0.0

    def clock(self) -> float:
        self.clock_read = True
        return self.now


def _observe_timing(answer: Callable[..., Any], durations: list[float]) -> dict[str, Any]:
    device = _Device(durations)
    seconds = answer(device.action, len(durations) - 1, device.clock, device.wait)
    require(device.clock_read, "It never called `clock`. Read the time from that, and not from the `time` module.")
    return {"seconds": seconds, "calls": device.calls}


def _samples(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> list[float]:
    samples = []
    for _ in range(repeats):
        start = clock()
        action()
        wait()
        samples.append(clock() - start)
    return samples


@mistake("no warm-up")
def _cold(*arguments: Any) -> float:
    """You timed the first call, which pays for setting up. For a compiled model you would be timing the compiler."""
    return statistics.median(_samples(*arguments))


@mistake("no waiting")
def _unwaited(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """You read the clock with the work still queued. On a GPU, any model would seem to beat the speed limit."""
    return median_seconds(action, repeats, clock, lambda: None)


@mistake("warm-up not waited for")
def _leaked(action: Action, *rest: Any) -> float:
    """The warm-up was still queued when you started the clock, so the first sample pays for it too."""
    action()
    return statistics.median(_samples(action, *rest))


@mistake("mean for median")
def _mean(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """You took the mean. One pause for another program would then decide which of two models is faster."""
    action()
    wait()
    return statistics.mean(_samples(action, repeats, clock, wait))


@mistake("clock started once")
def _started_once(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """Each of your samples includes all those before it, so the more you repeated, the slower the model would seem.
    Read the start anew for each call."""
    action()
    wait()
    return statistics.median(accumulate(_samples(action, repeats, clock, wait)))


@mistake("upper middle for median")
def _upper_middle(action: Action, repeats: int, clock: Callable[[], float], wait: Action) -> float:
    """An even number of samples has two in the middle, and the median is halfway between them. Of two runs, you would
    report the one that was interrupted. Use `statistics.median`."""
    action()
    wait()
    return statistics.median_high(_samples(action, repeats, clock, wait))


MEDIAN_SECONDS = Exercise(
    reference=median_seconds,
    examples=[([30.0, 2.0],), ([30.0, 2.0, 10.0, 3.0],), ([30.0, 1.0, 4.0, 2.0, 9.0],)],
    draw=lambda rng: ([50.0, *map(float, rng.sample(range(1, 30), rng.randint(1, 6)))],),
    run=_observe_timing,
    shown=lambda durations: {"seconds that each call takes": durations, "repeats": len(durations) - 1},
    mistakes=[_cold, _unwaited, _leaked, _mean, _started_once, _upper_middle],
)


# bytes_read


def bytes_read(model: Any) -> int:
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    total = sum(weight.nbytes for weight in model.parameters())
    return total if table is head else total - table.nbytes


@memoized
def _model(tied: bool, dtype: torch.dtype, vocab: int) -> Any:
    return tiny_model("llama", vocab, tie_word_embeddings=tied).to(dtype)


@mistake("four bytes a weight")
def _always_fp32(model: Any) -> int:
    """You assumed fp32. Most checkpoints are in 16 bits, and their limit is twice what you would predict."""
    return bytes_read(model) // model.dtype.itemsize * 4


@mistake("weights counted, not bytes")
def _counted(model: Any) -> int:
    """That is the number of weights. Memory delivers bytes, and the difference is all that quantizing gains."""
    return bytes_read(model) // model.dtype.itemsize


@mistake("one table too many")
def _whole_table(model: Any) -> int:
    """An untied model comes out one table too large, which adds a gigabyte to Llama-3.1-8B. Either you count the
    embedding table, of which a step looks up one row, or you add the head, which `parameters()` has already."""
    return sum(weight.nbytes for weight in model.parameters())


@mistake("tied head left out")
def _no_head(model: Any) -> int:
    """A tied table is also the head, which reads all of it. In SmolLM2-135M that is a fifth of the bytes."""
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes


@mistake("tied table counted twice")
def _tied_twice(model: Any) -> int:
    """A tied table counts once, though `state_dict()` lists it under both of its names. You would add a fifth to
    SmolLM2-135M."""
    head = model.get_output_embeddings().weight
    return bytes_read(model) + head.nbytes * (head is model.get_input_embeddings().weight)


@mistake("tied and untied swapped")
def _tie_backwards(model: Any) -> int:
    """You leave the table out when it is tied, and count it when it isn't. It is the tied one that a step reads in
    full, as the head. Every model would be off by a whole table."""
    return _whole_table.function(model) + _no_head.function(model) - bytes_read(model)


BYTES_READ = Exercise(
    reference=bytes_read,
    examples=[(tied, dtype, 32) for dtype in (torch.float32, torch.bfloat16) for tied in (True, False)],
    draw=lambda rng: (rng.random() < 0.5, rng.choice([torch.float32, torch.float16]), rng.choice([24, 48])),
    draws=8,
    run=lambda answer, *case: answer(_model(*case)),
    shown=lambda tied, dtype, vocab: {"tied": tied, "dtype": dtype, "embedding table": (vocab, 32)},
    mistakes=[_always_fp32, _counted, _whole_table, _no_head, _tied_twice, _tie_backwards],
)


# speed_limit


def speed_limit(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    return tokens / max(step_bytes / bandwidth, 2 * weights * tokens / flops)


@mistake("weights read for every token")
def _read_each(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The tokens of a step share one reading of the weights. By your count, batching would gain nothing."""
    return speed_limit(weights, step_bytes, 1, bandwidth, flops)


@mistake("no roof")
def _memory_only(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """You left out the arithmetic, so a prompt of any length would seem to take as long as one token."""
    return tokens * bandwidth / step_bytes


@mistake("one operation a weight")
def _one_flop(weights: float, *rest: Any) -> float:
    """Each weight is multiplied and then added, which makes two. Your limit for prefill is twice too high."""
    return speed_limit(weights / 2, *rest)


@mistake("times added")
def _added(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """Reading and arithmetic overlap, so only the slower counts. A good kernel would beat your limit."""
    return tokens / (step_bytes / bandwidth + 2 * weights * tokens / flops)


@mistake("arithmetic for one token only")
def _one_token(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """The tokens of a step share the reading, but each needs its own arithmetic. By your count, a prompt of any length
    would take as long as one token."""
    return tokens * speed_limit(weights, step_bytes, 1, bandwidth, flops)


@mistake("the quicker of the two")
def _quicker(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """A step must wait for both, so it takes the *larger* time. You would promise decoding the speed of prefill."""
    return tokens / min(step_bytes / bandwidth, 2 * weights * tokens / flops)


@mistake("steps counted, not tokens")
def _steps(weights: float, step_bytes: float, tokens: int, bandwidth: float, flops: float) -> float:
    """That is steps a second, and each step feeds `tokens`. Prefill would seem slower than decoding."""
    return speed_limit(weights, step_bytes, tokens, bandwidth, flops) / tokens


def _draw_limit(rng: random.Random) -> Case:
    weights = rng.randint(1, 80) * 1e8
    machine = rng.randint(20, 90) * 1e9, rng.randint(2, 9) * rng.choice([1e10, 1e11, 1e11])
    return weights, weights * rng.choice([1, 2, 4]), rng.choice([1, 2, 4, 64, 512]), *machine


SPEED_LIMIT = Exercise(
    reference=speed_limit,
    examples=[(1e9, 2e9, tokens, 2e10, 2e11) for tokens in (1, 4, 50)] + [(1e9, 5e8, 1, 1e11, 1e11)],
    draw=_draw_limit,
    mistakes=[_read_each, _memory_only, _one_flop, _added, _one_token, _quicker, _steps],
)


# static_attention

_FREQUENCIES = torch.tensor([1.0, 0.3])


def _observe_attention(answer: Callable[..., Any], start: int, new: int, slots: int, traced: bool) -> dict[str, Any]:
    def feed(function: Callable[..., Any]) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(start)
        queries, keys, values, *held = (
            torch.randn(2, heads, length, 4, generator=generator)
            for heads, length in [(4, new), (2, new), (2, new), (2, slots), (2, slots)]
        )
        layer = StaticLayer(held[0], held[1], torch.arange(start, start + new))
        before = torch.stack(held)
        result = function(queries, keys, values, layer, _FREQUENCIES)
        require(not torch.equal(before, torch.stack(held)), "`layer.keys` and `layer.values` have not changed.")
        return {"result": result, "cached keys": held[0], "cached values": held[1]}

    return _traced_if_right(feed, answer, static_attention) if traced else feed(answer)


@mistake("cache replaced, not written")
def _replaced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """The caller's cache stays empty, so each token would forget all before it. Do you make new tensors, as
    `index_copy` does without its underscore?"""
    copy = StaticLayer(layer.keys.clone(), layer.values.clone(), layer.positions)
    return static_attention(queries, keys, values, copy, frequencies)


@mistake("unused slots seen")
def _unmasked(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Nothing hides the later slots. Even a key of zeros gets a share of the softmax, so the larger the cache, the
    more the real tokens would be drowned."""
    static_attention(queries, keys, values, layer, frequencies)
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, torch.tensor(True))


@mistake("nothing rotated")
def _unrotated(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """A slot's place tells attention nothing. Without `rotate` the model would lose the order of the words."""
    return static_attention(queries, keys, values, layer, frequencies * 0)


@mistake("position read by Python")
def _sliced(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """You cut the cache at a position, so a shape depends on a value. No one graph could serve every step. Attend
    to every slot, and let the mask hide the rest."""
    end = int(layer.positions[-1]) + 1
    used = StaticLayer(layer.keys[:, :, :end], layer.values[:, :, :end], layer.positions)
    return static_attention(queries, keys, values, used, frequencies)


@mistake("keys not rotated")
def _keys_unrotated(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """You rotate the queries, but store the keys as they came. The model would take every earlier token to stand at
    position 0."""
    return static_attention(queries, rotate(keys, -layer.positions, frequencies), values, layer, frequencies)


@mistake("one mask for every query")
def _last_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Every query sees up to the last new token. Decoding would be right, but in prefill each token would read those
    after it. The mask needs a row for each position."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[-1]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


@mistake("mask of floats")
def _float_mask(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """A mask of floats is added to the scores, so its zeros hide nothing, and the model would attend to junk. Leave
    it as booleans."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) <= layer.positions[:, None]
    queries = rotate(queries, layer.positions, frequencies)
    return F.scaled_dot_product_attention(queries, layer.keys, layer.values, mask.float(), enable_gqa=True)


@mistake("mask backwards")
def _later_slots(queries: Tensor, keys: Tensor, values: Tensor, layer: StaticLayer, frequencies: Tensor) -> Tensor:
    """Each query sees the slots from its own onwards, so the model would read junk in place of the prompt. `True`
    means "may see", which holds where the slot is `<=` the position."""
    static_attention(queries, keys, values, layer, frequencies)
    mask = torch.arange(layer.keys.shape[2]) >= layer.positions[:, None]
    return attend(rotate(queries, layer.positions, frequencies), layer.keys, layer.values, mask)


STATIC_ATTENTION = Exercise(
    reference=static_attention,
    examples=[(1, 1, 3, False), (0, 2, 3, False), (2, 2, 4, False), (2, 1, 5, True)],
    draw=lambda rng: (rng.randint(0, 4), rng.randint(1, 3), rng.randint(7, 9), False),
    run=_observe_attention,
    shown=lambda start, new, slots, traced: {
        "positions": [*range(start, start + new)],
        "slots": slots,
        "traced": traced,
    },
    mistakes=[_replaced, _unmasked, _unrotated, _sliced, _keys_unrotated, _last_mask, _float_mask, _later_slots],
    lends=[rotate, attend, StaticLayer],
)


# decode_step


def decode_step(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> tuple[Tensor, Tensor]:
    logits = decoder(tokens, [StaticLayer(keys, values, position) for keys, values in cache])
    return torch.where(tokens == end_id, tokens, logits.argmax(dim=-1, keepdim=True)), position + 1


@memoized
def _decoder() -> ShortDecoder:
    return ShortDecoder(tiny_model(num_hidden_layers=1).requires_grad_(False), static_attention)


def _observe_steps(answer: Callable[..., Any], first: list[int], end_id: int, traced: bool) -> dict[str, Any]:
    def decode(step: Callable[..., Any]) -> dict[str, Any]:
        cache = empty_cache(cache_shape(_decoder().model.config, slots=4, batch=len(first)))
        tokens, position, said = torch.tensor(first)[:, None], torch.tensor([0]), []
        for _ in range(3):
            tokens, position = step(_decoder(), tokens, position, cache, end_id)
            require(isinstance(tokens, Tensor) and tokens.shape == (len(first), 1), "`tokens` should stay [batch, 1].")
            require(isinstance(position, Tensor) and position.shape == (1,), "`position` should stay of shape [1].")
            said.append(tokens.clone())
        return {"tokens of three steps": torch.cat(said, dim=1), "last position": position}

    return _traced_if_right(decode, answer, decode_step) if traced else decode(answer)


def _draw_steps(rng: random.Random) -> Case:
    first = props.token_ids(rng, longest=3)
    return first, rng.choice([first[-1], rng.randrange(props.VOCAB)]), False


@mistake("a branch on a value")
def _branched(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """An `if` on a tensor needs its value, so the graph ends there and a GPU is waited for. Use `torch.where`."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    for row in range(len(tokens)):
        if tokens[row] == end_id:
            chosen[row] = end_id
    return chosen, position


@mistake("a trip through Python")
def _listed(*arguments: Any) -> Any:
    """`item()`, `int()` and `tolist()` hand a number to Python. A GPU would stand idle at every token, and the step
    couldn't be recorded as a CUDA graph."""
    chosen, position = decode_step(*arguments)
    return torch.tensor([[row.item()] for row in chosen]), position


@mistake("finished rows go on")
def _never_ends(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """The branch is gone, and so is what it did. A row that has ended would go on to write the user's next turn."""
    return decode_step(decoder, tokens, position, cache, -1)


@mistake("position stands still")
def _stuck(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """Every token is written to the same slot, so the model would remember only the last word of its reply."""
    return decode_step(decoder, tokens, position, cache, end_id)[0], position


@mistake("branches swapped")
def _swapped(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """`torch.where(condition, a, b)` takes `a` where the condition is true. Your running rows would repeat one token
    for ever, and only those that had ended would go on."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    return torch.where(tokens == end_id, chosen, tokens), position


@mistake("running rows ended")
def _all_ended(decoder: Any, tokens: Tensor, position: Tensor, cache: Cache, end_id: int) -> Any:
    """You give `end_id` to the rows that have *not* ended, so every reply would stop at once.
    `torch.where(condition, a, b)` takes `a` where the condition is true."""
    chosen, position = decode_step(decoder, tokens, position, cache, -1)
    return torch.where(tokens == end_id, chosen, end_id), position


DECODE_STEP = Exercise(
    reference=decode_step,
    examples=[([3], 0, False), ([3, 7], 7, False), ([5, 7], 7, True)],
    draw=_draw_steps,
    run=_observe_steps,
    shown=lambda first, end_id, traced: {"each row's first token": first, "end_id": end_id, "traced": traced},
    mistakes=[_branched, _listed, _never_ends, _stuck, _swapped, _all_ended],
    lends=[StaticLayer],
)

EXERCISES = [MEDIAN_SECONDS, BYTES_READ, SPEED_LIMIT, STATIC_ATTENTION, DECODE_STEP]
