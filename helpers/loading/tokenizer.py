"""Reading a checkpoint's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from helpers.errors import UsageError
from helpers.loading.hub import explaining_failures, quietly, why_not_downloaded


def load_tokenizer(name: str) -> Any:
    with explaining_failures(name), quietly():
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # From a config alone, transformers makes an empty one.
        raise UsageError(
            why_not_downloaded(name, "it has no tokenizer")
            or f"{name} holds no tokenizer; save one there with tokenizer.save_pretrained."
        )
    return tokenizer
