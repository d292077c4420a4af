"""Naming a model or a tokenizer by its contents. Between a job's runs, those files may move but may not change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from helpers.loading.gguf.finding import Location, find_gguf
from helpers.loading.hub import find_file
from helpers.loading.names import as_name
from helpers.loading.tokenizer import TOKENIZER_FILES, find_gguf_tokenizer

MODEL_FILES = ["*.safetensors", "*.bin", "*.pt2", "*.model", "*.jinja", "*config.json", "tokenizer.json"]


def fingerprint(model: str, revision: str | None = None) -> str:
    """A Hub repository's commit, or a hash of the model's local files."""
    name = as_name(model)
    if location := find_gguf(name, revision):
        return _of_gguf(location)
    if Path(name).is_dir():
        return _of_folder(Path(name), MODEL_FILES)
    return _of_repository(name, revision, ["config.json", "adapter_config.json"])


def tokenizer_fingerprint(tokenizer: str) -> str:
    """Like `fingerprint`, but the weights that share a folder with the tokenizer don't count."""
    name = as_name(tokenizer)
    if location := find_gguf_tokenizer(name):
        return _of_gguf(location)
    if Path(name).is_dir():
        return _of_folder(Path(name), [*TOKENIZER_FILES, "*.jinja"])
    return _of_repository(name, None, ["tokenizer_config.json", "config.json"])


def _of_gguf(location: Location) -> str:
    files = location.fetch()
    commit = location.commit_of(files[0])
    return f"{commit[:12]} of {location.name}" if commit else _of_files(files)


def _of_folder(folder: Path, patterns: Iterable[str]) -> str:
    return _of_files(sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}))


def _of_repository(name: str, revision: str | None, filenames: Iterable[str]) -> str:
    """The Hub's cache keeps each file in a folder that is named after the repository's commit."""
    for filename in filenames:
        if file := find_file(name, filename, revision):
            return f"{file.parent.name[:12]} of {name}"
    return f"unknown of {name}"


def _of_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files with hash {digest.hexdigest()[:16]}"
