"""What a name or a path holds, found out from its small files before any weight is downloaded or read."""

import json
from dataclasses import dataclass
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, Self

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from helpers.errors import UsageError, blaming
from helpers.loading.hub import DEFAULT_MODEL, explaining_failures, fetch_folder, find_file, quietly
from helpers.quant.gptq.settings import Settings

Name = str | PathLike[str]


def as_name(name_or_path: Name) -> str:
    if not isinstance(name_or_path, str | PathLike) or not fspath(name_or_path):
        raise UsageError(f"{name_or_path!r:.60} names no model; pass a folder, or a Hub name such as {DEFAULT_MODEL}.")
    return expanduser(name_or_path)


def is_adapter(name: str) -> bool:
    """Trainers often save the base's config.json beside an adapter, so only weights make such a folder a model."""
    has_weights = any(any(Path(name).glob(files)) for files in ("model*.safetensors", "pytorch_model*.bin"))
    return not has_weights and find_file(name, "adapter_config.json") is not None


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The base model's Hub name or folder."""
    config: Any
    adapter: Path | None = None

    @classmethod
    def find(cls, name_or_path: Name, adapter: Name | None = None) -> Self:
        """Find a causal language model and its adapter. An adapter alone stands for its base with it on."""
        name = as_name(name_or_path)
        if Path(name).is_file():
            raise UsageError(f"{name} is a file; pass the folder that holds config.json and the weights.")
        if not is_adapter(name):
            return cls(name, _read_config(name), None if adapter is None else _adapter_folder(as_name(adapter)))
        if adapter is not None:
            raise UsageError(f"{name} is itself an adapter; pass its base model with adapter=, or pass it alone.")
        folder = _adapter_folder(name)
        base = _read_json(name, folder / "adapter_config.json").get("base_model_name_or_path")
        if not base:
            raise UsageError(f"The adapter {name} doesn't name its base; pass the base model, and this as adapter=.")
        with blaming(f"The base of the adapter {name} (to choose another, pass it, and this as adapter=)"):
            return cls(base, _read_config(base), folder)

    @property
    def quantized(self) -> str | None:
        """How the weights are already quantized: "gptq", "bitsandbytes", another of transformers' methods, or None."""
        stated = getattr(self.config, "quantization_config", None)
        return _method(stated) if stated else None

    @property
    def tokenizer_home(self) -> str:
        """A fine-tune's own tokenizer, if it saved one, may have more tokens or another template."""
        has_own = self.adapter is not None and (self.adapter / "tokenizer_config.json").is_file()
        return str(self.adapter) if has_own else self.name


def _method(stated: dict[str, Any]) -> str:
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    return str(stated.get("quant_method", "gptq")).lower()


def _read_config(name: str) -> Any:
    with explaining_failures(name), quietly():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"{name} is a {config.model_type} model, which is not a causal language model; "
            f"pass a decoder-only one, such as {DEFAULT_MODEL}."
        )
    stated = getattr(config, "quantization_config", None) or {}
    if _method(stated) == "gptq" and (file := find_file(name, "quantize_config.json")):
        stated = _read_json(name, file) | stated
    if stated and _method(stated) in ("gptq", "awq", "marlin"):
        with blaming(name):
            Settings.from_config(stated)
        config.quantization_config = {"quant_method": "gptq"} | stated
    elif stated and _method(stated) not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):  # It would run as if plain.
        raise UsageError(f"{name} is quantized with {_method(stated)}, which nothing here reads; use a GPTQ release.")
    return config


def _read_json(name: str, file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file.name} of {name} is not a JSON object ({error}); correct it.") from None


def _adapter_folder(name: str) -> Path:
    folder = fetch_folder(name, ["adapter_*", "tokenizer*", "*.json", "*.jinja", "merges.txt"])
    has_weights = any((folder / f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin"))
    if not (has_weights and (folder / "adapter_config.json").is_file()):
        raise UsageError(
            f"{name} lacks adapter_config.json or adapter_model.safetensors; pass what PEFT's save_pretrained wrote."
        )
    return folder
