"""How each server is started, and what it needs in a request, so that all the servers do the same work."""

import json
import shutil
import sys
from typing import Any, NamedTuple

import torch

from helpers.bench import contenders
from helpers.bench.gguf_files import merges_of
from helpers.bench.subject import Subject
from helpers.errors import UsageError
from helpers.loading.checkpoint import Checkpoint

NUM_CLIENTS = 16
SLOT_TOKENS = 512
"""Room for the longest prompt and the longest reply, as a multiple of both peers' 256-token pages."""
DECODELAB_SERVE = [sys.executable, "-m", "decodelab", "serve"]
FLASH_ATTENTION = {"plain attention": "off", "flash attention": "on"}


class Launch(NamedTuple):
    command: list[object]
    fields: dict[str, Any]
    """The fields of a request that make this server go on past an end token."""
    takes_ids: bool = False


def launches(name: str, subject: Subject) -> dict[str, Launch]:
    """Return a launch for each of a contender's settings."""
    if name.startswith("fast"):
        return {"": _ours(contenders.quant_of(name), subject)}
    if name.startswith("llama.cpp"):
        return _llama_server(name, subject)
    if name in (contenders.BASELINE, "transformers bf16"):
        return {"": _transformers(name, subject)}
    raise UsageError("only the fast decoder, llama.cpp and uncompiled transformers take part in serve")


def _ours(quant: str | None, subject: Subject) -> Launch:
    command = [*DECODELAB_SERVE, "--model", subject.model, "--device", subject.device, "--fast"]
    command += ["--batch-size", NUM_CLIENTS, *(["--quant", quant] if quant else [])]
    return Launch(command, {"ignore_eos": True})


def _llama_server(name: str, subject: Subject) -> dict[str, Launch]:
    if not (program := shutil.which("llama-server")):
        raise UsageError(
            "llama-server is not on the PATH. In a clone of github.com/ggml-org/llama.cpp, run "
            "`cmake -B build && cmake --build build --config Release -t llama-server`, and add build/bin to the PATH"
        )
    if not merges_of(Checkpoint.find(subject.model).load_tokenizer()):
        raise UsageError("llama-server is compared only for a model with a BPE tokenizer")
    contenders.prepare(name, subject)
    command = [program, "--model", contenders.gguf_path(name, subject), "--device", "none"]
    command += ["--threads", torch.get_num_threads()]
    command += ["--parallel", NUM_CLIENTS, "--ctx-size", NUM_CLIENTS * SLOT_TOKENS, "--no-kv-unified"]
    command += ["--samplers", "top_k", "--top-k", 1]
    command += ["--no-cache-prompt", "--cache-ram", 0]  # Otherwise it spends time on saving prompts that never recur.
    return {
        setting: Launch([*command, "--flash-attn", switch], {"ignore_eos": True}, takes_ids=True)
        for setting, switch in FLASH_ATTENTION.items()
    }


def _transformers(name: str, subject: Subject) -> Launch:
    dtype = "float32" if name == contenders.BASELINE and subject.device.type == "cpu" else "bfloat16"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", subject.model]
    command += ["--device", str(subject.device), "--dtype", dtype, "--continuous-batching"]
    command += ["--cb-num-blocks", str(4 * NUM_CLIENTS), "--cb-max-batch-tokens", "512"]
    return Launch([*command], {"generation_config": json.dumps({"eos_token_id": -1})})
