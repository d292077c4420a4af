"""The sizes of the kernels' tiles on each kind of GPU.

They are chosen so that the compiled kernels fit the card's registers and shared memory. No GPU has timed them yet.
"""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    num_sms: int
    """Streaming multiprocessors. To use the whole bandwidth, a launch needs a few programs for each SM."""
    row_tiles: dict[int, int]
    """Maps each height of a product's tile to the loop's stages. A product with more rows goes to cuBLAS."""
    tile_in: int
    tile_out: int
    """Each program loads all of the activations, so a wider tile means fewer loads of them."""
    product_warps: int
    """A warp is 32 threads."""
    key_tile_bytes: int
    attention_stages: int
    """A loop with n stages loads the next n - 1 tiles while it works on one."""


def describe(capability: tuple[int, int], num_sms: int) -> Card:
    if capability < (8, 0):
        # On a T4, Triton uses no tensor cores, so a padded row costs as much as a real one. Loads don't run ahead.
        return Card(num_sms, {1: 1, 4: 1}, 32, 128, product_warps=4, key_tile_bytes=8192, attention_stages=1)
    return Card(num_sms, {16: 4, 64: 3}, 128, 128, product_warps=8, key_tile_bytes=16384, attention_stages=3)


INTERPRETED = describe((9, 0), num_sms=132)
"""The interpreter uses an H100's sizes."""


@cache
def _gpu(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return describe((properties.major, properties.minor), properties.multi_processor_count)


def card_of(device: torch.device) -> Card:
    return _gpu(device) if device.type == "cuda" else INTERPRETED


def row_counts_to_compare(card: Card) -> list[int]:
    """Return a number of rows for each height of tile, and one that is too large for any tile."""
    return [1, *(size + 1 for size in card.row_tiles)]
