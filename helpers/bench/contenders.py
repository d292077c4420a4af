"""Every way to run one model, behind one small interface."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import CompileConfig

from helpers.aot.exporting import export
from helpers.bench.llama_cpp import LlamaCpp, write_gguf
from helpers.bench.subject import Subject, endless, with_generate
from helpers.language_model import LanguageModel
from helpers.loader import load
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.tokenizer import load_tokenizer

BASELINE = "transformers"
PEERS = {
    "fast": "llama.cpp F16",
    "package": "llama.cpp F16",
    "fast w8": "llama.cpp Q8_0",
    "package w8": "llama.cpp Q8_0",
}
DEFAULT = [BASELINE, "transformers bf16", "transformers compiled", "helpers", *PEERS, "llama.cpp F16", "llama.cpp Q8_0"]
EVERY = [*DEFAULT, "nf4", "int8"]
SAMPLING = {"temperature": 0.8, "top_p": 0.9}


@dataclass
class Runner:
    generate: Callable[[list[str], int, bool], list[list[int]]]
    """Prompts, new tokens, and whether to sample."""
    tokenizer: Any
    weight_bytes: int
    """What one decode step has to read."""


def obstacle(name: str, subject: Subject) -> str | None:
    """Say why a contender can't take part, if it can't."""
    if subject.is_random and name.startswith(("package", "llama.cpp", "nf4", "int8")):
        return "needs a real checkpoint"
    if name == "transformers bf16" and subject.device.type != "cpu":
        return "the baseline is in 16 bits already"
    if name.startswith("llama.cpp"):
        if not (find_spec("llama_cpp") and find_spec("gguf")):
            return "not installed: pip install '.[bench]'"
        if subject.device.type != "cpu" or Checkpoint.find(subject.model).config.model_type != "llama":
            return "compared only for Llama models on a CPU"
    return None


def prepare(name: str, subject: Subject) -> None:
    """Export or convert the model, if this contender needs that and the workshop doesn't hold it yet."""
    path = _path(name, subject)
    if name.startswith("package") and not path.exists():
        export(subject.model, path, quant=_quant(name), device=subject.device)
    if name.startswith("llama.cpp") and not path.exists():
        write_gguf(subject.load().as_transformers(), path.with_name("partial"), name.split()[1])
        path.with_name("partial").rename(path)


def start(name: str, subject: Subject) -> Runner:
    if name.startswith("llama.cpp"):
        path, tokenizer = _path(name, subject), load_tokenizer(subject.model)
        llama = LlamaCpp(path)
        return Runner(lambda p, n, _: [llama.generate(tokenizer.encode(p[0]), n)], tokenizer, path.stat().st_size)
    if name.startswith("transformers"):
        return _transformers(subject.load("bfloat16" if "bf16" in name else None), compiled="compiled" in name)
    if name.startswith("package"):
        return _ours(endless(load(_path(name, subject))))
    return _ours(subject.load(fast=name.startswith("fast"), quant=_quant(name)))


def _quant(name: str) -> str | None:
    return next((word for word in name.split() if word in ("w8", "nf4", "int8")), None)


def _path(name: str, subject: Subject) -> Path:
    return subject.workshop / f"{subject.model}-{subject.device.type}-{name}".replace("/", "-").replace(" ", "-")


def _ours(lm: LanguageModel) -> Runner:
    def generate(prompts: list[str], new_tokens: int, sample: bool) -> list[list[int]]:
        options: dict[str, Any] = SAMPLING if sample else {}
        return [completion.token_ids for completion in lm.generate(prompts, new_tokens, seed=0, **options)]

    return Runner(generate, lm.tokenizer, _weight_bytes(lm))


def _transformers(lm: LanguageModel, compiled: bool) -> Runner:
    model, options = lm.as_transformers(), {}
    if compiled:
        config = CompileConfig(fullgraph=True, mode="reduce-overhead" if model.device.type == "cuda" else "default")
        config._compile_all_devices = True  # Otherwise `generate` compiles on accelerators only.
        options = {"cache_implementation": "static", "compile_config": config}

    def generate(prompts: list[str], new_tokens: int, sample: bool) -> list[list[int]]:
        sampling = {"do_sample": True, "top_k": 0, **SAMPLING} if sample else {}
        replies = with_generate(model, lm.tokenizer(prompts)["input_ids"], new_tokens, **options, **sampling)
        lm.tokenizer.batch_decode(replies)
        return replies

    return Runner(generate, lm.tokenizer, _weight_bytes(lm))


def _weight_bytes(lm: LanguageModel) -> int:
    """Of an embedding that is not also the head, a step reads only one row."""
    backend: Any = lm.backend
    if hasattr(backend, "model"):
        unread = 0 if backend.model.config.tie_word_embeddings else backend.model.get_input_embeddings().weight.nbytes
        return backend.model.get_memory_footprint() - unread
    return backend.bytes_read()
