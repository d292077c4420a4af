"""LoRA adapters through PEFT: putting an adapter on a model, and merging it into the weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from helpers.errors import UsageError
from helpers.loading.failures import explaining_failures
from helpers.loading.quiet import quietly
from helpers.quant import bnb
from helpers.quant.dense import dequantize_model
from helpers.quant.gptq.linear import GptqLinear

SAVED_TWICE = re.compile(r"\.(modules_to_save\.\w+|trainable_tokens_delta)$")
"""PEFT saves the trained part of a resized embedding under two names, and never reads this one."""


def import_peft() -> Any:
    with suppress(UsageError):
        bnb.import_bitsandbytes()  # Otherwise PEFT imports bitsandbytes, with its warnings and its download.
    try:
        return import_module("peft")
    except ImportError as error:
        raise UsageError(f"PEFT can't be imported ({error}); run `pip install peft`.") from error


def has_adapter(model: Any) -> bool:
    """Look for PEFT's modules: a base model may keep its `peft_config` after its adapter was merged and removed."""
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def read_adapter(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    """Return a LoRA adapter's config and its tensors."""
    peft = import_peft()
    with explaining_failures(str(folder)):
        config = peft.PeftConfig.from_pretrained(str(folder))
        weights = peft.load_peft_weights(str(folder), device="cpu")
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"{folder} holds a {config.peft_type.value} adapter; pass a LoRA adapter.")
    return config, weights


def attach(model: Any, folder: Path) -> Any:
    """Wrap a model in the adapter that a folder holds. Every tensor of the adapter must fit the model."""
    peft = import_peft()
    config, weights = read_adapter(folder)
    if problem := _why_it_would_run_wrongly(config, model):
        raise UsageError(f"The adapter {folder} {problem}.")
    config.inference_mode = True
    config._register_custom_module({GptqLinear: peft.tuners.lora.Linear})
    base = config.base_model_name_or_path or "the model that it was trained on"
    with _explaining_peft_errors(
        f"The adapter {folder} doesn't fit this model", f"load it on {base}, as it was trained"
    ):
        _grow_vocabulary(model, weights)
        return _wrap(model, config, weights).eval()


def _why_it_would_run_wrongly(config: Any, model: Any) -> str | None:
    """Find the kinds of adapter that PEFT would load without an error, and that would then give wrong answers."""
    if config.alora_invocation_tokens:  # PEFT looks for these tokens in the input, but a decode step has only one.
        return "is an aLoRA, which only PEFT's own generate() switches on; pass a plain LoRA adapter"
    if str(config.init_lora_weights).startswith(("pissa_niter", "lora_ga")):
        return (
            f"was trained on weights that {config.init_lora_weights} changed in a way that can't be repeated; "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    if config.use_dora and any(map(_peft_misreads, model.modules())):
        return "is a DoRA, which reads its base's weights, and PEFT can't read these; load it on the unquantized model"
    return None


def _peft_misreads(layer: Any) -> bool:
    """Whether PEFT dequantizes this layer wrongly. It can't read a GptqLinear, and on a CPU it loses int8 scales."""
    if bnb.is_4bit(layer):
        return bnb.cpu_kernel_misreads(layer)
    return isinstance(layer, GptqLinear) or (bnb.is_bnb(layer) and layer.weight.is_cpu)


def _grow_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """A fine-tune that added tokens, often a pad token, saves its longer embedding with the adapter."""
    embedding = model.get_input_embeddings().weight
    embedding_names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embedding]
    for key, saved in weights.items():
        name = key.removeprefix("base_model.model.").replace(".token_adapter", "").replace(".base_layer", "")
        if name in embedding_names and len(saved) != len(embedding):  # A tied head has the embedding's weight too.
            model.resize_token_embeddings(len(saved), mean_resizing=False)
            return


def _wrap(model: Any, config: Any, weights: dict[str, Tensor]) -> Any:
    """Add the adapter. If a tensor is missing or has no place, PEFT only warns, so raise an error here."""
    peft = import_peft()
    wrapped = peft.get_peft_model(model, config)
    result = peft.set_peft_model_state_dict(wrapped, weights)
    missing = [name for name in result.missing_keys if "lora_" in name]
    unexpected = [name for name in result.unexpected_keys if not SAVED_TWICE.search(name)]
    if unmatched := missing + unexpected:
        raise ValueError(f"they don't both have {unmatched[0]}")
    return wrapped


@contextmanager
def _explaining_peft_errors(problem: str, cure: str) -> Iterator[None]:
    """Run quietly, and turn the many errors that PEFT has for an unsuitable adapter into a UsageError."""
    try:
        with quietly():
            yield
    except (UsageError, torch.OutOfMemoryError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UsageError(f"{problem} ({reason:.200}); {cure}.") from error


def merge(wrapped: Any) -> Any:
    """Add a PEFT model's adapter to its dequantized weights, and return the plain model. This destroys `wrapped`.

    PEFT's own merge quantizes the sum again. A fine-tune moves most weights by far less than the gap between two
    4-bit levels, so those weights would round back to their old levels.
    """
    peft = import_peft()
    if not isinstance(wrapped, peft.PeftModel):
        raise UsageError(
            "This model's adapter can't be merged, because the model is not a PeftModel; "
            "pass what get_peft_model or PeftModel.from_pretrained returned, or the adapter's folder."
        )
    if len(wrapped.active_adapters) != 1 or not isinstance(wrapped.active_peft_config, peft.LoraConfig):
        raise UsageError("One LoRA adapter can be merged at a time; choose it with the model's set_adapter.")
    if any(getattr(module, "disable_adapters", None) is True for module in wrapped.modules()):
        raise UsageError("This model's adapter is switched off; switch it on to merge it, or pass model.unload().")
    config = deepcopy(wrapped.active_peft_config)
    config.init_lora_weights = True  # An initialization such as PiSSA would change the base's weights a second time.
    was_tied = getattr(wrapped.config, "tie_word_embeddings", False)
    with _explaining_peft_errors("This adapter can't be merged", "keep it separate, and leave fast out"):
        if config.layer_replication:
            raise ValueError("its repeated layers share their weights")
        wrapped.unmerge_adapter()  # If PEFT has already merged the adapter in place, it would be added twice.
        weights = peft.get_peft_model_state_dict(
            wrapped, adapter_name=wrapped.active_adapters[0], save_embedding_layers=False
        )
        model = dequantize_model(wrapped.unload())
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.data.clone())  # Untie the head, so that each gets only its own update.
        model = _wrap(model, config, weights).merge_and_unload()
    if was_tied:
        _tie_if_equal(model)
    return model.eval()


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_equal = head.weight.device == embedding.weight.device and torch.equal(head.weight, embedding.weight)
    model.config.tie_word_embeddings = is_equal
    if is_equal:
        head.weight = embedding.weight
