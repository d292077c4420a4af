"""Telling whether a model still computes what it did. The user owns the model, and may change it between calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from helpers.backends.hf.traits import transformers_model

KNOWN_PACKAGES = {"torch", "transformers", "accelerate", "peft", "bitsandbytes", __name__.partition(".")[0]}
"""The code of these packages depends only on a module's tensors and attributes."""
TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
"""torch's own bookkeeping in every module. It includes `training`, which we switch off for each pass."""
MAX_CHECKSUM_BLOCK = 509
"""The most words that one checksum covers. It is a prime, so that blocks don't line up with the rows of a matrix."""


@dataclass(eq=False)
class Fingerprint:
    settings: list[Any]
    checksums: list[Tensor]

    def matches(self, other: "Fingerprint") -> bool:
        return self.settings == other.settings and all(map(torch.equal, self.checksums, other.checksums))


def read_settings(model: Any) -> list[Any]:
    """Describe the config, the hooks, and each module's attributes and tensors, without reading any weights."""
    settings = [_describe(vars(model.config.get_text_config())), torch.is_autocast_enabled(model.device.type)]
    settings.append(list(_hooks(model)))
    for module in _stable_modules(model):
        attributes = vars(module)
        settings.append(id(module))
        settings.append(_describe(type(module).forward))
        settings.append({name: _describe(attributes[name]) for name in attributes.keys() - TORCH_ATTRIBUTES})
    return settings


def take_fingerprint(model: Any, settings: list[Any]) -> Fingerprint | None:
    """Add checksums of the weights, since torch doesn't count edits through `.data`. This reads every weight once.

    Return None if the model depends on something that we can't read: the user's code, or weights that are elsewhere.
    """
    tensors = {}
    for module in _stable_modules(model):
        for tensor in [*module._parameters.values(), *module._buffers.values()]:
            if tensor is not None:
                tensors[id(tensor)] = tensor  # Tied weights are read once.
    if _runs_unknown_code(model) or not all(map(_is_readable, tensors.values())):
        return None
    return Fingerprint(settings, [_checksums(tensor) for tensor in tensors.values()])


def _stable_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Leave out LongRoPE's module, which rewrites its own frequencies in every pass."""
    return (module for module in model.modules() if "longrope" not in str(vars(module).get("rope_type")))


def _describe(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {key: _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_describe(item) for item in value]
    if isinstance(value, Tensor):
        num_edits = None if value.is_inference() else value._version
        return id(value), num_edits, value.shape, value.dtype, value.device
    return id(value)


def _body(model: Any) -> list[nn.Module]:
    """The modules that compute keys and values. The whole model sees only token ids, and the head comes after."""
    inner = transformers_model(model)
    head = inner.get_output_embeddings()
    return [module for module in inner.modules() if module is not inner and module is not head]


def _hooks(model: Any) -> dict[int, Callable]:
    """The hooks that can change keys and values, by the number that torch gives each hook."""
    hooks = {**torch_module._global_forward_pre_hooks, **torch_module._global_forward_hooks}
    for module in _body(model):
        hooks.update(module._forward_hooks)
        if not isinstance(module, nn.Embedding):  # An embedding's pre-hook sees only token ids.
            hooks.update(module._forward_pre_hooks)
    return hooks


def _runs_unknown_code(model: Any) -> bool:
    """The user's own hooks and layers can read any variable, such as the strength of a steering vector."""
    functions = [*_hooks(model).values(), *(module.forward for module in _body(model))]
    packages = {str(getattr(function, "__module__", None)).partition(".")[0] for function in functions}
    return not packages <= KNOWN_PACKAGES


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _checksums(tensor: Tensor) -> Tensor:
    """Sum the tensor's bits in blocks, as integers, so that even a change to the last bit of a weight shows."""
    data = tensor.data.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()  # Bytes can be viewed as words only from an aligned start.
    block_words = min(MAX_CHECKSUM_BLOCK, len(data) // 8192 | 1)
    num_blocks = len(data) // (8 * block_words)
    end = num_blocks * 8 * block_words
    blocks = data[:end].view(torch.int64).view(num_blocks, block_words)
    return torch.cat([blocks.sum(dim=1).view(torch.uint8), data[end:]])
