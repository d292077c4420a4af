"""What a name or a path holds. Finding that out reads only small files, and downloads no weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    GenerationConfig,
)

from helpers.errors import UsageError, blaming
from helpers.loading.failures import explaining_failures, why_not_downloaded
from helpers.loading.files import (
    PICKLE_NAMES,
    SAFETENSORS_NAMES,
    check_weight_files,
    find_weight_files,
    read_json,
    refuse_lfs_pointers,
)
from helpers.loading.hub import fetch_folder, find_file, hub_options
from helpers.loading.multimodal import is_multimodal, text_config_of
from helpers.loading.names import DEFAULT_MODEL, Name, as_name, check_revision
from helpers.loading.quiet import quietly
from helpers.loading.tokenizer import load_tokenizer

ADAPTER_FILES = ["adapter_*", "tokenizer*", "*.json", "*.jinja", "merges.txt"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The base model's Hub name or folder."""
    config: Any
    """The whole config. That of a multimodal model also describes its vision tower."""
    adapter: Path | None = None
    revision: str | None = None
    """The commit from which every file of a Hub model is read, even if its branch moves meanwhile."""

    @classmethod
    def find(cls, name_or_path: Name, adapter: Name | None = None, revision: str | None = None) -> Self:
        """Find a causal language model and its adapter.

        If `name_or_path` is itself an adapter, the model is the base that the adapter names. `revision` is a branch,
        a tag or a commit of `name_or_path`.
        """
        name = as_name(name_or_path)
        if Path(name).is_file():
            raise UsageError(f"{name} is a file; pass the folder that holds config.json and the weights.")
        check_revision(name, revision)
        if not is_adapter(name, revision):
            config, commit = _read_config(name, revision)
            return cls(name, config, None if adapter is None else find_adapter(adapter), commit)
        if adapter is not None:
            raise UsageError(f"{name} is itself an adapter; pass its base model with adapter=, or pass it alone.")
        folder = find_adapter(name, revision)
        base = read_json(name, folder / "adapter_config.json").get("base_model_name_or_path")
        if not base:
            raise UsageError(f"The adapter {name} doesn't name its base; pass the base model, and this as adapter=.")
        with blaming(f"The base of the adapter {name} (to choose another, pass it, and this as adapter=)"):
            config, commit = _read_config(base, None)
        return cls(base, config, folder, commit)

    @cached_property
    def text_config(self) -> Any:
        """The text model's config. For a model that reads only text, this is `config` itself."""
        return text_config_of(self.config)

    @property
    def quantized(self) -> str | None:
        """How the weights are already quantized: "gptq", "bitsandbytes", the name of another method, or None."""
        return quantization_method(self.config)

    def load_tokenizer(self) -> Any:
        """Prefer a tokenizer that was saved with the adapter: a fine-tune may have more tokens or another template."""
        if self.adapter is not None and (self.adapter / "tokenizer_config.json").is_file():
            return load_tokenizer(str(self.adapter))
        return load_tokenizer(self.name, self.revision)

    def generation_config(self) -> Any:
        """The settings in generation_config.json. Without a readable one, use config.json's, as transformers does."""
        file = find_file(self.name, "generation_config.json", self.revision)
        with explaining_failures(self.name, self.revision), quietly():
            if file is not None:
                refuse_lfs_pointers(self.name, [file])
                try:
                    return GenerationConfig.from_pretrained(file.parent)
                except OSError:
                    pass
            options = hub_options(self.name, self.revision)
            return GenerationConfig.from_pretrained(self.name, "config.json", _from_model_config=True, **options)

    def weight_files(self) -> list[Path]:
        """Download and check the base model's weights: its safetensors files or, if it has none, its .bin files."""
        filenames = self._weight_filenames(*SAFETENSORS_NAMES, *PICKLE_NAMES)
        files = find_weight_files(self.name, self.revision, filenames)
        if not files:
            raise UsageError(
                why_not_downloaded(self.name, self.revision, "it has no weights")
                or f"{self.name} has no {filenames[0]} or other weights; pass a model written by save_pretrained."
            )
        return files

    def safetensors_files(self) -> list[Path]:
        """Like `weight_files`, for a caller that reads the tensors itself. The list is empty if they are .bin files."""
        self.refuse_adapter_among_weights()
        return [file for file in self.weight_files() if file.suffix == ".safetensors"]

    def refuse_adapter_among_weights(self) -> None:
        """transformers applies an adapter that is in the model's own folder. Reading only the weights would drop it."""
        if Path(self.name, "adapter_config.json").is_file():
            raise UsageError(
                f"{self.name} holds both a model and an adapter; "
                "move the adapter's files to a folder of their own, and pass that as adapter=."
            )

    def _weight_filenames(self, *usual: str) -> list[str]:
        stated = getattr(self.config, "transformers_weights", None)
        return [stated] if stated else list(usual)


def is_adapter(name: str, revision: str | None = None) -> bool:
    """Trainers often save the base's config.json beside an adapter, so a folder is a model only if it has weights."""
    has_weights = any(any(Path(name).glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    return not has_weights and find_file(name, "adapter_config.json", revision) is not None


def find_adapter(name_or_path: Name, revision: str | None = None) -> Path:
    """The folder that holds an adapter's files."""
    name = as_name(name_or_path)
    folder = fetch_folder(name, ADAPTER_FILES, revision)
    config = folder / "adapter_config.json"
    candidates = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    weights = next((file for file in candidates if file.is_file()), None)
    if weights is None or not config.is_file():
        raise UsageError(
            f"{name} lacks adapter_config.json or adapter_model.safetensors; pass what PEFT's save_pretrained wrote."
        )
    refuse_lfs_pointers(name, [config])
    check_weight_files(name, revision, [weights])
    return folder


def quantization_method(config: Any) -> str | None:
    settings = dict(getattr(config, "quantization_config", None) or {})
    if not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = settings.get("quant_method", "gptq")
    return str(getattr(method, "value", method)).lower()  # A loaded model has an enum here.


def _read_config(name: str, revision: str | None) -> tuple[Any, str | None]:
    """Return the config, and the commit that it came from. A folder has no commit."""
    file = find_file(name, "config.json", revision)
    if file is not None:
        refuse_lfs_pointers(name, [file])
        if not Path(name).is_dir():
            revision = file.parent.name  # The cache names each snapshot after its commit.
    with explaining_failures(name, revision), quietly():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_options(name, revision))
    if not _is_causal(config):
        raise UsageError(
            f"{name} is a {config.model_type} model, which is not a causal language model; "
            f"pass a decoder-only one, such as {DEFAULT_MODEL}."
        )
    if quantization_method(config) in (None, "gptq"):
        _add_gptq_settings(config, name, revision)
    return config, revision


def _is_causal(config: Any) -> bool:
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        return False
    if is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return True
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def _add_gptq_settings(config: Any, name: str, revision: str | None) -> None:
    """Older GPTQ checkpoints keep their settings only in quantize_config.json."""
    settings = getattr(config, "quantization_config", None) or {}
    if file := find_file(name, "quantize_config.json", revision):
        settings = read_json(name, file) | settings
    if settings:
        config.quantization_config = {"quant_method": "gptq"} | settings
