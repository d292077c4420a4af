"""Telling whether a model still computes what it did. The user owns the model, and may change it between calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from helpers.backends.hf.traits import transformers_model

KNOWN_PACKAGES = {"torch", "transformers", "accelerate", "peft", "bitsandbytes", __name__.partition(".")[0]}
"""The code of these packages depends only on a module's tensors and attributes."""
TORCH_ATTRIBUTES = set(vars(nn.Module()))
"""torch's own bookkeeping in every module. It includes `training`, which we switch off for each pass."""
MAX_CHECKSUM_BLOCK = 509
"""The most words that one checksum covers. It is a prime, so that blocks don't line up with the rows of a matrix."""


@dataclass(eq=False)
class Fingerprint:
    settings: list[Any]
    checksums: list[Tensor]

    def matches(self, other: "Fingerprint") -> bool:
        return self.settings == other.settings and all(map(torch.equal, self.checksums, other.checksums))


def read_settings(model: Any, modules: Sequence[nn.Module]) -> list[Any]:
    """Describe the config, the hooks, and each module's attributes and tensors, without reading any weights."""
    settings = [
        _describe(vars(model.config.get_text_config())),
        torch.is_autocast_enabled(model.device.type),
        list(_hooks(_body(model, modules))),
    ]
    for module in _without_longrope(modules):
        attributes = {name: _describe(value) for name, value in vars(module).items() if name not in TORCH_ATTRIBUTES}
        tensors = [_describe_tensor(tensor) for tensor in _tensors(module)]
        settings.append((id(module), type(module).forward, attributes, tensors))
    return settings


def take_fingerprint(model: Any, modules: Sequence[nn.Module], settings: list[Any]) -> Fingerprint | None:
    """Add checksums of the weights, because torch doesn't count edits through `.data`. This reads every weight once.

    Return None if the model depends on something that we can't read: the user's code, or weights that are offloaded.
    """
    # Tensors are keyed by identity, so that tied weights are read once.
    tensors = {id(tensor): tensor for module in _without_longrope(modules) for tensor in _tensors(module)}
    if _runs_unknown_code(_body(model, modules)) or not all(map(_is_readable, tensors.values())):
        return None
    return Fingerprint(settings, [_checksums(tensor) for tensor in tensors.values()])


def _without_longrope(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Leave out LongRoPE's module, which rewrites its own frequencies in every pass."""
    return [module for module in modules if "longrope" not in str(vars(module).get("rope_type"))]


def _tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def _describe(value: Any) -> Any:
    """Return a value that compares equal for as long as `value` is unchanged, and that keeps no tensor alive."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, dict):
        return {key: _describe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set)):
        return [_describe(item) for item in value]
    return _describe_tensor(value) if isinstance(value, Tensor) else id(value)


def _describe_tensor(tensor: Tensor) -> Any:
    if tensor.is_meta:
        return None  # accelerate makes a new placeholder for an offloaded weight in every pass.
    num_edits = None if tensor.is_inference() else tensor._version
    return id(tensor), num_edits, tensor.shape, tensor.dtype, tensor.device


def _body(model: Any, modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that compute keys and values. The model and its wrappers see only token ids and logits."""
    inner = transformers_model(model)
    head = inner.get_output_embeddings()
    return [module for module in modules[modules.index(inner) + 1 :] if module is not head]


def _hooks(body: Sequence[nn.Module]) -> dict[int, Callable]:
    """The hooks that can change keys and values, by the number that torch gives each hook."""
    hooks = {**torch_module._global_forward_pre_hooks, **torch_module._global_forward_hooks}
    for module in body:
        hooks |= module._forward_hooks
        if module._forward_pre_hooks and not isinstance(module, nn.Embedding):  # An embedding's input is token ids.
            hooks |= module._forward_pre_hooks
    return hooks


def _runs_unknown_code(body: Sequence[nn.Module]) -> bool:
    """The user's own hooks and layers can read any variable, such as the strength of a steering vector."""
    functions = [*_hooks(body).values(), *(module.forward for module in body)]
    packages = {str(getattr(function, "__module__", None)).partition(".")[0] for function in functions}
    return not packages <= KNOWN_PACKAGES


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _checksums(tensor: Tensor) -> Tensor:
    """Sum the tensor's bits in blocks, as 64-bit words, so that even a change to the last bit of a weight shows."""
    data = tensor.data.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()  # Bytes can be viewed as words only from an aligned start.
    num_words = len(data) // 8
    block_size = min(MAX_CHECKSUM_BLOCK, num_words // 1024 | 1)  # A small tensor gets small blocks, of an odd size.
    num_blocks = num_words // block_size
    blocked, rest = data.tensor_split([8 * num_blocks * block_size])
    sums = blocked.view(torch.int64).view(num_blocks, block_size).sum(dim=1)
    return torch.cat([sums.view(torch.uint8), rest])
