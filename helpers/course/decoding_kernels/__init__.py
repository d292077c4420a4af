"""What lesson 16's demos run on: a paged batch, a model in 4 bits, and a meter of the bytes that code moves."""

from helpers.course.decoding_kernels.four_bits import four_bit_copy, multiplying_with
from helpers.course.decoding_kernels.paged_batch import PagedBatch
from helpers.course.traffic import bytes_moved

__all__ = ["PagedBatch", "bytes_moved", "four_bit_copy", "multiplying_with"]
