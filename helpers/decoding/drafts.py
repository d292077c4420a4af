"""Two cheap ways to guess what a model will say next."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.axes import Float
from helpers.decoding.backend import Backend, KVCache
from helpers.decoding.request import Request
from helpers.decoding.sampler import Sampler
from helpers.decoding.speculative import Draft, choose_greedily, draw

MATCH_LENGTH = 3  # Shorter matches are mostly chance, and checking a wrong draft takes time.


def prompt_lookup(tokens: Sequence[int], match_length: int, most: int) -> list[int]:
    """Find the latest earlier place where the last `match_length` tokens occur, and return up to `most` that follow."""
    ending = tokens[-match_length:]
    for end in range(len(tokens) - 1, match_length - 1, -1):
        if tokens[end - 1] == ending[-1] and tokens[end - match_length : end] == ending:
            return list(tokens[end : end + most])
    return []


class LookupDrafter:
    """Guesses that the text is repeating itself, as it does in quoting, editing and code."""

    def propose(self, request: Request, max_length: int, sampler: Sampler) -> Draft:
        return Draft(prompt_lookup(request.tokens, MATCH_LENGTH, max_length))


class ModelDrafter:
    """Lets a smaller model with the same vocabulary run ahead, in a cache of its own."""

    def __init__(self, backend: Backend, target_vocab_size: int) -> None:
        self.backend = backend
        self.cache: KVCache = backend.new_cache()
        self._padding = target_vocab_size - backend.vocab_size  # Sizes of one family pad their heads differently.

    def propose(self, request: Request, max_length: int, sampler: Sampler) -> Draft:
        length = min(max_length, self.backend.context_length - len(request.tokens))
        if length < 1 or max(request.tokens) >= self.backend.vocab_size:
            return Draft([])
        guesses: list[int] = []
        probs = []
        feed = request.tokens[self.cache.reuse_prefix(0, request.tokens) :]
        for _ in range(length):
            logits = sampler.process_ahead(self._next_logits(feed), request, guesses)
            if request.sampling.greedy:
                guesses += choose_greedily(logits)
            else:
                generator = sampler.generator(request, logits.device)
                probs.append(logits[0].softmax(dim=-1).to(generator.device))
                guesses.append(draw(probs[-1], generator))
            feed = guesses[-1:]
        return Draft(guesses, torch.stack(probs) if probs else None)

    def _next_logits(self, feed: list[int]) -> Float[Tensor, "1 vocab"]:
        logits = self.backend.forward(self.cache, {0: feed})[0]
        return F.pad(logits, (0, self._padding), value=-torch.inf)
