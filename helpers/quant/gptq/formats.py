"""Noticing that a checkpoint's `checkpoint_format` is wrong.

The format "gptq" (v1) stores each zero point minus 1, and "gptq_v2" stores the zero point itself. The tensors have
the same shapes in both, so under the wrong label they load, and every weight is off by one level.
"""

import warnings
from collections.abc import Collection
from math import sqrt
from statistics import mean, stdev
from typing import Any

from helpers.errors import UsageError
from helpers.quant.gptq.layouts import original_format
from helpers.quant.gptq.linear import GptqLinear, gptq_layers

SAMPLES_PER_LAYER = 4096
MAX_STANDARD_ERROR = 0.1  # In levels. A noisier mean can't show a shift of one level.
SHIFT_TOLERANCE = 0.3  # In levels.


def check_checkpoint_format(name: str, model: Any) -> None:
    """Refuse a label that is certainly wrong, and warn of one that is probably wrong. This reads no weights."""
    if original_format(model) != "GPTQ":  # The other formats store a zero point in only one way.
        return
    layers = gptq_layers(model).values()
    if layers and all(map(_is_shifted_symmetric, layers)):
        raise UsageError(f"Every zero point of {name} is one level from the middle, so {format_cure(layers)}.")
    if seems_mislabelled(layers):
        message = f"The zero points of {name} average one level from the middle, so probably {format_cure(layers)}."
        warnings.warn(message, stacklevel=2)


def seems_mislabelled(layers: Collection[GptqLinear]) -> bool:
    """Judge asymmetric zero points by their mean.

    Trained weights are spread evenly around 0, so the mean zero point is in the middle of the range of levels.
    At 8 bits the levels are too close for that: the mean of GPT-2's zero points is 0.6 levels from the middle.
    """
    shifts = [_mean_offset(layer) * _shift_if_mislabelled(layer) for layer in layers if layer.bits <= 4]
    if len(shifts) < 2:
        return False
    standard_error = stdev(shifts) / sqrt(len(shifts))
    return standard_error < MAX_STANDARD_ERROR and abs(mean(shifts) - 1) < SHIFT_TOLERANCE


def format_cure(layers: Collection[GptqLinear]) -> str:
    stated, actual = ("gptq", "gptq_v2") if next(iter(layers)).less_one else ("gptq_v2", "gptq")
    return (
        f"its format is {actual} and not {stated}; "
        f'set "checkpoint_format" to "{actual}" in config.json and quantize_config.json'
    )


def _mean_offset(layer: GptqLinear) -> float:
    """How many levels the mean zero point is above the middle of the range."""
    sample = layer.zeros.flatten()[:SAMPLES_PER_LAYER]
    return sample.float().mean().item() - (2**layer.bits - 1) / 2


def _is_shifted_symmetric(layer: GptqLinear) -> bool:
    """In a symmetric layer, every zero point is 2 ** (bits - 1)."""
    shifted = 2 ** (layer.bits - 1) + _shift_if_mislabelled(layer)
    return bool((layer.zeros == shifted).all())


def _shift_if_mislabelled(layer: GptqLinear) -> int:
    """Reading v2 as v1 adds a 1 that was never subtracted. Reading v1 as v2 leaves the 1 subtracted."""
    return 1 if layer.less_one else -1
