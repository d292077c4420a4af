"""The text model inside a multimodal model, such as Mistral Small 3, Gemma 3, Qwen3.5 or Llama 4."""

from copy import deepcopy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

TEXT_KEY_MAPPING = {
    r"^(?:model\.)?(?:language|text)_model\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language|text)_model\.(?:model\.)?": "model.",
}
"""From the names of tensors in a multimodal checkpoint to their names in the text model. The order matters."""


def is_multimodal(config: Any) -> bool:
    return "text_config" in config.sub_configs


def text_config_of(config: Any) -> Any:
    """The text model's config. For a multimodal model it is a copy, which also has the outer config's settings."""
    if not is_multimodal(config):
        return config
    text_config = deepcopy(config.text_config)
    text_config.name_or_path = config.name_or_path
    for setting in ("dtype", "eos_token_id", "quantization_config", "tie_word_embeddings"):
        if value := getattr(config, setting, None):
            setattr(text_config, setting, value)
    return text_config


def text_model_of(model: Any) -> Any:
    """A causal language model that shares a multimodal model's text layers. Any other model is returned as it is."""
    if not is_multimodal(model.config) or type(model.config.text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return model  # For example, transformers has no class that runs Qwen2-VL's text model alone.
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(text_config_of(model.config), trust_remote_code=False)
    # Each multimodal model keeps its decoder under another name, so find the decoder by its class.
    modules_by_class = {type(module): module for module in model.modules()}
    for name, child in list(text_model.named_children()):
        if isinstance(child, PreTrainedModel) and type(child) in modules_by_class:
            text_model.set_submodule(name, modules_by_class[type(child)])
    text_model.set_output_embeddings(model.get_output_embeddings())
    if any(weight.is_meta for weight in text_model.parameters()):  # The two models are not built of the same parts.
        return model
    text_model.generation_config = deepcopy(model.generation_config)
    text_model.training = model.training
    return text_model
