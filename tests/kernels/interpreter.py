"""Hooks into Triton's interpreter. None of them changes what a kernel computes in fp32 or fp16."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter


@contextmanager
def patching_once():
    """The interpreter patches all of `tl` again for each call of a function. Once in a launch is ten times as fast.

    The interpreter also repeats each int32 sum in int64 to look for an overflow, and then ignores what it finds.
    """
    builder = interpreter.interpreter_builder
    patch_lang, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_lang(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    with (
        patch.object(interpreter, "_patch_lang", patch_once),
        patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield


@contextmanager
def multiplying_bfloat16():
    """The interpreter holds bf16 as integers, and its `tl.dot` multiplies those integers. Widen them first."""
    builder = interpreter.interpreter_builder
    dot = builder.create_dot

    def widen(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    with patch.object(builder, "create_dot", lambda a, b, *rest: dot(widen(a), widen(b), *rest)):
        yield


@contextmanager
def watching(on_launch, on_access):
    """Call `on_launch(name, tensors)` before each launch, and `on_access(addresses, itemsize, is_store)` within it."""
    builder = interpreter.interpreter_builder
    load, store, launch = builder.create_masked_load, builder.create_masked_store, interpreter.GridExecutor.__call__

    def report(pointers, mask, is_store):
        used = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        on_access(pointers.data[used], pointers.get_element_ty().primitive_bitwidth // 8, is_store)

    def watched_load(pointers, mask, *rest):
        report(pointers, mask, is_store=False)
        return load(pointers, mask, *rest)

    def watched_store(pointers, value, mask, *rest):
        report(pointers, mask, is_store=True)
        return store(pointers, value, mask, *rest)

    def watched_launch(executor, *arguments, **options):
        leaves = [leaf for argument in arguments for leaf in (argument if isinstance(argument, tuple) else [argument])]
        on_launch(executor.fn.__name__, [leaf for leaf in leaves if hasattr(leaf, "data_ptr")])
        with _disable_current_modes():  # The interpreter's own torch calls are no work of the kernel's.
            return launch(executor, *arguments, **options)

    with (
        patch.object(builder, "create_masked_load", watched_load),
        patch.object(builder, "create_masked_store", watched_store),
        patch.object(interpreter.GridExecutor, "__call__", watched_launch),
    ):
        yield


@contextmanager
def checking_bounds():
    """Fail if a kernel reaches outside its tensors. On a GPU, that corrupts memory or ends the process."""
    spans = []

    def on_launch(name, tensors):
        spans[:] = [span_of(tensor) for tensor in tensors if tensor.numel()]

    def on_access(addresses, itemsize, is_store):
        if addresses.size:
            assert any(start <= addresses.min() and addresses.max() < end for start, end in spans), "out of bounds"

    with watching(on_launch, on_access):
        yield


def span_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
