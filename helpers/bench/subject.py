"""The model under test, and the two ways to generate with it that every section compares."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from helpers.bench.random_models import RANDOM_MODELS, random_model, save_random_model, word_tokenizer
from helpers.bench.timing import seconds
from helpers.decoding.padding import left_pad
from helpers.errors import UsageError
from helpers.language_model import LanguageModel
from helpers.loader import load
from helpers.loading.devices import pick_dtype

BACKENDS = {"fast backend": True, "transformers backend": False}
"""The value of `fast=` for each backend."""


@dataclass(frozen=True)
class Subject:
    model: str
    device: torch.device
    repeats: int
    work_dir: Path
    """Where packages and converted checkpoints are kept."""
    scale: float = 1.0
    """A scale below 1 shortens the workloads."""
    long_context: int = 4000
    """The tokens of the formats section's long context. 0 leaves that workload out."""
    schemas: Path | None = None
    """The folder from which the schemas section draws."""

    def scaled(self, full_size: int) -> int:
        return max(2, round(full_size * self.scale))

    @property
    def is_random(self) -> bool:
        return self.model in RANDOM_MODELS

    def path_for(self, name: str) -> Path:
        """Name a file or folder in `work_dir` that belongs to this model and device."""
        return self.work_dir / re.sub(r"[/\\: ]", "-", f"{self.model}-{self.device.type}-{name}")

    def on_disk(self) -> Self:
        """Return a subject that `helpers.load` can read, by saving the model if it is a random one."""
        if not self.is_random:
            return self
        folder = self.path_for("checkpoint")
        if not folder.exists():
            partial = self.path_for("partial checkpoint")
            save_random_model(partial, RANDOM_MODELS[self.model])
            partial.rename(folder)
        return replace(self, model=str(folder))

    def load(self, dtype: str | None = None, fast: bool = False, quant: str | None = None) -> LanguageModel:
        """Load the model with no end tokens."""
        if not self.is_random:
            return ignore_eos(load(self.model, quant, device=self.device, dtype=dtype, fast=fast))
        sizes = RANDOM_MODELS[self.model]
        chosen = pick_dtype(dtype, self.device)
        model = random_model(sizes, self.device, chosen)
        return load(model, quant, dtype=chosen, fast=fast, tokenizer=word_tokenizer(sizes.vocab_size))

    def load_with_end_tokens(self) -> LanguageModel:
        """Load the fast decoder for constrained replies, which have to be able to end."""
        if self.is_random:
            raise UsageError("A schema needs a real tokenizer, which a random model lacks; pass --model a checkpoint.")
        return load(self.model, device=self.device, fast=True)


def ignore_eos(lm: LanguageModel) -> LanguageModel:
    """Take away every end token, so that all contenders make the same number of tokens."""
    lm.backend.end_ids = frozenset()
    lm.tokenizer.eos_token = None
    lm.tokenizer.chat_template = None  # The token that ends a template's turn is an end token too.
    return lm


def time_generate(lm: LanguageModel, prompts: Any, max_new_tokens: Any, draft: Any = None) -> float:
    """Time `lm.generate` on empty prefix caches, because its peers compute their prompts on every call."""
    lm.backend.forget_prefixes()
    if isinstance(draft, LanguageModel):
        draft.backend.forget_prefixes()
    return seconds(lm.generate, prompts, max_new_tokens, draft=draft)


def transformers_generate(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[list[int]]:
    """Run the peer, which is transformers' own `generate`, on a left-padded batch."""
    ids, mask = (tensor.to(model.device) for tensor in left_pad(prompts, 0))
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    output = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **settings)
    return output[:, ids.shape[1] :].tolist()
