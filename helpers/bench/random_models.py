"""Models with random weights. Speed depends on a model's sizes and not on its weights, so these need no download."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from helpers.bench.prompts import corpus


class Sizes(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool = False


SMOLLM2_SIZES = Sizes(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)
RANDOM_MODELS = {
    "random:llama-3.1-8b": Sizes(128256, 4096, 14336, 32, 32, 8),
    "random:llama-3.2-1b": Sizes(128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
    "random:tiny": Sizes(256, 64, 128, 2, 4, 2),
}


def random_model(
    sizes: Sizes, device: torch.device, dtype: torch.dtype, model_type: str = "llama", **options: Any
) -> Any:
    config = AutoConfig.for_model(
        model_type,
        **sizes._asdict(),
        head_dim=sizes.hidden_size // sizes.num_attention_heads,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        **options,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def word_tokenizer(vocab_size: int) -> Any:
    """Make a tokenizer with one token for each word of the corpus. Invented words fill the rest of the vocabulary."""
    invented = [f"w{index}" for index in range(vocab_size)]
    words = list(dict.fromkeys(["?", *corpus().split(), *invented]))
    vocab = {word: token_id for token_id, word in enumerate(words[:vocab_size])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save_random_model(folder: Path, sizes: Sizes, model_type: str = "llama", **options: Any) -> None:
    """Save a checkpoint in bf16, as the real checkpoints of these families are stored."""
    random_model(sizes, torch.device("cpu"), torch.bfloat16, model_type, **options).save_pretrained(folder)
    word_tokenizer(sizes.vocab_size).save_pretrained(folder)
