"""llama.cpp as a peer, through the C interface of the optional `llama-cpp-python`. It runs on torch's thread count."""

import ctypes
import logging
import math
import weakref
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from helpers.axes import Float
from helpers.errors import UsageError

CONTEXT_PADDING = 256
"""llama.cpp gives each row a multiple of this many tokens."""


@cache
def _api() -> Any:
    api = import_module("llama_cpp")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    api.llama_backend_init()
    return api


def is_installed() -> bool:
    return find_spec("llama_cpp") is not None and hasattr(_api(), "LLAMA_FLASH_ATTN_TYPE_ENABLED")


def quantize(source: Path, target: Path, kind: str, pure: bool) -> None:
    """Run llama.cpp's own quantizer. Unless `pure`, it keeps the head of a Q4_0 file in a wider format."""
    params = _api().llama_model_quantize_default_params()
    params.ftype = getattr(_api(), f"LLAMA_FTYPE_MOSTLY_{kind}")
    params.pure = pure
    if _api().llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise UsageError(
            f"llama.cpp could not quantize {source} to {kind}; delete that file, and check for disk space."
        )


class LlamaModel:
    def __init__(self, path: Path) -> None:
        api = _api()
        params = api.llama_model_default_params()
        params.n_gpu_layers = 0
        params.use_extra_bufts = True  # Repack the weights for this processor.
        self.handle = api.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            raise UsageError(f"llama.cpp could not load {path}; delete that file, so that it is written again.")
        weakref.finalize(self, api.llama_model_free, self.handle)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))


class LlamaSession:
    """A llama.cpp context, as a `Session`. All the rows of a `feed` go into one call of `llama_decode`."""

    def __init__(self, model: LlamaModel, rows: int, length: int, flash_attention: bool) -> None:
        self.api = api = _api()
        self.model = model
        self.lengths = [0] * rows
        params = api.llama_context_default_params()
        params.n_seq_max = rows
        params.n_ctx = params.n_batch = rows * math.ceil(length / CONTEXT_PADDING) * CONTEXT_PADDING
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.op_offload = False
        params.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self.context = api.llama_init_from_model(model.handle, params)
        if not self.context:
            raise UsageError(f"llama.cpp could not make a context of {params.n_ctx} tokens; lower --context.")
        weakref.finalize(self, api.llama_free, self.context)
        self.batch = api.llama_batch_init(params.n_batch, 0, 1)
        weakref.finalize(self, api.llama_batch_free, self.batch)
        self.capacity = params.n_batch

    def feed(self, rows: Sequence[Sequence[int]], last: int = 1) -> Float[Tensor, "row last vocab"]:
        batch = self.batch
        batch.n_tokens = sum(map(len, rows))
        assert batch.n_tokens <= self.capacity
        index = 0
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                batch.token[index] = token
                batch.pos[index] = self.lengths[row] + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = row
                batch.logits[index] = offset >= len(tokens) - last
                index += 1
            self.lengths[row] += len(tokens)
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        logits = self.api.llama_get_logits(self.context)
        return torch.from_numpy(numpy.ctypeslib.as_array(logits, (len(rows), last, self.model.vocab_size)))

    def rewind(self, length: int) -> None:
        memory = self.api.llama_get_memory(self.context)
        for row, held in enumerate(self.lengths):
            self.api.llama_memory_seq_rm(memory, row, length, -1)
            self.lengths[row] = min(held, length)

    def copy_from(self, other: "LlamaSession") -> None:
        """Take over the keys and values of a session with the same rows and the same kind of attention."""
        size = self.api.llama_state_get_size(other.context)
        state = (ctypes.c_uint8 * size)()
        size = self.api.llama_state_get_data(other.context, state, size)
        if not self.api.llama_state_set_data(self.context, state, size):
            raise RuntimeError("llama.cpp could not copy a context.")
        self.lengths = list(other.lengths)

    def generate(self, prompt: list[int], new_tokens: int) -> list[int]:
        """Choose tokens by argmax, which is less work for each token than our `generate` does."""
        self.rewind(0)
        reply: list[int] = []
        for _ in range(new_tokens):
            logits = self.feed([reply[-1:] or prompt])
            reply.append(int(logits.numpy().argmax()))
        return reply
