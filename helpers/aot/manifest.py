"""What a package is, and what it needs. AOTInductor does not check the machine, and crashes on the wrong one."""

import json
import platform
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from helpers.aot import format_1
from helpers.backends.fast.config import ModelConfig
from helpers.backends.fast.ops.build import checksum
from helpers.errors import UsageError
from helpers.loading.config import head_dim_of

FORMAT_VERSION = 2
STEP_FILE = "step.pt2"
WEIGHTS_FILE = "weights.safetensors"
NEVER_COMPILED_TO = {"aes", "sha", "sha1", "sha2", "sha3", "sse4a", "clflush", "clflushopt", "clwb"}
"""A compiler emits these instructions only when the source asks for them, so a package never needs them."""


@dataclass(frozen=True)
class Machine:
    torch_version: str
    platform: str
    cpu_features: list[str]
    gpu: str | None

    @classmethod
    def current(cls, device: torch.device) -> Self:
        features = {name for name, value in torch.cpu.get_capabilities().items() if value is True}
        gpu = None
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            gpu = f"sm_{major}{minor} with CUDA {torch.version.cuda}"
        release = torch.__version__.partition("+")[0]
        return cls(release, f"{sys.platform}-{platform.machine()}", sorted(features - NEVER_COMPILED_TO), gpu)

    def require_runs_on(self, here: Self) -> None:
        if self.torch_version != here.torch_version:
            raise UsageError(
                f"The package was compiled with torch {self.torch_version}, and this is {here.torch_version}; "
                f"export it again, or install torch=={self.torch_version}."
            )
        for built, found in ((self.platform, here.platform), (self.gpu, here.gpu)):
            if built != found:
                raise UsageError(f"The package was compiled for {built}, and this is {found}; export it again here.")
        if lacking := sorted(set(self.cpu_features) - set(here.cpu_features)):
            raise UsageError(
                f"The package was compiled for a CPU with {', '.join(lacking)}, which this one lacks; "
                "export it again here."
            )


@dataclass(frozen=True)
class Manifest:
    machine: Machine
    device: str
    dtype: str
    quant: str | None
    max_length: int
    model: ModelConfig
    native_library: str | None
    files: dict[str, int]
    """The size in bytes of each file that the compiled step trusts."""
    checksums: dict[str, str] = field(default_factory=dict)
    """For the weights, `weights_checksum`. For each other file, SHA-256. Format 1 has none."""
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            fields = dict(json.loads((folder / "manifest.json").read_bytes()))
            version = fields["format_version"]
            if version in (format_1.VERSION, FORMAT_VERSION):
                machine = Machine(**fields.pop("machine"))
                is_format_1 = version == format_1.VERSION
                model = format_1.read_shape(fields.pop("shape")) if is_format_1 else ModelConfig(**fields.pop("model"))
                return cls(machine=machine, model=model, **fields)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(
                f"{folder / 'manifest.json'} is not a manifest that decodelab wrote ({error!r}); "
                "make the package with `decodelab export`."
            ) from None
        raise UsageError(
            f"{folder} has package format {version}, and this decodelab reads formats up to {FORMAT_VERSION}; "
            "upgrade decodelab, or export it again."
        )

    def require_whole(self, folder: Path) -> None:
        """Check the files' sizes, and the machine code. The weights are checked once they are in memory."""
        for name, size in self.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise UsageError(f"{folder / name} is missing or is not {size:,} bytes long; copy the package again.")
        for name, expected in self.checksums.items():
            if name != WEIGHTS_FILE and checksum(folder / name) != expected:
                raise UsageError(f"{folder / name} is damaged (its checksum has changed); copy the package again.")
        if self.format_version == format_1.VERSION:
            format_1.check_step(folder / STEP_FILE)

    def require_agrees_with(self, config: Any, folder: Path) -> None:
        """The pool is made from the manifest's sizes, and the step would write past the end of a smaller pool."""
        model = self.model
        stated = (config.num_hidden_layers, config.num_key_value_heads, head_dim_of(config), config.vocab_size)
        if (model.num_layers, model.num_kv_heads, model.head_dim, model.vocab_size) != stated:
            raise UsageError(f"manifest.json and config.json in {folder} describe different models; copy it again.")
