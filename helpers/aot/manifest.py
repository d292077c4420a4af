"""What a package is, and what it needs. AOTInductor records too little to refuse a machine that it would crash on."""

import json
import platform
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

from helpers.backends.fast.decoder import Shape
from helpers.errors import UsageError

FORMAT_VERSION = 1
NEVER_COMPILED_TO = {"aes", "sha", "sha1", "sha2", "sha3", "sse4a", "clflush", "clflushopt", "clwb"}
"""Instructions that a compiler emits only when asked by name, so that a CPU without them runs a package all right."""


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
    shape: Shape
    native_library: str | None
    files: dict[str, int]
    """The size in bytes of each file that the compiled step trusts."""

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | asdict(self)
        (folder / "manifest.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            fields = dict(json.loads((folder / "manifest.json").read_bytes()))
            version = fields.pop("format_version")
            if version == FORMAT_VERSION:
                machine, shape = fields.pop("machine"), fields.pop("shape")
                shape["windows"] = tuple(shape["windows"])
                return cls(machine=Machine(**machine), shape=Shape(**shape), **fields)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(
                f"{folder / 'manifest.json'} is not a manifest that decodelab wrote ({error!r}); "
                "make the package with `decodelab export`."
            ) from None
        raise UsageError(
            f"{folder} has package format {version}, and this decodelab reads format {FORMAT_VERSION}; "
            "upgrade decodelab, or export it again."
        )

    def require_whole(self, folder: Path) -> None:
        for name, size in self.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise UsageError(f"{folder / name} is missing or is not {size:,} bytes long; copy the package again.")
