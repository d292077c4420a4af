"""Our decoder in the shape of a transformers model, so that transformers' own `generate()` can drive it."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from helpers.axes import Float, Int
from helpers.decoding.backend import Backend
from helpers.errors import UsageError

REFUSED_OPTIONS = (
    "cache",
    "past_key_values",
    "inputs_embeds",
    "prefill_chunk_size",
    "assistant_model",
    "prompt_lookup_num_tokens",
)


class CachedRows:
    """The cache of one call to `generate()`. It compares token ids, so beams may change places between steps."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.cache = backend.new_cache()

    def next_logits(self, rows: list[list[int]]) -> Float[Tensor, "batch 1 vocab"]:
        feeds = {row: tokens[self.cache.reuse_prefix(row, tokens) :] for row, tokens in enumerate(rows)}
        return self.backend.forward(self.cache, feeds)


class BackendForCausalLM(PreTrainedModel, GenerationMixin):
    """Holds no weights and takes no transformers cache: the backend has its own of both."""

    def __init__(self, config: Any, backend: Any) -> None:
        config._attn_implementation = "eager"  # Unused, but any other value is checked against this class.
        config.max_position_embeddings = backend.context_length
        super().__init__(config)
        self.backend = backend
        self.generation_config = deepcopy(backend.generation_config)
        self.generation_config.cache_implementation = None
        # transformers reads a model's device and dtype from its first parameter.
        self.marker = torch.nn.Parameter(torch.empty(0, device=backend.device, dtype=backend.dtype), False)
        self.eval()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        for name in REFUSED_OPTIONS:
            if kwargs.get(name) is not None:
                raise UsageError(f"This model reads token ids and keeps its own cache; leave {name} out.")
        return super().generate(*args, cached_rows=CachedRows(self.backend), **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError(
            "The fast decoder's weights are not in transformers' format, so it can't be saved as a checkpoint; "
            "load the model without fast=True and save that, or make a package with helpers.export."
        )

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cached_rows: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Pass the rows whole, where transformers would pass only their new tokens."""
        return {"input_ids": input_ids, "attention_mask": attention_mask, "cached_rows": cached_rows}

    def forward(
        self,
        input_ids: Int[Tensor, "batch seq"],
        attention_mask: Int[Tensor, "batch seq"] | None = None,
        cached_rows: CachedRows | None = None,
        return_dict: bool = True,
    ) -> CausalLMOutput:
        """Return logits for the next token inside `generate()`, and otherwise for every position, 0 at padding."""
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim != 2 or real.shape != input_ids.shape:
            raise UsageError("input_ids and attention_mask must both be [batch, length]; pass the tokenizer's output.")
        real = real.bool().cpu()
        rows = [ids[keep].tolist() for ids, keep in zip(input_ids.cpu(), real, strict=True)]
        if cached_rows is not None:
            return CausalLMOutput(logits=cached_rows.next_logits(rows))
        logits = torch.zeros(*input_ids.shape, self.backend.vocab_size, device=self.device)
        for index, tokens in enumerate(rows):
            logits[index, real[index]] = self.backend.forward(self.backend.new_cache(), {0: tokens}, len(tokens))[0]
        return CausalLMOutput(logits=logits)
