"""The metadata that describes a GGUF file's architecture."""

from typing import Any

from helpers.errors import UsageError
from helpers.loading.gguf.file import GgufFile

REQUIRED = object()
HARMLESS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
"""These settings change nothing that a supported model computes."""
ROTATED_WEIGHTS = "prism.hadamard."
"""A file with such keys has weights that expect a Hadamard transform of their inputs."""


class Settings:
    """The values under "llama.", or another architecture's name. A setting that nothing takes would be ignored."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._taken = set(HARMLESS)

    def take(self, key: str, default: Any = REQUIRED) -> Any:
        self._taken.add(key)
        value = self.file.metadata.get(self._prefix + key, default)
        if value is REQUIRED:
            raise UsageError(f"{self.file.name} lacks {self._prefix}{key}; convert it again with llama.cpp.")
        return value

    def require(self, key: str, expected: Any) -> None:
        """Refuse the file if it has this setting with another value."""
        if self.take(key, expected) != expected:
            raise self.refusal(key)

    def refuse_the_rest(self) -> None:
        """Writers store 0 for a feature that is switched off, such as `expert_count`."""
        for full_key, value in self.file.metadata.items():
            key = full_key.removeprefix(self._prefix)
            is_ignored = key != full_key and key not in self._taken
            if value and (is_ignored or key.startswith(ROTATED_WEIGHTS)):
                raise self.refusal(key)

    def refusal(self, key: str) -> UsageError:
        full_key = key if key in self.file.metadata else self._prefix + key
        return UsageError(
            f"{self.file.name} has {full_key} = {self.file.metadata[full_key]!r:.40}, which is not supported in "
            "a GGUF file; pass the model's release in safetensors, or run this file with llama.cpp."
        )
