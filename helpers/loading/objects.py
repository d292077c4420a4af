"""Models that the user has already loaded. The library runs them, and never changes them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from helpers.errors import UsageError
from helpers.loading.tokenizer import as_tokenizer, load_tokenizer


def is_model_object(value: object) -> bool:
    """Whether `value` is a loaded model, and not a name or a path."""
    return isinstance(value, nn.Module)


def check_model_object(model: Any) -> None:
    """Refuse a module that is not a transformers language model with all of its weights."""
    model = uncompiled(unwrap(model))
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise UsageError(
            f"{type(model).__name__} is not a transformers model with a language model head; "
            "pass a model that AutoModelForCausalLM loaded."
        )
    is_offloaded = hasattr(model, "hf_device_map")  # accelerate keeps an offloaded weight on the meta device.
    if not is_offloaded and any(weight.is_meta for weight in model.parameters()):
        raise UsageError("This model is on the meta device, so it has no weights; load it with from_pretrained.")


def unwrap(model: Any) -> Any:
    """Remove DistributedDataParallel and DataParallel wrappers. Keep those of PEFT and torch.compile.

    If a data-parallel wrapper was itself compiled, the compiled wrapper is removed with it.
    """
    inner = uncompiled(model)
    if isinstance(inner, DistributedDataParallel | DataParallel):
        return unwrap(inner.module)
    return model


def uncompiled(model: Any) -> Any:
    """The model that was passed to torch.compile, or `model` itself if it is not compiled."""
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def tokenizer_for(model: Any, tokenizer: Any) -> Any:
    """Return `tokenizer`. If that is None, load the tokenizer from where the model was loaded."""
    if tokenizer is not None:
        return as_tokenizer(tokenizer)
    config = getattr(unwrap(model), "config", None)
    name = getattr(config, "name_or_path", None)
    if not name:
        raise UsageError("This model was not loaded from a name or a folder, so it has no tokenizer; pass tokenizer=.")
    try:
        return load_tokenizer(name)
    except UsageError as error:
        raise UsageError(f"No tokenizer was found at {name}, where this model is from; pass tokenizer=.") from error


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Switch dropout off inside the block, and then restore each module's training mode."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
