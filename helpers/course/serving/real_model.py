"""The fast decoder as a model for lesson 19's engine, with the decoder's own prefix cache left unused."""

from collections.abc import Mapping

import torch
from torch import Tensor

from helpers.backends.fast.backend import FastBackend
from helpers.backends.fast.blocks import BLOCK_SIZE
from helpers.course.serving.engine import Request


class RealModel:
    """Chooses tokens greedily. A block is a copy of its keys and values, so evicting one harms no running request."""

    def __init__(self, backend: FastBackend) -> None:
        self.backend, self.store = backend, backend.store
        self.cache = backend.new_cache()

    @property
    def blocks_in_use(self) -> int:
        with self.store.lock:
            return self.store.allocator.num_in_use

    @torch.inference_mode()
    def start(self, request: Request, blocks: list[Tensor]) -> None:
        tokens = request.prompt[: len(blocks) * BLOCK_SIZE]
        with self.store.lock:
            chunks = self.cache.reserve({id(request): tokens}, num_logits=0)
            for number, block in zip(self._table(request), blocks, strict=True):
                self.store.pool.blocks[:, :, :, number] = block
            self.cache.commit(chunks)

    def feed(self, counts: Mapping[Request, int]) -> list[int]:
        feeds = {}
        for request, count in counts.items():
            tokens = request.prompt + request.reply
            feeds[id(request)] = tokens[request.cached : request.cached + count]
        logits = self.backend.forward(self.cache, feeds)[:, -1]
        return logits.argmax(dim=-1).tolist()

    def blocks(self, request: Request) -> list[Tensor]:
        full = self._table(request)[: len(request.prompt) // BLOCK_SIZE]
        return [self.store.pool.blocks[:, :, :, number].clone() for number in full]

    def free(self, request: Request) -> None:
        self.cache.free(id(request), keep_prefix=False)

    def _table(self, request: Request) -> list[int]:
        return self.cache.sequences[id(request)].table
