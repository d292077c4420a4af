"""Any causal language model from transformers, run in static batches."""

from collections.abc import Mapping, Sequence
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from helpers.axes import Float, Int
from helpers.backends.hf.batch import Batch
from helpers.backends.hf.cache import CachedSequence, PaddedCache
from helpers.backends.hf.fingerprint import read_settings, take_fingerprint
from helpers.backends.hf.passes import Feed, chunk_ends, group_feeds
from helpers.backends.hf.prefixes import MIN_PREFIX, PrefixStore
from helpers.backends.hf.traits import read_traits, transformers_model
from helpers.backends.sdpa import safe_sdpa
from helpers.decoding.backend import DEFAULT_PREFIX_TOKENS
from helpers.decoding.padding import left_pad, mask_from_lengths, position_ids
from helpers.decoding.transfers import to_device
from helpers.errors import require_count
from helpers.loading.limits import configured_end_ids, context_length
from helpers.loading.objects import evaluating, unwrap

PAD_ID = 0  # Padding is masked out, so any id that the embedding has will do.

_MODEL_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
"""Threads take turns at a model, because a pass changes the model: its training mode, or its RoPE frequencies."""


class TransformersBackend:
    """Sequences start together, and then advance together by the same number of tokens."""

    block_size: int | None = None

    def __init__(self, model: Any) -> None:
        self.model = model = unwrap(model)
        self.traits = read_traits(model)
        config = self.traits.config
        self.short_context = self.traits.short_context
        self.context_length = context_length(config)
        self.vocab_size: int = config.vocab_size
        self.end_ids = configured_end_ids(config, model.config, getattr(model, "generation_config", None))
        self._inner = transformers_model(model)
        self._modules = list(model.modules())
        self._prefixes = PrefixStore(self.traits, DEFAULT_PREFIX_TOKENS)
        # bitsandbytes rewrites weights in a forward pass, and what is made in inference mode can't be trained later.
        self._inference_mode = not getattr(model, "is_quantized", False)

    @property
    def prefix_tokens(self) -> int:
        return self._prefixes.max_tokens

    @prefix_tokens.setter
    def prefix_tokens(self, count: int) -> None:
        require_count("prefix_tokens", count, minimum=0)
        self._prefixes.resize(count)

    def new_cache(self) -> PaddedCache:
        return PaddedCache(self.traits, self._prefixes)

    def forget_prefixes(self) -> None:
        self._prefixes.update(None)

    def as_transformers(self) -> Any:
        return self.model

    def forward(
        self, cache: PaddedCache, feeds: Mapping[int, Sequence[int]], last: int = 1
    ) -> Float[Tensor, "sequence last vocab"]:
        model_lock = _MODEL_LOCKS.setdefault(self._inner, RLock())
        with model_lock, torch.inference_mode(self._inference_mode), torch.no_grad():
            try:
                self._start_prompts(cache, feeds)
                planned = [cache.plan_feed(sequence, tokens) for sequence, tokens in feeds.items()]
                groups = group_feeds(planned, self.traits)
                with evaluating(self._modules), safe_sdpa(self.model.device):
                    logits = [self._run_group(cache, group, last, is_alone=len(feeds) == 1) for group in groups]
            except torch.OutOfMemoryError:
                self.forget_prefixes()  # Leave their memory to the caller's next try.
                raise
        order = [feed.sequence for group in groups for feed in group]
        if len(logits) == 1 and order == list(feeds):
            return logits[0]
        return torch.cat(logits)[[order.index(sequence) for sequence in feeds]]

    def _start_prompts(self, cache: PaddedCache, feeds: Mapping[int, Sequence[int]]) -> None:
        """Before a prompt, check the model, and drop whatever an earlier state of the model has computed."""
        starting = {}  # The length of each prompt.
        for sequence, tokens in feeds.items():
            held = cache.sequences.setdefault(sequence, CachedSequence())
            if held.is_starting:
                starting[held] = len(held.tokens) + len(tokens)
        if not starting:
            return

        self._modules = list(self.model.modules())
        settings = read_settings(self.model, self._modules)
        # A chat or a drafter continues its own sequence, and can't wait for a checksum of the weights every time.
        new = [held for held in starting if held.settings is None]
        fingerprint = None
        can_keep = self.prefix_tokens > 0 and not self.traits.has_own_cache
        if can_keep and any(starting[held] >= MIN_PREFIX for held in new):
            fingerprint = self._prefixes.update(take_fingerprint(self.model, self._modules, settings))

        for held, length in starting.items():
            is_valid = held.fingerprint is fingerprint if held in new else held.settings == settings
            if not is_valid:
                held.batch = None
            held.fingerprint = fingerprint if held in new else None
            held.settings, held.prompt_length = settings, length

    def _run_group(
        self, cache: PaddedCache, feeds: list[Feed], last: int, is_alone: bool
    ) -> Float[Tensor, "sequence last vocab"]:
        """Run feeds that can share a batch, in one pass or in chunks."""
        batch = cache.line_up(feeds)
        start = batch.width
        device = self.model.device
        mask = to_device(mask_from_lengths([len(feed.tokens) for feed in feeds]), device)
        end = mask.shape[1]
        ids, _ = left_pad([feed.tokens[start - end :] for feed in feeds], PAD_ID)
        ids = to_device(ids, device)

        saves_states = is_alone and self.traits.has_states and self.traits.takes_chunks and end - start > 1
        logits = []
        for chunk_end in chunk_ends(start, end, self.traits, end - last if saves_states else None):
            if saves_states and chunk_end == end and batch.width:
                batch.save_checkpoint()
            chunk = ids[:, batch.width - start : chunk_end - start]
            num_logits = last - (end - chunk_end)
            chunk_logits = self._run_pass(batch, chunk, mask[:, :chunk_end], max(num_logits, 1))
            if num_logits > 0:
                logits.append(chunk_logits)

        cache.record(feeds, batch, num_new=end - start)
        return logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)

    def _run_pass(
        self, batch: Batch, ids: Int[Tensor, "batch new"], mask: Int[Tensor, "batch column"], num_logits: int
    ) -> Float[Tensor, "batch last vocab"]:
        optional = {
            "attention_mask": mask if batch.needs_mask() else None,
            "position_ids": position_ids(mask)[:, -ids.shape[1] :],
            "logits_to_keep": num_logits,
            self.traits.cache_argument: batch.tensors,
        }
        arguments = {name: value for name, value in optional.items() if name in self.traits.arguments}
        batch.is_dirty = True
        output = self.model(input_ids=ids, use_cache=True, **arguments)
        if self.traits.has_own_cache:
            batch.tensors = output.get(self.traits.cache_argument)
        # RecurrentGemma keeps its states in its modules and returns no cache. Its batch stays dirty, and is recomputed.
        batch.width, batch.is_dirty = mask.shape[1], batch.tensors is None
        return output.logits[:, -num_logits:].float()
