"""The sizes of the kernels' tiles on each kind of GPU.

They are chosen so that the compiled kernels fit the card's registers and shared memory. No GPU has timed them yet.
"""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    num_sms: int
    """Streaming multiprocessors. A launch needs a few programs for each of them to use the whole bandwidth."""
    row_tiles: tuple[int, ...]
    """The heights of a product's tile of activations. A product with more rows than the last goes to cuBLAS."""
    tile_in: int
    tile_out: int
    key_tile_bytes: int
    num_warps: int
    num_stages: int
    """How many tiles a loop has on their way from memory at once."""


def describe(capability: tuple[int, int], num_sms: int) -> Card:
    if capability < (8, 0):
        # On a T4, Triton uses no tensor cores, so a padded row costs as much as a real one. Loads don't run ahead.
        return Card(num_sms, (1, 4), tile_in=32, tile_out=128, key_tile_bytes=8192, num_warps=4, num_stages=1)
    return Card(num_sms, (16, 64), tile_in=128, tile_out=64, key_tile_bytes=16384, num_warps=4, num_stages=3)


INTERPRETED = describe((9, 0), num_sms=132)
"""The interpreter uses an H100's sizes."""


@cache
def _gpu(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return describe((properties.major, properties.minor), properties.multi_processor_count)


def card_of(device: torch.device) -> Card:
    return _gpu(device) if device.type == "cuda" else INTERPRETED


def telling_row_counts(card: Card) -> list[int]:
    """Numbers of rows that, between them, take a product down each of its paths."""
    return [1, *(size + 1 for size in card.row_tiles)]
