"""Every way to run one model, behind one small interface."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import CompileConfig

from helpers.aot.exporting import export
from helpers.bench.llama_cpp import LlamaCpp, write_gguf
from helpers.bench.prompts import SAMPLING
from helpers.bench.subject import Subject, ignore_eos, transformers_generate
from helpers.bench.timing import seconds
from helpers.errors import UsageError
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
"""For each contender on our own decoder, the llama.cpp format whose weights have the same size."""
OURS = ["helpers", *PEERS]
DEFAULT = [BASELINE, "transformers bf16", "transformers compiled", *OURS, "llama.cpp F16", "llama.cpp Q8_0"]
EVERY = [*DEFAULT, "nf4", "int8"]


@dataclass
class Runner:
    generate: Callable[[list[str], int, bool], list[list[int]]]
    """Takes the prompts, the number of new tokens, and whether to sample. Returns each reply's token ids."""
    tokenizer: Any
    bytes_read: int
    """The bytes of weights that one decode step reads."""
    forget_prefixes: Callable[[], None] = lambda: None

    def time(self, prompts: list[str], new_tokens: int, sample: bool = False) -> float:
        """Time a call that computes the whole of its prompts, as the contenders with no prefix cache must."""
        self.forget_prefixes()
        return seconds(self.generate, prompts, new_tokens, sample)


def _obstacle(name: str, subject: Subject) -> str | None:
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
    """Export or convert the model, if this contender needs that and `work_dir` doesn't hold the result yet."""
    if obstacle := _obstacle(name, subject):
        raise UsageError(obstacle)
    path = subject.path_for(name)
    if name.startswith("package") and not path.exists():
        export(subject.model, path, quant=quant_of(name), device=subject.device)
    if name.startswith("llama.cpp") and not path.exists():
        write_gguf(subject.load().as_transformers(), path.with_name("partial"), name.split()[1])
        path.with_name("partial").rename(path)


def start(name: str, subject: Subject) -> Runner:
    if name.startswith("llama.cpp"):
        return _llama_cpp(subject.path_for(name), load_tokenizer(subject.model))
    if name.startswith("transformers"):
        return _transformers(subject.load("bfloat16" if "bf16" in name else None), compiled="compiled" in name)
    if name.startswith("package"):
        return _ours(ignore_eos(load(subject.path_for(name))))
    return _ours(subject.load(fast=name.startswith("fast"), quant=quant_of(name)))


def quant_of(name: str) -> str | None:
    return next((word for word in name.split() if word in ("w8", "nf4", "int8")), None)


def _ours(lm: LanguageModel) -> Runner:
    def generate(prompts: list[str], new_tokens: int, sample: bool) -> list[list[int]]:
        options: dict[str, Any] = SAMPLING if sample else {}
        return [completion.token_ids for completion in lm.generate(prompts, new_tokens, seed=0, **options)]

    return Runner(generate, lm.tokenizer, _bytes_read(lm), lm.backend.forget_prefixes)


def _llama_cpp(path: Path, tokenizer: Any) -> Runner:
    llama = LlamaCpp(path)

    def generate(prompts: list[str], new_tokens: int, sample: bool) -> list[list[int]]:
        return [llama.generate(tokenizer.encode(prompt), new_tokens) for prompt in prompts]

    return Runner(generate, tokenizer, path.stat().st_size)


def _transformers(lm: LanguageModel, compiled: bool) -> Runner:
    model, options = lm.as_transformers(), {}
    if compiled:
        config = CompileConfig(fullgraph=True, mode="reduce-overhead" if model.device.type == "cuda" else "default")
        config._compile_all_devices = True  # Otherwise `generate` compiles on accelerators only.
        options = {"cache_implementation": "static", "compile_config": config}

    def generate(prompts: list[str], new_tokens: int, sample: bool) -> list[list[int]]:
        sampling = {"do_sample": True, "top_k": 0, **SAMPLING} if sample else {}
        ids = lm.tokenizer(prompts)["input_ids"]
        replies = transformers_generate(model, ids, new_tokens, **options, **sampling)
        lm.tokenizer.batch_decode(replies)  # Our own contenders' times include detokenizing.
        return replies

    return Runner(generate, lm.tokenizer, _bytes_read(lm))


def _bytes_read(lm: LanguageModel) -> int:
    """Leave out an embedding table that is not also the head, because a step reads only one vector of it."""
    backend: Any = lm.backend
    if hasattr(backend, "bytes_read"):
        return backend.bytes_read()
    model = lm.as_transformers()
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return model.get_memory_footprint() - unread
