"""Which GGUF file a name means, and getting that file and the other parts of a split model."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, model_info, try_to_load_from_cache

from helpers.errors import UsageError
from helpers.loading.failures import why_not_downloaded
from helpers.loading.files import WEIGHT_FILENAMES
from helpers.loading.gguf.header import MAGIC
from helpers.loading.hub import find_file
from helpers.loading.outages import TIMEOUT_SECONDS, current_outage

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
"""How llama.cpp ends the name of each part of a split model."""
HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)")
OTHER_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|gptq|adapter)_model.*\.bin")
COMPANION = re.compile(r"mmproj|(^|[./])imatrix[^/]*$", re.IGNORECASE)
"""The files that are published beside a model: a vision projector, and an importance matrix."""


class Location(NamedTuple):
    place: str
    """A folder, or a repository on the Hub."""
    filename: str
    revision: str | None = None

    @property
    def name(self) -> str:
        return str(Path(self.place, self.filename)) if self.is_local else f"{self.place}/{self.filename}"

    @property
    def is_local(self) -> bool:
        return Path(self.place).is_dir()

    def commit_of(self, file: Path) -> str | None:
        """The cache names each snapshot after its commit."""
        return None if self.is_local else file.parents[self.filename.count("/")].name

    def fetch(self) -> list[Path]:
        """The file, or all the parts of a split model, from one commit."""
        first_name, *other_names = _part_names(self.filename)
        first = self._fetch_one(first_name, self.revision)
        return [first, *(self._fetch_one(name, self.commit_of(first)) for name in other_names)]

    def _fetch_one(self, filename: str, revision: str | None) -> Path:
        if file := find_file(self.place, filename, revision):
            return file
        if outage := why_not_downloaded(self.place, revision, f"{filename} is missing"):
            raise UsageError(outage)
        if self.is_local and PART.search(filename):
            raise UsageError(f"{self.place} lacks {filename}; put all the parts of a split model in one folder.")
        if choices := _models_among(_list_files(self.place, revision)):
            raise UsageError(f"{self.place} has no {filename}; pass one of its files: {', '.join(choices)}.")
        raise UsageError(
            f"{self.place}/{filename} is not a file here, nor one that the Hub will serve you; check the spelling "
            "and any revision, and if the model is gated or private, get access and run `hf auth login`."
        )


def find_gguf(name: str, revision: str | None = None) -> Location | None:
    """Return None unless `name` is a GGUF file, or a folder or repository whose only weights are GGUF files."""
    path = Path(name)
    if path.is_file():
        return Location(str(path.parent), path.name) if path.suffix == ".gguf" or _has_magic(path) else None
    if not path.is_dir():
        if path.suffix == ".gguf" and path.parent.is_dir() and path.parent != Path():
            return Location(str(path.parent), path.name)  # `fetch` lists the files that are there.
        if match := HUB_FILE.fullmatch(name):
            return Location(match[1], match[2], revision)
        if _has_cached_weights(name, revision):  # This spares most loads a request.
            return None
    filenames = _list_files(name, revision)
    choices = _models_among(filenames)
    if not choices or any(map(OTHER_WEIGHTS.fullmatch, filenames)):
        return None
    if len(choices) > 1:
        example = next((choice for choice in choices if "q4_0" in choice.lower()), choices[0])
        raise UsageError(
            f"{name} holds {len(choices)} GGUF models: {', '.join(choices)}; "
            f"choose one, as in {Location(name, example).name}."
        )
    return Location(name, choices[0], revision)


def _has_magic(file: Path) -> bool:
    """Ollama keeps GGUF files under names with no suffix."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(len(MAGIC)) == MAGIC
    return False


def _has_cached_weights(name: str, revision: str | None) -> bool:
    with suppress(ValueError, OSError):
        return any(isinstance(try_to_load_from_cache(name, file, revision=revision), str) for file in WEIGHT_FILENAMES)
    return False


def _part_names(filename: str) -> list[str]:
    match = PART.search(filename)
    count = int(match[1]) if match else 0
    return [PART.sub(rf"-{number:05}-of-\1.gguf", filename) for number in range(1, count + 1)] or [filename]


def _models_among(filenames: Iterable[str]) -> list[str]:
    """A split model is listed once, by its first part."""
    files = sorted({_part_names(filename)[0] for filename in filenames if filename.endswith(".gguf")})
    return [filename for filename in files if not COMPANION.search(filename)] or files


def _list_files(place: str, revision: str | None) -> list[str]:
    """If the Hub doesn't list a repository, list what the cache has of it. A later request explains the failure."""
    if Path(place).is_dir():
        return [file.name for file in Path(place).glob("*")]
    with suppress(Exception):  # Each release of the Hub's client has its own HTTP library, and so its own errors.
        if current_outage(place) is None:
            siblings = model_info(place, revision=revision, timeout=TIMEOUT_SECONDS).siblings
            return [sibling.rfilename for sibling in siblings or []]
    with suppress(OSError, ValueError):
        repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *place.split("/")]))
        reference = repository / "refs" / (revision or "main")
        snapshot = repository / "snapshots" / (reference.read_text() if reference.is_file() else revision or "main")
        return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
    return []
