"""The model under test, and the prompts that it is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from helpers.backends.fast import FastBackend
from helpers.decoding.padding import left_pad
from helpers.language_model import LanguageModel
from helpers.loader import load
from helpers.loading.devices import pick_dtype
from helpers.quant.damage import calibration_text, held_out_text

RANDOM_SHAPES = {
    "random:llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8),
    "random:llama-3.2-1b": (128256, 2048, 8192, 16, 32, 8),
    "random:tiny": (256, 64, 128, 2, 4, 2),
}
"""Vocabulary, width, MLP width, layers, heads and kv heads. Speed depends on the shape, so these need no download."""


@dataclass(frozen=True)
class Subject:
    model: str
    device: torch.device
    repeats: int
    workshop: Path
    """Where packages and converted checkpoints are kept."""
    scale: float = 1.0
    """Below 1, workloads are shortened."""

    def size(self, full: int) -> int:
        return max(2, round(full * self.scale))

    @property
    def is_random(self) -> bool:
        return self.model in RANDOM_SHAPES

    def load(self, dtype: str | None = None, fast: bool = False, quant: str | None = None) -> LanguageModel:
        if not self.is_random:
            return endless(load(self.model, quant, device=self.device, dtype=dtype, fast=fast))
        chosen = pick_dtype(dtype, self.device)
        model, tokenizer = _random_model(self.model, self.device, chosen)
        if not fast:
            return LanguageModel(model, tokenizer)
        return LanguageModel.from_backend(FastBackend.from_transformers(model, self.device, chosen, quant), tokenizer)


def endless(lm: LanguageModel) -> LanguageModel:
    """Take away every end token, so that all contenders make the same number of tokens."""
    lm.backend.end_ids = frozenset()
    lm.tokenizer.eos_token = lm.tokenizer.chat_template = None
    return lm


def prose(tokenizer: Any, length: int, start: int = 0) -> str:
    """English text of about `length` tokens."""
    ids = tokenizer.encode(_text(), add_special_tokens=False, verbose=False)
    return tokenizer.decode([ids[(start + index) % len(ids)] for index in range(length)])


def _text() -> str:
    return held_out_text() + calibration_text()


def with_generate(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[list[int]]:
    """The peer: transformers' own `generate`, on a left-padded batch."""
    ids, mask = (grid.to(model.device) for grid in left_pad(prompts, 0))
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    return model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **settings)[:, ids.shape[1] :].tolist()


def _random_model(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = LlamaConfig(**dict(zip(names.split(), RANDOM_SHAPES[name], strict=True)), max_position_embeddings=8192)
    config.eos_token_id = None
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    known = dict.fromkeys(["?", *_text().split(), *(f"w{index}" for index in range(config.vocab_size))])
    words = Tokenizer(models.WordLevel(dict(zip(known, range(config.vocab_size), strict=False)), unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, PreTrainedTokenizerFast(tokenizer_object=words)
