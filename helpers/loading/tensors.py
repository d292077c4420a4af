"""Checking that a checkpoint's tensors are the ones that its config describes."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from helpers.errors import UsageError
from helpers.loading.multimodal import is_multimodal

RECOMPUTED = re.compile(r"\.(inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)$")
"""Buffers that older releases of transformers saved, and that a model now computes for itself."""
_TEXT_MODEL = r"(?:(?:model|language_model|text_model|transformer|gpt_neox|decoder|backbone)\.)*"
_TEXT_WEIGHT = re.compile(_TEXT_MODEL + r"(?:(?:layers|h|blocks)\.(?P<layer>\d+)\..+|norm|lm_head)\.(?:weight|bias)")


def refuse_missing_tensors(name: str, tensor_names: Iterable[str]) -> None:
    if missing := sorted(tensor_names):
        raise UsageError(
            f"{name} lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
            "pass a complete checkpoint of a causal language model."
        )


def refuse_wrong_shape(name: str, tensor_name: str, stored: Sequence[int], expected: Sequence[int]) -> None:
    if list(stored) != list(expected):
        raise UsageError(
            f"{tensor_name} of {name} has shape {list(stored)}, but config.json calls for {list(expected)}; "
            "correct the config to match the weights."
        )


def check_unused_tensors(name: str, config: Any, tensor_names: Iterable[str]) -> None:
    """Judge the tensors of the checkpoint `name` that the model did not take. `config` is the whole config.

    An unused weight of the text model is refused, because the model would write other text without it. Any other
    tensor, such as a value head, gets a warning. The other parts of a multimodal model are expected to go unused.
    """
    unused = sorted(tensor for tensor in tensor_names if not RECOMPUTED.search(tensor))
    has_packed_weights = any(tensor.endswith((".qweight", ".weight_packed")) for tensor in unused)
    if has_packed_weights and not getattr(config, "quantization_config", None):
        raise UsageError(
            f"{name} holds GPTQ, AWQ or compressed-tensors weights but no settings; "
            "restore quantization_config in its config.json, or its quantize_config.json."
        )
    if needed := [tensor for tensor in unused if _is_text_weight(tensor, config.get_text_config())]:
        raise UsageError(
            f"The config.json of {name} has no place for the tensor {needed[0]}{_and_others(needed)}, so the model "
            "would write other text; correct the config to match the weights. To run the model without those "
            "tensors, load it with transformers and pass the model object."
        )
    if unused and not is_multimodal(config):
        message = f"{name} holds the tensor {unused[0]}{_and_others(unused)}, which the model does not use."
        warnings.warn(message, stacklevel=2)


def _is_text_weight(tensor_name: str, text_config: Any) -> bool:
    match = _TEXT_WEIGHT.fullmatch(re.sub(r"\.qweight$", ".weight", tensor_name))
    if match is None or match["layer"] is None:
        return match is not None
    # DeepSeek and GLM store their layers for multi-token prediction after the model's own layers.
    extra_layers = getattr(text_config, "num_nextn_predict_layers", None) or 0
    return not extra_layers or not 0 <= int(match["layer"]) - text_config.num_hidden_layers < extra_layers


def _and_others(tensor_names: list[str]) -> str:
    return f" and {len(tensor_names) - 1} more" if len(tensor_names) > 1 else ""
