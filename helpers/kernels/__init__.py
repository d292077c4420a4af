"""Triton kernels for decoding on a GPU. Each file has a kernel, and the function that launches it.

`backends/fast/ops/torch_ops.py` defines what they compute. `trust.py` and `cards.py` need no Triton.

A kernel's offsets are 32-bit unless one factor is 64-bit, and a KV pool can have more than 2**31 elements. So each
kernel converts the index of its outermost axis to int64.
"""
