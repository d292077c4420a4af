"""Our own decoder, which `fast=True` and exported packages run.

Read `model.py` for the model, `ops/torch_ops.py` for its operations, and `cache.py` for the paged KV cache.
"""
