"""How lesson 06 measures a model in one weight format: its size, its two speeds and its KL divergence."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor, nn

from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.ops.native import NativeOps
from helpers.bench.timing import seconds
from helpers.course import demo, measuring
from helpers.decoding.backend import Backend

PROMPT_TOKENS = 8
"""How many tokens the cache holds before the first decode step."""
TRANSFORMERS = "transformers"
CPU_KERNELS = "fast decoder, C++ kernels"
GPU_KERNELS = "fast decoder, GPU kernels"
PLAIN_TORCH = "fast decoder, plain torch"


class Measurement(NamedTuple):
    num_bytes: int
    kl: float
    decode_speed: float
    """In tokens a second, as is `prefill_speed`."""
    prefill_speed: float
    ops: str
    """The code that really ran: one of the four names above."""


def stored_bytes(model: nn.Module) -> int:
    """Count each tensor once, absmax values included. The output head may share the embedding's tensor."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values())


def measure_format(
    text: Int[Tensor, "1 token"],
    reference: Float[Tensor, "1 token vocab"],
    mean_kl: Callable[[Tensor, Tensor], float],
    **options: Any,
) -> Measurement:
    """Load the course's model with `load`'s options, measure it on `text`, and free its memory."""
    measurement = measure(demo.load(quiet=True, **options).backend, text[0].tolist(), reference, mean_kl)
    measuring.free_gpu_memory()
    return measurement


def measure(
    backend: Backend, ids: list[int], reference: Tensor, mean_kl: Callable[[Tensor, Tensor], float]
) -> Measurement:
    backend.prefix_tokens = 0  # Keeping prefixes would add a checksum of the weights to each prefill's time.
    logits = backend.forward(backend.new_cache(), {0: ids}, last=len(ids))  # This also warms the prefill up.
    kl = mean_kl(reference, logits.cpu())
    decode_speed = 1 / _decode_seconds(backend, ids)
    prefill_seconds = _median_seconds(lambda: backend.forward(backend.new_cache(), {0: ids}), most_calls=9)
    if isinstance(backend, FastBackend):
        num_bytes, ops = backend.weight_bytes(), _ops_of(backend.model)
    else:
        num_bytes, ops = stored_bytes(backend.as_transformers()), TRANSFORMERS
    return Measurement(num_bytes, kl, decode_speed, len(ids) / prefill_seconds, ops)


def _ops_of(model: Any) -> str:
    if model.has_kernels:
        return GPU_KERNELS
    return CPU_KERNELS if isinstance(model.ops, NativeOps) else PLAIN_TORCH


def _decode_seconds(backend: Backend, ids: list[int]) -> float:
    """Time steps that each feed the text's next token, so that every format does the same work."""
    cache = backend.new_cache()
    backend.forward(cache, {0: ids[:PROMPT_TOKENS]})
    remaining = ids[PROMPT_TOKENS:]

    def step() -> None:
        backend.forward(cache, {0: [remaining.pop(0)]})

    step()  # A warm-up, in which a GPU records its CUDA graph.
    return _median_seconds(step, most_calls=min(64, len(remaining)))


def _median_seconds(action: Callable[[], object], most_calls: int) -> float:
    """Call `action` again and again for about a second. A very slow format gets only one call."""
    budget = demo.size(1.0, quick=0.0)
    times = [seconds(action)]
    while sum(times) < budget and len(times) < most_calls:
        times.append(seconds(action))
    return statistics.median(times)
