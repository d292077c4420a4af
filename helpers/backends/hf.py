"""Any attention-based causal LM from transformers, run in static batches.

This is the only module that touches transformers' cache classes.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from helpers.axes import Float
from helpers.decoding.backend import DEFAULT_PREFIX_TOKENS
from helpers.decoding.padding import left_pad, mask_from_lengths, position_ids
from helpers.decoding.prefix import reusable_prefix
from helpers.errors import UsageError
from helpers.loading.limits import configured_end_ids, context_length, short_context
from helpers.loading.objects import evaluating

PAD_ID = 0  # Padding is masked out, so any id that the embedding has will do.
PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
"""The `layer_types` that remember nothing but a key and a value for each token."""


class GrowingLayer(DynamicLayer):
    """One layer's keys and values, written into spare room. DynamicLayer copies them all to add each token.

    It keeps every position even under a sliding window, which the model's mask applies, and so can always be cropped.
    """

    keys: Tensor
    values: Tensor
    room: Float[Tensor, "2 batch kv_head capacity head_dim"] | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if keys.shape != values.shape:  # Latent attention, as in DeepSeek.
            return super().update(keys, values, *args, **kwargs)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if self.room is None or not end <= self.room.shape[3] <= 2 * end:
            self.room = keys.new_empty(2, *keys.shape[:2], end + end // 4, keys.shape[3])
            if start:
                self.room[0, :, :, :start], self.room[1, :, :, :start] = self.keys, self.values
            else:
                self.lazy_initialization(keys, values)
        self.room[0, :, :, start:end], self.room[1, :, :, start:end] = keys, values
        self.keys, self.values = self.room[:, :, :, :end]
        return self.keys, self.values

    def keep(self, batch: list[int] | None, columns: slice) -> None:
        """Keep some columns: of chosen indices of the batch, which copies, or of all of it, which doesn't."""
        if self.get_seq_length():
            self.keys, self.values = self.keys[:, :, columns], self.values[:, :, columns]
            if batch is not None:
                self.room, self.keys, self.values = None, self.keys[batch], self.values[batch]


@dataclass
class PaddedCache:
    """Keys and values for one left-padded batch."""

    tensors: Any = None
    rows: list[int] = field(default_factory=list)
    """The row at each index of the batch axis, freed rows included."""
    lengths: dict[int, int] = field(default_factory=dict)
    """The number of real tokens in each live row."""
    tokens: dict[int, list[int]] = field(default_factory=dict)
    """The tokens that each row's keys were computed from,"""
    long: bool = False
    """and whether that was with the frequencies for long rows."""

    short_context: int | None = None
    reused: dict[int, int] = field(default_factory=dict)

    def reuse_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        self.reused[sequence] = self.crop(sequence, reusable_prefix(self.tokens.get(sequence, []), tokens))
        return self.reused[sequence]

    def num_reused(self, sequence: int) -> int:
        return self.reused.get(sequence, 0)

    def fits(self, lengths: Mapping[int, int]) -> bool:
        if self.short_context and min(lengths.values()) <= self.short_context < max(lengths.values()):
            return False  # The longest row would choose the frequencies for all.
        return not self.lengths or lengths.keys() == self.lengths.keys()

    def crop(self, sequence: int, length: int) -> int:
        if sequence not in self.lengths:
            return 0
        if self.rows != [sequence]:
            raise UsageError("One row of a static batch can't be cropped; give it a cache of its own.")
        kept = min(length, self.lengths[sequence])
        for layer in self.tensors.layers:  # To a length, not by a count: after an interrupt the layers differ.
            layer.keep(None, slice(kept))
        self.lengths = {sequence: kept} if kept else {}
        return kept

    def free(self, sequence: int, keep_prefix: bool = True) -> None:
        self.lengths.pop(sequence, None)
        self.tokens.pop(sequence, None)

    def nbytes(self) -> int:
        """The memory that the keys and values really occupy, spare room included."""
        storages = (t.untyped_storage() for layer in self.tensors.layers for t in (layer.keys, layer.values))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class TransformersBackend:
    """Rows start together, and then advance together by the same number of tokens."""

    block_size: int | None = None
    prefix_tokens = DEFAULT_PREFIX_TOKENS

    def __init__(self, model: Any) -> None:
        # Wrappers (PEFT, torch.compile) forward their arguments to the first transformers model inside them.
        inner = next((m for m in model.modules() if type(m).__module__.startswith("transformers")), model)
        accepted = inspect.signature(inner.forward).parameters
        config = model.config.get_text_config()
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        if self._cache_argument not in accepted or model.config.is_encoder_decoder or _has_other_state(inner, config):
            raise UsageError(
                f"{type(inner).__name__} is not a decoder-only model with a plain KV cache; "
                "use one that AutoModelForCausalLM loads and that is built on attention alone, such as Llama or GPT-2."
            )
        adapters = getattr(model, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            raise UsageError("This model has an aLoRA, which only PEFT's own generate() switches on; call that.")
        self._accepted = accepted.keys()
        self.model = model
        self._modules = list(model.modules())
        # bitsandbytes rewrites weights in a forward pass, and what is made in inference mode can't be trained later.
        self._inference_mode = not getattr(model, "is_quantized", False)
        self.short_context = short_context(config)
        self.context_length = context_length(config)
        self.vocab_size: int = config.vocab_size
        self.end_ids = configured_end_ids(config, getattr(model, "generation_config", None))

    def new_cache(self) -> PaddedCache:
        return PaddedCache(short_context=self.short_context)

    def forget_prefixes(self) -> None:
        pass

    def fits(self, cache: PaddedCache, lengths: Mapping[int, int]) -> bool:
        return cache.fits(lengths)

    def share(self, cache: PaddedCache, row: int, source: int, length: int) -> int:
        return 0

    def forward(
        self, cache: PaddedCache, feeds: Mapping[int, Sequence[int]], last: int = 1
    ) -> Float[Tensor, "row last vocab"]:
        held = {row: cache.tokens.get(row, [])[: cache.lengths.get(row, 0)] for row in feeds}
        cache.tokens = {row: [*held[row], *new] for row, new in feeds.items()}
        if self.short_context:
            feeds = _feeds_under_longrope(cache, feeds, self.short_context)
        self._line_up(cache, feeds)
        lengths = {row: cache.lengths.get(row, 0) + len(tokens) for row, tokens in feeds.items()}
        ids, _ = left_pad(list(feeds.values()), PAD_ID)
        mask = mask_from_lengths(list(lengths.values()))
        device = self.model.device
        optional = {"position_ids": position_ids(mask)[:, -ids.shape[1] :].to(device), "logits_to_keep": last}
        with torch.inference_mode(self._inference_mode), torch.no_grad(), evaluating(self._modules):
            output = self.model(
                input_ids=ids.to(device),
                attention_mask=mask.to(device),
                use_cache=True,
                **{self._cache_argument: cache.tensors},
                **{name: value for name, value in optional.items() if name in self._accepted},
            )
        cache.lengths = lengths
        return output.logits[:, -last:].float()

    def _line_up(self, cache: PaddedCache, feeds: Mapping[int, Sequence[int]]) -> None:
        """Make the batch axis match `feeds`: drop the rows that were freed, and the padding that only they needed."""
        rows = list(feeds)
        if not cache.lengths:
            cache.tensors = Cache(layer_class_to_replicate=GrowingLayer)
        elif feeds.keys() != cache.lengths.keys() or len({len(tokens) for tokens in feeds.values()}) > 1:
            raise UsageError("A static batch has started; feed each of its rows the same number of tokens, or free it.")
        elif rows != cache.rows:
            for layer in cache.tensors.layers:
                layer.keep([cache.rows.index(row) for row in rows], slice(-max(cache.lengths.values()), None))
        cache.rows = rows

    def crop(self, cache: PaddedCache, row: int, length: int) -> int:
        return cache.crop(row, length)

    def free(self, cache: PaddedCache, row: int) -> None:
        cache.free(row)

    def as_transformers(self) -> Any:
        return self.model


def _has_other_state(model: nn.Module, config: Any) -> bool:
    """Mamba, Qwen3.5 and their like hold a state that padding would enter, and that can't be cropped."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    return not layer_types <= PLAIN_LAYERS or getattr(model, "_is_stateful", False)  # Only older releases have this.


def _feeds_under_longrope(
    cache: PaddedCache, feeds: Mapping[int, Sequence[int]], short_context: int
) -> Mapping[int, Sequence[int]]:
    """When the frequencies change, every cached key is stale: empty the cache, and feed the rows whole."""
    long = max(map(len, cache.tokens.values())) > short_context
    if long == cache.long:
        return feeds
    cache.lengths, cache.reused, cache.long = {}, {}, long
    return cache.tokens
