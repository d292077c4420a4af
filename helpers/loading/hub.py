"""Getting a checkpoint's files, from its folder or from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download

from helpers.loading.failures import explaining_failures, raised_while_downloading
from helpers.loading.outages import current_outage
from helpers.loading.quiet import quietly


def hub_options(name: str, revision: str | None) -> dict[str, Any]:
    """The keywords for every call that may download. During an outage, they make the call read only the cache."""
    return {"revision": revision, "local_files_only": current_outage(name) is not None}


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a Hub repository. Return None if there is no such file, or if it can't be reached."""
    if Path(name).exists():
        file = Path(name, filename)
        return file if file.is_file() else None
    with explaining_failures(name, revision), quietly():
        try:
            return Path(hf_hub_download(name, filename, **hub_options(name, revision)))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            if raised_while_downloading(error):  # The file exists, so loading without it would give another model.
                raise
            return None


def fetch_folder(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder `name`, or a folder in the cache with the top-level files of a Hub repository that match."""
    if Path(name).is_dir():
        return Path(name)
    with explaining_failures(name, revision), quietly():
        options = hub_options(name, revision)
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], **options))
