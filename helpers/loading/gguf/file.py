"""A model in one GGUF file, or split over several."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from helpers.errors import UsageError
from helpers.loading.failures import explaining_failures
from helpers.loading.files import refuse_lfs_pointers
from helpers.loading.gguf.finding import Location
from helpers.loading.gguf.header import DamagedFile, Entry, read_header

FLOAT_TYPES = ("F32", "F16", "BF16")
OTHER_CONTENTS = {
    "adapter": "a LoRA adapter in GGUF; pass a model, and as adapter= the PEFT folder that this was converted from",
    "mmproj": "a vision or audio projector (mmproj); pass the language model's file, which is published beside it",
    "imatrix": "an importance matrix for llama.cpp's quantizer; pass the model's file, which is published beside it",
}
"""By `general.type`."""


@dataclass(frozen=True)
class GgufFile:
    name: str
    commit: str | None
    metadata: dict[str, Any] = field(repr=False)
    entries: dict[str, Entry] = field(repr=False)
    """The tensors of every part, by their names in GGUF."""

    @classmethod
    def open(cls, location: Location) -> Self:
        """Download the model if it is on the Hub, and read its headers."""
        files = location.fetch()
        refuse_lfs_pointers(location.place, files)
        headers = [_read_header(location, file) for file in files]
        metadata = headers[0][0]
        entries = {name: entry for _, part in headers for name, entry in part.items()}

        is_projector = metadata.get("general.architecture") == "clip"  # Older projectors have no `general.type`.
        if contents := OTHER_CONTENTS.get("mmproj" if is_projector else metadata.get("general.type", "model")):
            raise UsageError(f"{location.name} is {contents}.")
        num_parts = metadata.get("split.count") or 1
        if num_parts != len(files):
            raise UsageError(
                f"{location.name} is one of {num_parts} parts of a split model; put them all in one folder, "
                f"under their original names, which end as in -00001-of-{num_parts:05}.gguf."
            )
        return cls(location.name, location.commit_of(files[0]), metadata, entries)

    @property
    def architecture(self) -> str:
        return self.metadata.get("general.architecture", "unnamed")

    @property
    def quantized_types(self) -> list[str]:
        return sorted({entry.type_name for entry in self.entries.values()} - set(FLOAT_TYPES))


def _read_header(location: Location, file: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with explaining_failures(location.place, location.revision):
            return read_header(file)
    except DamagedFile as error:
        cure = "copy or download it again"
        if commit := location.commit_of(file):
            filename = Path(location.filename).with_name(file.name).as_posix()
            cure = f"run `hf download {location.place} {filename} --force-download --revision {commit}`"
        raise UsageError(f"{Path(location.place, file.name).as_posix()} {error}; {cure}.") from None
