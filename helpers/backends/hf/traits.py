"""How a transformers model takes its cache, and what it can safely be fed."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from transformers import GenerationMixin

from helpers.errors import UsageError
from helpers.loading.limits import short_context

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
KV_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
"""The `layer_types` that remember at most a key and a value for each token."""
STATE_LAYERS = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
"""The `layer_types` that fold all earlier tokens into a state of fixed size, which can't be cropped."""


@dataclass(frozen=True)
class Traits:
    config: Any
    """The configuration of the text model."""
    arguments: frozenset[str]
    """The names that the model's `forward` accepts."""
    cache_argument: str
    has_states: bool
    """Whether the model remembers more than keys and values."""
    has_own_cache: bool
    """Whether the cache has a layout that we don't know. The model then makes one cache for each sequence."""
    takes_chunks: bool
    """Whether the model can add several tokens to a cache that is not empty."""
    max_padded_length: int
    """The longest sequence that another may be padded to."""
    short_context: int | None

    def is_long(self, length: int) -> bool:
        """Does a sequence of this length use LongRoPE's second set of frequencies?"""
        return self.short_context is not None and length > self.short_context


def transformers_model(model: Any) -> Any:
    """Find the model inside wrappers such as PEFT's and torch.compile's, which pass their arguments on to it."""
    return next((module for module in model.modules() if type(module).__module__.startswith("transformers")), model)


def read_traits(model: Any) -> Traits:
    _check_adapters(model)
    inner = transformers_model(model)
    arguments = frozenset(inspect.signature(inner.forward).parameters)
    cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), None)
    generator: Any = next((module for module in model.modules() if isinstance(module, GenerationMixin)), None)
    if cache_argument is None or generator is None or model.config.is_encoder_decoder:
        raise UsageError(
            f"{type(inner).__name__} is not a decoder-only language model with a cache; "
            "use a model that AutoModelForCausalLM loads, such as Llama or GPT-2."
        )

    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    is_known = layer_types <= KV_LAYERS | STATE_LAYERS and generator._supports_default_dynamic_cache()
    has_own_cache = not is_known or config.model_type == "recurrent_gemma"
    has_states = has_own_cache or not layer_types <= KV_LAYERS
    return Traits(
        config=config,
        arguments=arguments,
        cache_argument=cache_argument,
        has_states=has_states,
        has_own_cache=has_own_cache,
        takes_chunks=not has_own_cache and not _has_mamba_1(model),
        max_padded_length=_max_padded_length(config, "position_ids" in arguments or has_states),
        short_context=short_context(config),
    )


def _check_adapters(model: Any) -> None:
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "alora_invocation_tokens", None):
            raise UsageError("This model has an aLoRA, which only PEFT's own generate() switches on; call that.")
        if adapter.is_prompt_learning:
            raise UsageError("This model has a learned prompt, which only PEFT's own generate() inserts; call that.")


def _has_mamba_1(model: Any) -> bool:
    """transformers restarts the scan of a Mamba 1 layer whenever it gets several tokens.

    Mamba 1 has a decay rate for each channel and state, where its successors have one for each head.
    """
    decay_rates = (weight for name, weight in model.named_parameters() if name.endswith("A_log"))
    return any(weight.squeeze().ndim > 1 for weight in decay_rates)


def _max_padded_length(config: Any, takes_positions: bool) -> int:
    """Padding moves a token to a later column, and some models read the column in place of the position."""
    if getattr(config, "attn_temperature_tuning", False):
        return config.floor_scale - 1  # Llama 4 scales its queries by the column, from this length on.
    uses_alibi = config.model_type in ("bloom", "mpt")  # ALiBi depends only on the distance between tokens.
    return sys.maxsize if takes_positions or uses_alibi else 0
