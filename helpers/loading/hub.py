"""Getting a checkpoint's files, from its folder or from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download

from helpers.loading.failures import explaining_failures, raised_while_downloading
from helpers.loading.outages import current_outage, is_busy, status_of
from helpers.loading.quiet import quietly


def hub_options(name: str, revision: str | None) -> dict[str, Any]:
    """The keywords for every call that may download. During an outage, they make the call read only the cache."""
    return {"revision": revision, "local_files_only": current_outage(name) is not None}


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a Hub repository. Return None if there is none or, in an outage, if it isn't cached."""
    if Path(name).exists():
        file = Path(name, filename)
        return file if file.is_file() else None
    options = hub_options(name, revision)
    with explaining_failures(name, revision), quietly():
        try:
            return Path(hf_hub_download(name, filename, **options))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            hub_failed = not options["local_files_only"] and _got_no_answer(error)
            if hub_failed or raised_while_downloading(error):  # Loading without the file could give another model.
                raise
            return None


def _got_no_answer(error: BaseException) -> bool:
    """Whether the Hub failed to say if a file exists. A refusal, such as 404, is an answer."""
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return False
    status = status_of(error.__cause__ or error)
    return status is None or is_busy(status)


def fetch_folder(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder `name`, or a folder in the cache with the top-level files of a Hub repository that match."""
    if Path(name).is_dir():
        return Path(name)
    with explaining_failures(name, revision), quietly():
        options = hub_options(name, revision)
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], **options))
