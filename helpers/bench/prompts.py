"""The prompts of the benchmarks. The sections and `--against` both take theirs from here."""

import random
from collections.abc import Callable
from typing import Any

from helpers.quant.damage import calibration_text, held_out_text

SHORT_PROMPT_TOKENS = 38
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9}


def corpus() -> str:
    return held_out_text() + calibration_text()


def prose(tokenizer: Any, length: int, start: int = 0) -> str:
    """Return about `length` tokens of English text, from token `start` of the corpus."""
    ids = tokenizer.encode(corpus(), add_special_tokens=False, verbose=False)
    return tokenizer.decode([ids[(start + index) % len(ids)] for index in range(length)])


def fitted(length: int, context_length: int) -> int:
    """Shorten a length for a model with a short context, such as GPT-2, to leave room for a template and a reply."""
    return min(length, context_length * 5 // 8)


def short_prompts(tokenizer: Any, count: int = 1) -> list[str]:
    return [prose(tokenizer, SHORT_PROMPT_TOKENS, start=100 * index) for index in range(count)]


def static_batch(tokenizer: Any, longest_reply: int) -> tuple[list[str], dict[str, list[int]]]:
    """Return eight prompts of 20 to 55 tokens, and two named lists of reply lengths."""
    prompts = [prose(tokenizer, 20 + 5 * index, start=100 * index) for index in range(8)]
    unequal = [max(1, longest_reply * eighths // 8) for eighths in range(1, 9)]
    return prompts, {"equal replies": [longest_reply] * 8, "unequal replies": unequal}


def queue(tokenizer: Any, count: int, scaled: Callable[[int], int], offset: int = 0) -> tuple[list[str], list[int]]:
    """Return prompts of 20 to 200 tokens and reply lengths of 8 to 128, each length passed through `scaled`."""
    rng = random.Random(0)
    prompts = [prose(tokenizer, scaled(rng.randint(20, 200)), start=37 * index + offset) for index in range(count)]
    return prompts, [scaled(rng.randint(8, 128)) for _ in prompts]


def with_shared_prefix(tokenizer: Any, count: int, prefix_length: int) -> list[str]:
    prefix = prose(tokenizer, prefix_length)
    return [f"{prefix}\n{index}. {prose(tokenizer, 12, start=37 * index)}" for index in range(count)]


def chat_history(tokenizer: Any, length: int) -> list[dict[str, str]]:
    """Return ten messages that hold `length` tokens of text in all."""
    roles = ["user", "assistant"] * 5
    return [
        {"role": role, "content": prose(tokenizer, length // 10, start=150 * index)} for index, role in enumerate(roles)
    ]


def drafting_tasks(tokenizer: Any, length: int) -> dict[str, Any]:
    """Return a prompt whose reply a draft can look up, and a prompt whose reply it can't."""
    texts = {
        "copying": f"Repeat this text exactly, word for word:\n\n{prose(tokenizer, length)}",
        "writing": "Write a short story about a lighthouse keeper.",
    }
    if not tokenizer.chat_template:
        return texts
    return {task: [{"role": "user", "content": text}] for task, text in texts.items()}


def multiple_choice(tokenizer: Any, length: int) -> tuple[str, list[str]]:
    """Return a prompt and four choices of three words. No two choices share a word, and no token spans a join."""
    words = list(dict.fromkeys(corpus().split()))
    choices = [" " + " ".join(words[start : start + 3]) for start in range(0, 12, 3)]
    return prose(tokenizer, length).rstrip(), choices
